// From rows back to tokens and pairs. Each result is gathered by one thread, in a fixed order.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/ops/matmul/grouped/rows/vectors.cuh"

namespace cubind::grouped {

template <packed::Type kType>
__device__ __forceinline__ void sum_pairs(const SumParams& params, bool aligned) {
  constexpr int kLoads = 4;
  const int token = params.blocks_across.quotient(blockIdx.x);
  const int column = (params.blocks_across.remainder(blockIdx.x) * blockDim.x + threadIdx.x) * 8;
  const int count = params.width - column;
  float sums[8] = {};
  for (int first = 0; first < params.top_k; first += kLoads) {
    int rows[kLoads];
    float weights[kLoads];
    Vector terms[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int pair = token * params.top_k + min(first + i, params.top_k - 1);
      rows[i] = params.rows[pair];
      weights[i] = params.weights.data != nullptr ? float_at(params.weights, pair) : 1.0F;
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (first + i >= params.top_k) rows[i] = -1;
      const unsigned short* row = params.terms + static_cast<long long>(rows[i]) * params.width;
      terms[i] = load_vector(row + column, rows[i] >= 0 ? count : 0, aligned);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      // The weight of a pair that has no expert may be NaN.
      const float weight = rows[i] >= 0 ? weights[i] : 0.0F;
#pragma unroll
      for (int at = 0; at < 8; ++at) sums[at] = fmaf(weight, packed::element<kType>(terms[i].word, at), sums[at]);
    }
  }
  store_vector(params.sums + static_cast<long long>(token) * params.width + column, rounded<kType>(sums), count,
               aligned);
}

__device__ __forceinline__ void sum_weight_gradient(const WeightGradientParams& params) {
  const int pair = blockIdx.x * (kSumThreads / kPairLanes) + threadIdx.x / kPairLanes;
  const long long row = pair < params.pairs ? params.rows[pair] : -1;
  float sum = 0;
  for (int part = threadIdx.x % kPairLanes; row >= 0 && part < params.parts; part += kPairLanes) {
    sum += params.dp_parts[row * params.parts + part];
  }
  sum = device::sum_of_lanes<kPairLanes>(sum);
  if (pair < params.pairs && threadIdx.x % kPairLanes == 0) store_float(params.dp, pair, sum);
}

}  // namespace cubind::grouped
