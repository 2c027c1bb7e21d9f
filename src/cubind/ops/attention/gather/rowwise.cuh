// The passes over all rows before and after the main backward kernel.
#pragma once

#include "cubind/ops/attention/gather/row_sums.cuh"
#include "cubind/ops/attention/shared/delta.cuh"

namespace cubind::attention::gather {

/// Eight lanes for each row.
template <int kPieces = kValueDim / 8>
__global__ void __launch_bounds__(kRowwiseThreads)
    make_statistics(const __grid_constant__ Params params, const Element* out, const Element* d_out, const float* lse,
                    const float* d_lse, float2* statistics) {
  const uint32_t row = blockIdx.x * (kRowwiseThreads / 8) + threadIdx.x / 8;
  const bool is_real = row < params.groups * params.group_heads;
  float delta = 0;
#pragma unroll
  for (int first = 0; first < kPieces; first += 8) {
    const int piece = first + threadIdx.x % 8;
    if (!is_real || piece >= kPieces) continue;
    const int64_t at = int64_t{row} * kPieces + piece;
    delta += dot_of_eight<Element>(__ldg(reinterpret_cast<const uint4*>(out) + at),
                                   __ldg(reinterpret_cast<const uint4*>(d_out) + at));
  }
  delta = sum_of_lanes<8>(delta);
  if (!is_real || threadIdx.x % 8 != 0) return;
  const int at = RowPlace(params, row).in_lse;
  const float minus_delta = (d_lse == nullptr ? 0 : d_lse[at]) - delta;
  statistics[row] = {saved_lse(params, lse, row), lse[at] == -infinity() ? 0 : minus_delta};
}

/// One block for each head of each batch entry.
template <int kThreads = kRowwiseThreads>
__global__ void __launch_bounds__(kThreads)
    sum_sink_gradients(const __grid_constant__ Params params, const float2* statistics, float* d_sinks) {
  const int heads = params.kv_heads * params.group_heads;
  const int entry = blockIdx.x / heads;
  const int head = blockIdx.x % heads;
  const float sink = params.sinks[entry / params.batch * heads + head] * kLog2E;
  float sum = 0;
  for (int token = threadIdx.x; token < params.q_len; token += kThreads) {
    const float2 row = statistics[(entry * params.q_len + token) * heads + head];
    sum += sink_gradient(sink, row.x, row.y);
  }
  sum = scan_block(sum).total;
  if (threadIdx.x == 0) d_sinks[blockIdx.x] = sum;
}

/// A thread takes eight columns, of which the second four are in its neighbour's half of the sums.
template <int kWidth>
__global__ void __launch_bounds__(kRowwiseThreads) round_sums(const float* sums, Element* rounded, int64_t rows) {
  constexpr int kPieces = padded_width(kWidth) / 8;
  const int64_t index = int64_t{blockIdx.x} * kRowwiseThreads + threadIdx.x;
  const bool is_real = index < rows * kPieces;
  const float4* from = reinterpret_cast<const float4*>(sums) + 2 * index;
  const float4 a = is_real ? from[0] : float4{};
  const float4 b = is_real ? from[1] : float4{};
  const uint2 low = {Element::pack(a.x, a.y), Element::pack(b.x, b.y)};
  const uint2 high = {Element::pack(a.z, a.w), Element::pack(b.z, b.w)};
  const bool is_odd = threadIdx.x % 2 != 0;
  const uint2 traded = {__shfl_xor_sync(kWholeWarp, is_odd ? low.x : high.x, 1),
                        __shfl_xor_sync(kWholeWarp, is_odd ? low.y : high.y, 1)};
  if (!is_real || index % kPieces >= kWidth / 8) return;
  reinterpret_cast<uint4*>(rounded)[index / kPieces * (kWidth / 8) + index % kPieces] =
      is_odd ? uint4{traded.x, traded.y, high.x, high.y} : uint4{low.x, low.y, traded.x, traded.y};
}

}  // namespace cubind::attention::gather
