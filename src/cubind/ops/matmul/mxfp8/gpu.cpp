// The Plans of matmul's tuned and portable backends.
#include "cubind/ops/matmul/mxfp8/backends.h"
#include "cubind/ops/matmul/shared/row_cast.h"
#include "cubind/ops/matmul/shared/sm90/skinny_planner.h"

namespace cubind::mxfp8 {
namespace {

void plan_large(const Call& call, const Product& problem, const DeviceInfo& gpu, Plan& plan) {
  sm90::Planner planner(problem, plan);
  const auto [widened, widening] = planner.widened();
  gemm::Config config = gemm::choose_config(call, widened, gpu, {.band = 16});
  Launch launch = gemm::mainloop_launch(widened, config, plan);
  launch.args.emplace_back(widening.packed());
  gemm::add_result(widened, pointer_to(plan.buffer("c")), config, launch);
  planner.add("mxfp8/sm90/large.cuh", "large_matmul", config.constants, launch);
  planner.finish(gpu.arch);
}

sm90::Source arrange_rows(const sm90::SkinnyConfig& /*config*/, Product& p, sm90::Planner& planner, Plan& plan) {
  if (p.b.swizzled) plan.require_aligned(plan.buffer(p.b.scales->name), 4);
  Constants constants("Config");
  constants.set("casts", p.a.is_wide()).set("a_type", packed_type(p.a.dtype)).set("batched", !p.a.is_shared());
  const Argument cast = p.a.is_wide() ? Argument(cast_into_scratch(p, plan)) : PackedArgument{sizeof(RowCast)};
  const Expr padded_k = round_up(p.k, sm90::kSkinnyDepth);
  sm90::Source a = planner.add_copy(p.a, p.m, padded_k);
  a.states = pointer_to(plan.add_scratch("states", {{a.batch.matrices * p.m, 2}, DType::kInt32}));
  planner.add("mxfp8/sm90/arrange.cuh", "arrange_rows", constants,
              {.grid = {a.batch.matrices * p.m},
               .block = {min(round_up(padded_k / 8, 32), 1024)},
               .programmatic = true,
               .args = {planner.operand(p.a, a), cast, p.k, *a.buffer}});
  return a;
}

void plan_on_any_card(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  plan_portable_matmul("matmul/mxfp8", "matmul", matmul_problem(call), gpu, plan);
}

void plan_tuned_matmul(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  Product problem = matmul_problem(call);
  const bool skinny = sm90::wants_skinny(call, problem, gpu);
  // The mma.sync kernel takes a colwise b without a copy.
  if (sm90::has_no_terms(problem) || (skinny && problem.b.colwise)) return plan_on_any_card(call, gpu, plan);
  if (skinny) {
    return sm90::plan_skinny(call, problem, {"mxfp8/sm90/skinny.cuh", "skinny_matmul", arrange_rows}, gpu, plan);
  }
  if (problem.a.is_wide()) launch_cast(problem, gpu, plan);
  plan_large(call, problem, gpu, plan);
}

}  // namespace

std::vector<GpuBackend> matmul_backends() { return product_backends(plan_tuned_matmul, plan_on_any_card); }

std::vector<Knob> matmul_knobs() { return sm90::with_skinny_knobs(gemm::knobs()); }

}  // namespace cubind::mxfp8
