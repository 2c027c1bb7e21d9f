// What the gradients need of delta, the dot product of a row of the result and its cotangent.
#pragma once

#include "cubind/ops/attention/shared/params.cuh"

namespace cubind::attention {

/// Eight features' share of delta.
template <class Element>
__device__ __forceinline__ float dot_of_eight(uint4 left, uint4 right) {
  const auto dot = [](uint32_t a, uint32_t b) {
    return Element::unpack(a).x * Element::unpack(b).x + Element::unpack(a).y * Element::unpack(b).y;
  };
  return dot(left.x, right.x) + dot(left.y, right.y) + dot(left.z, right.z) + dot(left.w, right.w);
}

/// One row's share, with the sink and the lse in base 2. Where both are infinite, fminf makes the NaN a weight of 1.
__device__ __forceinline__ float sink_gradient(float sink, float lse, float minus_delta) {
  return exp2f(fminf(sink - lse, 0)) * minus_delta;
}

}  // namespace cubind::attention
