// The gate and its gradient, eight elements at a time. The tile kernel and the products' epilogues share them.
#pragma once

#include "cubind/ops/matmul/grouped/gate.cuh"
#include "cubind/ops/matmul/grouped/rows/vectors.cuh"

namespace cubind::grouped {

template <packed::Type kType>
__device__ __forceinline__ Vector gate_vector(Activation activation, const Vector& u, const Vector& w) {
  float values[8];
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    values[at] = gate(activation, packed::element<kType>(u.word, at), packed::element<kType>(w.word, at));
  }
  return rounded<kType>(values);
}

struct GradientVectors {
  Vector du;
  Vector dw;
  Vector weighted;
  float dp;
};

template <packed::Type kType>
__device__ __forceinline__ GradientVectors gradient_vectors(Activation activation, const Vector& u, const Vector& w,
                                                            const Vector& d, float p) {
  float values[3][8];
  float dp = 0;
#pragma unroll
  for (int at = 0; at < 8; ++at) {
    const GateGradient parts = gate_gradient(activation, packed::element<kType>(u.word, at),
                                             packed::element<kType>(w.word, at), packed::element<kType>(d.word, at), p);
    values[0][at] = parts.du;
    values[1][at] = parts.dw;
    values[2][at] = parts.weighted;
    dp += parts.dp;
  }
  return {rounded<kType>(values[0]), rounded<kType>(values[1]), rounded<kType>(values[2]), dp};
}

}  // namespace cubind::grouped
