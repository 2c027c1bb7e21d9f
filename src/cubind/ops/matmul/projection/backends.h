// A call of mxfp8.mla_q_projection, validated, and the backends that work from it.
#pragma once

#include "cubind/ops/matmul/projection/params.cuh"
#include "cubind/ops/matmul/shared/problem.h"

namespace cubind::mxfp8 {

/// The inputs are x and w, each perhaps with scales, cos and sin. The outputs are those of kRows and kColumns, in E4M3
/// with plain scales, for the matrices [batch, m, n].
struct Projection {
  Product product;  ///< m is t, and n is heads * kHeadFeatures. Both factors are rowwise.
  Expr heads;
  BatchedInput cos;  ///< [m, kRotaryFeatures], as is sin.
  BatchedInput sin;
  DType table_dtype = DType::kFloat32;  ///< Of both: float32, bfloat16 or float16.
};

Projection projection_problem(const Call& call);

void project_on_cpu(const Call& call, const HostTensors& tensors);
std::vector<GpuBackend> projection_backends();
std::vector<Knob> projection_knobs();

}  // namespace cubind::mxfp8
