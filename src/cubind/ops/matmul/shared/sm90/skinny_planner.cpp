#include "cubind/ops/matmul/shared/sm90/skinny_planner.h"

#include "cubind/dispatch/smaller_clusters.h"

namespace cubind::mxfp8::sm90 {
namespace {

Constants skinny_constants(const Product& p, const SkinnyConfig& config, int threads, bool moves_registers) {
  Constants constants("Config");
  constants.set("rows", config.rows).set("warpgroups", config.warpgroups).set("stages", config.stages);
  constants.set("smem_bytes", config.smem_bytes);
  constants.set("helpers", config.helpers).set("threads", threads).set("blocks", config.shares_sm ? 2 : 1);
  constants.set("teams", config.teams).set("moves_registers", moves_registers);
  constants.set("early_steps", config.early_steps);
  constants.set("a_source", config.a_source).set("a_type", packed_type(p.a.dtype)).set("copies_b", config.copies_b);
  constants.set("format", format_of(p.b.dtype)).set("swizzled", p.b.swizzled).set("batched", !p.batch.is(1));
  return constants.set("tiled_b", p.b.scaling == Scaling::kTiles).set("type", packed_type(p.dtype));
}

void launch_skinny(Product p, const SkinnyConfig& config, const SkinnyKernel& kernel, Arch arch, Plan& plan) {
  Planner planner(p, plan);
  const Source a = kernel.prepare_rows(config, p, planner, plan);
  const Source b = planner.as_given(p.b);
  const int lines = 64 * config.warpgroups;
  const Expr strips = p.batch * ceil_div(p.n, lines) * config.splits;
  Fields<SkinnyParams> to;
  to.set(to->operands, planner.operands(a, b)).set(to->c, plan.buffer("c")).set(to->splits, config.splits);
  // Registers move between whole warpgroups.
  const int math_threads = 128 * config.warpgroups * config.teams;
  const bool moves_registers = math_threads > 256 && p.b.scaling == Scaling::kMx;
  const int threads = math_threads + (moves_registers ? 128 : 32 * (1 + config.helpers));
  const Argument unused = PackedArgument{kTensorMapBytes};
  planner.add(kernel.header, kernel.name, skinny_constants(p, config, threads, moves_registers),
              {.grid = {strips * ceil_div(p.m, config.rows)},
               .block = {threads},
               .cluster = {config.splits},
               .smem_bytes = config.smem_bytes,
               .programmatic = true,
               .args = {config.a_source == RowSource::kTma ? Argument(a.map(config.rows)) : unused,
                        config.copies_b ? unused : Argument(b.map(lines)), to}});
  planner.finish(arch);
}

}  // namespace

void plan_skinny(const Call& call, const Product& problem, const SkinnyKernel& kernel, const DeviceInfo& gpu,
                 Plan& plan) {
  SkinnyConfig config = skinny_config(call, problem, gpu);
  Plan alternative = plan;
  launch_skinny(problem, config, kernel, gpu.arch, plan);
  if (config.splits <= kSmallerClusters.back()) return;
  config.splits = kSmallerClusters.back();
  launch_skinny(problem, config, kernel, gpu.arch, alternative);
  plan.add_alternative(std::move(alternative));
}

}  // namespace cubind::mxfp8::sm90
