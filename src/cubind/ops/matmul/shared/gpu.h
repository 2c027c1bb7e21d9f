// What the products' GPU backends share: their kernels' operands, and the portable launch.
#pragma once

#include "cubind/base/text.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/ops/matmul/shared/row_cast.h"

namespace cubind::mxfp8 {

inline Fields<BatchMap> batch_fields(const BatchedInput& input) {
  Fields<BatchMap> to;
  to.set(to->outer.repeats, input.outer.repeats).set(to->outer.count, input.outer.count);
  return to.set(to->inner.repeats, input.inner.repeats).set(to->inner.count, input.inner.count);
}

inline Fields<FactorParams> factor_fields(const Factor& factor, const Plan& plan) {
  const BatchedInput scales = factor.scales.value_or(BatchedInput{});
  Fields<FactorParams> to;
  to.set(to->data, plan.buffer(factor.data.name)).set(to->data_batch, batch_fields(factor.data));
  to.set(to->scales, plan.find(scales.name)).set(to->scales_batch, batch_fields(scales));
  to.set(to->grid.lines, factor.grid.lines).set(to->grid.blocks, factor.grid.blocks).set(to->lines, factor.lines);
  return to.set(to->colwise, factor.colwise)
      .set(to->format, format_of(factor.dtype))
      .set(to->swizzled, factor.swizzled)
      .set(to->scaling, factor.scaling);
}

/// `params` lacks only its `product`.
template <class Params>
void launch_portable(const Binary& binary, const Product& problem, Fields<Params> params, Plan& plan) {
  params.set(params->product.a, factor_fields(problem.a, plan)).set(params->product.b, factor_fields(problem.b, plan));
  plan.launch(
      {.kernel = binary.kernel(),
       .grid = {problem.batch * ceil_div(problem.m, portable::kTileSide) * ceil_div(problem.n, portable::kTileSide)},
       .block = {portable::kThreads},
       .smem_bytes = portable::kSmemBytes,
       .args = {params.set(params->product.k, problem.k)}});
}

/// The Plan of a matmul whose portable kernel is `kernel` of the folder `op_folder`.
inline void plan_portable_matmul(std::string_view op_folder, const std::string& kernel, Product problem,
                                 const DeviceInfo& gpu, Plan& plan) {
  if (problem.a.is_wide()) launch_cast(problem, gpu, plan);
  Fields<MatmulParams> to;
  to.set(to->c, plan.buffer("c")).set(to->type, packed_type(problem.dtype));
  launch_portable(portable_binary(op_folder, kernel, gpu.arch), problem, to, plan);
}

inline std::vector<GpuBackend> product_backends(decltype(GpuBackend::plan) tuned, decltype(GpuBackend::plan) portable) {
  const auto needs_hopper = [](const Call& /*call*/, const DeviceInfo& gpu) -> std::optional<std::string> {
    if (gpu.arch.sm != 90) return concat("needs Hopper (sm_90), found sm_", gpu.arch.sm);
    return std::nullopt;
  };
  const auto needs_ampere = [](const Call& /*call*/, const DeviceInfo& gpu) { return why_too_old(gpu, 80); };
  return {{.name = "tuned", .why_not = needs_hopper, .plan = std::move(tuned)},
          {.name = "portable", .why_not = needs_ampere, .plan = std::move(portable)}};
}

}  // namespace cubind::mxfp8
