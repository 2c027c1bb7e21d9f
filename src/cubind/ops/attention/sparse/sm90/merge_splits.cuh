// The end of split-KV: joins what the splits of each row have left, in a fixed order.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/shared/merge.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"

namespace cubind::attention {

/// For a row's weight over all its keys.
__device__ __forceinline__ Normalizer normalizer_of(const Params& params, int batch, int head, float2 weight) {
  const float sink = params.has_sinks ? __ldg(params.data_of(params.sinks, batch, params.heads) + head) : -infinity();
  return normalizer(weight, params.has_sinks, sink);
}

__device__ __forceinline__ Partial partial_of_lane(const Partial& own, int lane) {
  const auto from = [&](float value) { return __shfl_sync(kWholeWarp, value, lane, kMergeLanes); };
  return {{from(own.sums.x), from(own.sums.y), from(own.sums.z), from(own.sums.w)},
          {from(own.weight.x), from(own.weight.y)}};
}

template <int kInFlight = 9>
__global__ void __launch_bounds__(kMergeThreads)
    merge_splits(const __grid_constant__ Params params, const SplitResults results, Element* out, float* lse) {
  constexpr uint32_t kRowItems = Params::v_dim / 4;
  const int lane = threadIdx.x % kMergeLanes;
  const uint32_t item = blockIdx.x * (kMergeThreads / kMergeLanes) + threadIdx.x / kMergeLanes;
  const uint32_t row = item / kRowItems;
  const int token = row % params.q_len;
  const int head = row / params.q_len % params.heads;
  const int batch = row / params.q_len / params.heads;
  const int splits = batch < params.batch ? results.splits : 0;
  join_chain_of_kernels();
  Partial own;
#pragma unroll 1
  for (int first = lane; first < splits; first += kInFlight * kMergeLanes) {
    own = merge(own, merge<kInFlight>(ceil_div(splits - first, kMergeLanes), [&](int i) {
                  const int64_t slot = int64_t{row} * splits + first + i * kMergeLanes;
                  return Partial{__ldcg(results.sums + slot * kRowItems + item % kRowItems),
                                 __ldcg(results.weights + slot)};
                }));
  }
  __syncwarp();
  const Partial whole = merge<kMergeLanes>(kMergeLanes, [&](int other) { return partial_of_lane(own, other); });
  if (splits == 0 || lane != 0) return;
  const auto [scale, row_lse] = normalizer_of(params, batch, head, whole.weight);
  reinterpret_cast<uint2*>(out + params.out_strides.offset(batch, head, token))[item % kRowItems] = {
      Element::pack(whole.sums.x * scale, whole.sums.y * scale),
      Element::pack(whole.sums.z * scale, whole.sums.w * scale)};
  if (item % kRowItems == 0) lse[row] = row_lse;
}

}  // namespace cubind::attention
