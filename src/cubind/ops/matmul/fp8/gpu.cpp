// The Plans of fp8.matmul's GPU backends.
#include "cubind/ops/matmul/shared/gpu.h"

#include "cubind/ops/matmul/fp8/backends.h"
#include "cubind/ops/matmul/shared/gemm/plan.h"
#include "cubind/ops/matmul/shared/row_cast.h"
#include "cubind/ops/matmul/shared/sm90/skinny_planner.h"

namespace cubind::fp8 {
namespace {

gemm::Operand gemm_operand(const mxfp8::Factor& factor, const Expr& k, const Plan& plan) {
  const mxfp8::BatchedInput& scales = factor.scales.value();
  return {.data = pointer_to(plan.buffer(factor.data.name)),
          .batch = factor.data,
          .lines = factor.lines,
          .scales = gemm::Scales::dense(pointer_to(plan.buffer(scales.name)), scales, factor.lines, k,
                                        factor.scaling == mxfp8::Scaling::kTiles)};
}

void plan_skinny(const Call& call, const mxfp8::Product& problem, const DeviceInfo& gpu, Plan& plan) {
  namespace sm90 = mxfp8::sm90;
  const auto prepare_rows = [&](const sm90::SkinnyConfig& config, mxfp8::Product& p, sm90::Planner& planner, Plan& to) {
    if (p.a.is_wide() && config.a_source != sm90::RowSource::kCast) launch_cast(p, gpu, to, true);
    return planner.as_given(p.a);
  };
  sm90::plan_skinny(call, problem, {"fp8/skinny.cuh", "skinny_blockwise", prepare_rows}, gpu, plan);
}

void plan_tuned(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  mxfp8::Product p = matmul_problem(call);
  if (!mxfp8::sm90::has_no_terms(p) && mxfp8::sm90::wants_skinny(call, p, gpu)) return plan_skinny(call, p, gpu, plan);
  const bool casts = p.a.is_wide();
  if (casts) launch_cast(p, gpu, plan, true);
  std::vector<TunedLaunch> launches;
  gemm::plan_product(
      call, {.a = gemm_operand(p.a, p.k, plan), .b = gemm_operand(p.b, p.k, plan), .k = p.k, .entries = p.batch},
      pointer_to(plan.buffer("c")), gpu, plan, launches);
  // The main loop waits for the previous kernel itself.
  if (casts && launches.size() == 1) launches.front().launch.programmatic = true;
  compile_and_launch(std::move(launches), gpu.arch, plan);
}

void plan_portable(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  plan_portable_matmul("matmul/fp8", "blockwise_matmul", matmul_problem(call), gpu, plan);
}

}  // namespace

std::vector<GpuBackend> matmul_backends() { return mxfp8::product_backends(plan_tuned, plan_portable); }

std::vector<Knob> matmul_knobs() { return mxfp8::sm90::with_skinny_knobs(gemm::knobs()); }

}  // namespace cubind::fp8
