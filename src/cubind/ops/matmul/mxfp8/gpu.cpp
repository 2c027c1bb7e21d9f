// The Plans of matmul's tuned and portable backends.
#include "cubind/ops/matmul/mxfp8/backends.h"
#include "cubind/ops/matmul/mxfp8/sm90/config.h"

namespace cubind::mxfp8 {
namespace {

void plan_large(sm90::Planner& planner, const Product& problem, const sm90::LargeConfig& config, const Plan& plan) {
  const Buffer& c = plan.buffer("c");
  const TensorMap c_map{.base = pointer_to(c),
                        .shape = {problem.batch, problem.m, problem.n},
                        .box = {1, 16, sm90::kPieceRowBytes / item_bytes(c.dtype)},
                        .swizzle_bytes = 128};
  Launch launch = planner.mainloop_launch(config.mainloop, 3);
  // Without pieces no tensor map can describe c, and the kernel uses none.
  launch.args.insert(launch.args.begin() + 2, config.pieces > 0 ? Argument(c_map) : PackedArgument{kTensorMapBytes});
  launch.args.emplace_back(c);
  Constants constants = planner.mainloop_constants(config.mainloop);
  constants.set("type", packed_type(c.dtype)).set("pieces", config.pieces);
  planner.add("mxfp8/sm90/large.cuh", "large_matmul", constants, launch);
}

void plan_skinny(sm90::Planner& planner, const Product& p, const sm90::SkinnyConfig& config, Plan& plan) {
  constexpr std::string_view kHeader = "mxfp8/sm90/skinny.cuh";
  const Expr padded_k = round_up(p.k, sm90::kSkinnyDepth);
  sm90::Source a = planner.add_copy(p.a, p.m, padded_k);
  a.lossy = pointer_to(plan.add_scratch("lossy", {{a.batch.matrices, p.m}, DType::kUint8}));
  planner.add(kHeader, "arrange_rows", Constants("Config"),
              {.grid = {a.batch.matrices * p.m},
               .block = {min(round_up(padded_k / 8, 32), 1024)},
               .args = {planner.operand(p.a, a), p.k, *a.buffer}});

  const sm90::Source b = planner.as_given(p.b);
  if (p.b.swizzled) plan.require_aligned(plan.buffer(p.b.scales->name), 4);
  const int lines = 64 * config.warpgroups;
  const Buffer& c = plan.buffer("c");
  const Expr size = p.batch * p.m * p.n;
  const Buffer& parts = config.splits == 1 ? c : plan.add_scratch("parts", {{config.splits, size}, DType::kFloat32});
  Fields<sm90::SkinnyParams> to;
  to.set(to->operands, planner.operands(a, b)).set(to->c, parts).set(to->batch, p.batch);
  to.set(to->splits, config.splits).set(to->split_steps, config.split_steps);
  Constants constants("Config");
  constants.set("rows", config.rows).set("warpgroups", config.warpgroups).set("stages", config.stages);
  constants.set("cluster", config.cluster).set("format", format_of(p.b.dtype)).set("swizzled", p.b.swizzled);
  const Expr across = round_up(ceil_div(p.n, lines), config.cluster);
  planner.add(kHeader, "skinny_matmul", constants.set("type", packed_type(parts.dtype)),
              {.grid = {p.batch * ceil_div(p.m, config.rows) * across * config.splits},
               .block = {128 * (config.warpgroups + 1)},
               .cluster = {config.cluster},
               .smem_bytes = config.smem_bytes,
               .args = {a.map(config.rows), b.map(lines), to}});
  if (config.splits == 1) return;
  planner.add(kHeader, "add_splits", Constants("Config").set("type", packed_type(c.dtype)),
              {.grid = {ceil_div(size, 256)}, .block = {256}, .args = {parts, c, size, config.splits}});
}

void plan_portable_matmul(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Product problem = matmul_problem(call);
  Fields<MatmulParams> to;
  to.set(to->c, plan.buffer("c")).set(to->type, packed_type(problem.dtype));
  launch_portable(portable_binary("matmul/mxfp8", "matmul", gpu.arch), problem, to, plan);
}

void plan_tuned_matmul(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Product problem = matmul_problem(call);
  const bool skinny = sm90::wants_skinny(call, problem);
  // The mma.sync kernel takes any b without a copy.
  if (sm90::has_no_terms(problem) || (skinny && !sm90::can_read_in_place(problem.b, problem))) {
    plan_portable_matmul(call, gpu, plan);
    return;
  }
  sm90::Planner planner(problem, plan);
  if (skinny) {
    plan_skinny(planner, problem, sm90::skinny_config(call, problem, gpu), plan);
  } else {
    plan_large(planner, problem, sm90::matmul_config(call, problem, gpu), plan);
  }
  planner.finish(gpu.arch);
}

}  // namespace

std::vector<GpuBackend> matmul_backends() { return product_backends(plan_tuned_matmul, plan_portable_matmul); }

}  // namespace cubind::mxfp8
