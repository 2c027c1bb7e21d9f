// What both backends run before their main kernels, each one pass over the tokens.
#pragma once

#include "cubind/device/fragment.cuh"
#include "cubind/ops/attention/sparse/statistics.cuh"

namespace cubind::attention {

/// One warp for each kSegmentTokens tokens of each batch entry.
template <bool kOfKeys>
__global__ void __launch_bounds__(32) find_segment_ranges(const __grid_constant__ Params params) {
  const int length = kOfKeys ? params.kv_len : params.q_len;
  const int ranges = ceil_div(length, kSegmentTokens);
  const int* ids = params.data_of(kOfKeys ? params.kv_segment_ids : params.q_segment_ids, blockIdx.x / ranges, length);
  const int first = blockIdx.x % ranges * kSegmentTokens + 2 * lane_index();
  const int one = ids[min(first, length - 1)];
  const int other = ids[min(first + 1, length - 1)];
  const int2 range = {__reduce_min_sync(kWholeWarp, min(one, other)), __reduce_max_sync(kWholeWarp, max(one, other))};
  if (lane_index() == 0) (kOfKeys ? params.kv_segment_ranges : params.q_segment_ranges)[blockIdx.x] = range;
}

/// The 64 padded rows that a block takes.
struct Rows {
  int batch, head, first;

  __device__ __forceinline__ Rows(const Params& params, const RowStatistics& statistics) {
    const uint32_t tiles = statistics.padded_len / kFragmentRows;
    batch = blockIdx.x / tiles / params.heads;
    head = blockIdx.x / tiles % params.heads;
    first = blockIdx.x % tiles * kFragmentRows;
  }
};

/// Makes the row statistics, and clears the sums of dq if there are any. A block has 256 threads.
__device__ __forceinline__ void make_statistics(const Params& params, const RowStatistics& statistics,
                                                float4* dq_sums) {
  constexpr int kLanes = kDim / 8;
  constexpr int kRounds = kFragmentRows * kLanes / 256;
  const Rows rows(params, statistics);
  const auto token_of = [&](int round) { return rows.first + (round * 256 + threadIdx.x) / kLanes; };
  const auto load = [&](const Input<Element>& input, int token) {
    if (token >= params.q_len || threadIdx.x % kLanes * 8 >= params.v_dim) return uint4{};
    const Element* row = input.data + params.out_strides.offset(params.entry_of(input, rows.batch), rows.head, token);
    return __ldg(reinterpret_cast<const uint4*>(row) + threadIdx.x % kLanes);
  };
  uint4 out[kRounds];
  uint4 d_out[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    out[round] = load(params.out, token_of(round));
    d_out[round] = load(params.d_out, token_of(round));
  }
  if (dq_sums != nullptr) {
    float4* own = dq_sums + int64_t{blockIdx.x} * (kFragmentRows * kDim / 4);
#pragma unroll
    for (int at = 0; at < kFragmentRows * kDim / 4; at += 256) own[at + threadIdx.x] = {};
  }
  __shared__ float deltas[kFragmentRows];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const float delta = sum_of_lanes<kLanes>(dot_of_eight(out[round], d_out[round]));
    if (threadIdx.x % kLanes == 0) deltas[token_of(round) - rows.first] = delta;
  }
  __syncthreads();
  if (threadIdx.x >= kFragmentRows) return;
  const int token = rows.first + threadIdx.x;
  const SavedRow saved(params, rows.batch, rows.head, token);
  const int64_t at = statistics.offset(params, rows.batch, rows.head, token);
  statistics.lse[at] = saved.lse();
  statistics.minus_delta[at] = saved.minus_delta(deltas[threadIdx.x]);
}

/// One block for each head of each batch entry.
__global__ void __launch_bounds__(1024)
    sum_d_sinks(const __grid_constant__ Params params, const RowStatistics statistics, float* d_sinks) {
  const int batch = blockIdx.x / params.heads;
  const int head = blockIdx.x % params.heads;
  const float sink = params.data_of(params.sinks, batch, params.heads)[head] * kLog2E;
  const int64_t first = statistics.offset(params, batch, head, 0);
  float sum = 0;
  for (int token = threadIdx.x; token < params.q_len; token += blockDim.x) {
    // Where both are infinite, fminf makes the NaN a weight of 1.
    sum += exp2f(fminf(sink - statistics.lse[first + token], 0)) * statistics.minus_delta[first + token];
  }
  sum = scan_block(sum).total;
  if (threadIdx.x == 0) d_sinks[blockIdx.x] = sum;
}

}  // namespace cubind::attention
