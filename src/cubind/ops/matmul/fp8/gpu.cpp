// The Plans of fp8.matmul's GPU backends.
#include "cubind/ops/matmul/shared/gpu.h"

#include "cubind/ops/matmul/fp8/backends.h"
#include "cubind/ops/matmul/shared/gemm/plan.h"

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

void plan_tuned(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const mxfp8::Product p = matmul_problem(call);
  std::vector<TunedLaunch> launches;
  gemm::plan_product(call,
                     {.a = gemm_operand(p.a, p.k, plan), .b = gemm_operand(p.b, p.k, plan), .k = p.k, .entries = p.batch},
                     pointer_to(plan.buffer("c")), gpu, plan, launches);
  compile_and_launch(std::move(launches), gpu.arch, plan);
}

}  // namespace

std::vector<GpuBackend> matmul_backends() { return {mxfp8::product_backends(plan_tuned, nullptr).front()}; }

std::vector<Knob> matmul_knobs() { return gemm::knobs(); }

}  // namespace cubind::fp8
