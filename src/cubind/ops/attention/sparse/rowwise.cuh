// What both backends run before their main kernels, each one pass over the tokens.
#pragma once

#include "cubind/device/fragment.cuh"
#include "cubind/ops/attention/sparse/statistics.cuh"

namespace cubind::attention {

/// The 64 padded rows that a block takes.
struct Rows {
  int batch, head, first;

  __device__ __forceinline__ Rows(const Params& params, const RowStatistics& statistics, uint32_t tile = blockIdx.x) {
    const uint32_t tiles = statistics.padded_len / kFragmentRows;
    batch = tile / tiles / params.heads;
    head = tile / tiles % params.heads;
    first = tile % tiles * kFragmentRows;
  }
};

/// Makes the row statistics, and clears the sums of dq if there are any. A block has 256 threads.
__device__ __forceinline__ void make_statistics(const Params& params, const RowStatistics& statistics,
                                                float4* dq_sums) {
  // A power of two of lanes share a row, and each takes kPieces of 8 features.
  constexpr int kLanes = kDim % 256 == 0 ? 32 : (kDim / 8 & -kDim / 8);
  constexpr int kPieces = kDim / 8 / kLanes;
  constexpr int kRounds = kFragmentRows * kDim / 8 / 256;
  const Rows rows(params, statistics);
  const auto token_of = [&](int round) { return rows.first + (round / kPieces * 256 + threadIdx.x) / kLanes; };
  const auto load = [&](const RowInput& input, int round) {
    const int token = token_of(round);
    const uint32_t piece = round % kPieces * kLanes + threadIdx.x % kLanes;
    if (token >= params.q_len || piece * 8 >= params.v_dim) return uint4{};
    const Element* row = input.data + input.strides.offset(params.entry_of(input, rows.batch), rows.head, token);
    return __ldg(reinterpret_cast<const uint4*>(row) + piece);
  };
  uint4 out[kRounds];
  uint4 d_out[kRounds];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    out[round] = load(params.out, round);
    d_out[round] = load(params.d_out, round);
  }
  if (dq_sums != nullptr) {
    float4* own = dq_sums + int64_t{blockIdx.x} * (kFragmentRows * kDim / 4);
#pragma unroll
    for (int at = 0; at < kFragmentRows * kDim / 4; at += 256) own[at + threadIdx.x] = {};
  }
  __shared__ float deltas[kFragmentRows];
#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    const float delta = sum_of_lanes<kLanes>(dot_of_eight<Element>(out[round], d_out[round]));
    float& of_row = deltas[token_of(round) - rows.first];
    if (threadIdx.x % kLanes == 0) of_row = round % kPieces == 0 ? delta : of_row + delta;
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
    sum += sink_gradient(sink, statistics.lse[first + token], statistics.minus_delta[first + token]);
  }
  sum = scan_block(sum).total;
  if (threadIdx.x == 0) d_sinks[blockIdx.x] = sum;
}

}  // namespace cubind::attention
