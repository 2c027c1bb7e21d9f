// The end of the forward pass: stores a task's results, or joins those of the splits of a list.
#pragma once

#include "cubind/ops/attention/gather/lists.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"

namespace cubind::attention::gather {

/// Stores the lse if `stores_lse`, and gives the factor of the row's sums.
__device__ __forceinline__ float finish_row(const Params& params, const Results& results, int row, float2 weight,
                                            bool stores_lse) {
  const RowPlace place(params, row);
  const bool has_sink = params.sinks != nullptr;
  const auto [scale, lse] = normalizer(weight, has_sink, has_sink ? __ldg(params.sinks + place.in_sinks) : -infinity());
  if (stores_lse) results.lse[place.in_lse] = lse;
  return scale;
}

/// For the sums of this thread's two rows, of which the first is the task's head `head`.
template <int kCount>
__device__ __forceinline__ void store_results(const Params& params, const Results& results, const Task& task, int head,
                                              int first_column, const Softmax& softmax, const float (&sums)[kCount]) {
  const bool is_first = first_column == 0 && fragment_column() == 0;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = task.row(params, head + 8 * half);
    const float2 weight = softmax.weight(half);
    if (results.splits == 1) {
      const float scale = finish_row(params, results, max(row, 0), weight, is_first && row >= 0);
      Element* out = static_cast<Element*>(results.out) + int64_t{row} * kValueDim + first_column;
      store_row(row < 0 ? nullptr : out, sums, half, scale, min(2 * kCount, kValueDim - first_column));
    } else if (row >= 0) {
      const int64_t slot = int64_t{row} * results.splits + task.split;
      auto* to =
          reinterpret_cast<float2*>(results.split_sums) + (slot * kValueDim + first_column + fragment_column()) / 2;
#pragma unroll
      for (int j = 0; j < kCount / 4; ++j) {
        if (first_column + 8 * j < kValueDim) to[4 * j] = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
      }
      if (is_first) results.split_weights[slot] = weight;
    }
    __syncwarp();
  }
}

/// A thread takes four columns of a row.
template <int kItems = kValueDim / 4, int kInFlight = 16>
__global__ void __launch_bounds__(kRowwiseThreads)
    merge_list_splits(const __grid_constant__ Params params, const Results results) {
  const int64_t index = int64_t{blockIdx.x} * kRowwiseThreads + threadIdx.x;
  const int row = index / kItems;
  join_chain_of_kernels();
  if (row >= params.groups * params.group_heads) return;
  Partial whole;
#pragma unroll 1
  for (int first = 0; first < results.splits; first += kInFlight) {
    whole = merge(whole, merge<kInFlight>(results.splits - first, [&](int i) {
                    const int64_t slot = int64_t{row} * results.splits + first + i;
                    return Partial{__ldcg(results.split_sums + slot * kItems + index % kItems),
                                   __ldcg(results.split_weights + slot)};
                  }));
  }
  const float scale = finish_row(params, results, row, whole.weight, index % kItems == 0);
  static_cast<uint2*>(results.out)[index] = {Element::pack(whole.sums.x * scale, whole.sums.y * scale),
                                             Element::pack(whole.sums.z * scale, whole.sums.w * scale)};
}

}  // namespace cubind::attention::gather
