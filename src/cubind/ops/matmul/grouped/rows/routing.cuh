// Lays out the groups, and sorts pairs by expert. A thread block serves one group, and each of its warps one stretch of
// the pairs, so the sort is stable and needs no atomics.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/device/math.cuh"
#include "cubind/ops/matmul/grouped/rows/params.cuh"

namespace cubind::grouped {

__device__ __forceinline__ long long integer_at(Integers integers, int at) {
  return integers.are_int64 ? static_cast<const long long*>(integers.data)[at]
                            : static_cast<const int*>(integers.data)[at];
}

/// Writes where this thread block's group lies, and gives its first row. `size_of` gives a size from 0 to `m`.
template <class Size>
__device__ __forceinline__ int lay_out_group(const Layout& layout, int m, Size size_of) {
  __shared__ RowBlock own;
  const int group = blockIdx.x;
  long long rows_before = 0;
  int first_block = 0;
  for (int first = 0; first <= group; first += blockDim.x) {
    const int at = first + threadIdx.x;
    const long long given = at <= group ? size_of(at) : 0;
    const auto rows = device::scan_block(given);
    const long long start = min(rows_before + rows.before, static_cast<long long>(m));
    const int size = static_cast<int>(min(given, m - start));
    if (at == group) own = {static_cast<int>(start), size};
    rows_before += rows.total;
    first_block += device::scan_block(at < group ? device::ceil_div(size, kSide) : 0).total;
  }
  const auto [start, size] = own;
  const bool is_last = group == layout.groups - 1;
  const int blocks = device::ceil_div(size, kSide);
  for (int block = threadIdx.x; block < (is_last ? layout.block_count - first_block : blocks); block += blockDim.x) {
    layout.blocks[first_block + block] =
        block < blocks ? RowBlock{start + block * kSide, min(size - block * kSide, kSide)} : RowBlock{0, 0};
  }
  if (threadIdx.x == 0) {
    if (group == 0) layout.starts[0] = layout.block_starts[0] = 0;
    layout.starts[group + 1] = start + size;
    layout.block_starts[group + 1] = first_block + blocks;
  }
  return start;
}

__device__ __forceinline__ void lay_out_given(const LayoutParams& params) {
  const auto size_of = [&](int group) {
    return static_cast<int>(max(0LL, min(integer_at(params.given, group), static_cast<long long>(params.m))));
  };
  const int start = lay_out_group(params.layout, params.m, size_of);
  if (threadIdx.x == 0) params.layout.sizes[blockIdx.x] = min(size_of(blockIdx.x), params.m - start);
}

/// Hands `visit` each pair of this warp's stretch, and its expert. All lanes go together, with -1 as the pair of those
/// that are past the end.
template <class Visit>
__device__ __forceinline__ void visit_stretch(const RoutingParams& params, Visit visit) {
  constexpr int kLoads = 8;
  const int length = device::ceil_div(params.entry_pairs, blockDim.x) * 32;
  const int entry_start = blockIdx.x / params.entry_groups * params.entry_pairs;
  const int skipped = min(static_cast<int>(threadIdx.x / 32) * length, params.entry_pairs);
  const int end = entry_start + min(skipped + length, params.entry_pairs);
  for (int first = entry_start + skipped; first < end; first += 32 * kLoads) {
    const auto pair_at = [&](int load) { return first + 32 * load + device::lane_index(); };
    long long experts[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) experts[i] = integer_at(params.experts, min(pair_at(i), end - 1));
#pragma unroll
    for (int i = 0; i < kLoads; ++i) visit(pair_at(i) < end ? pair_at(i) : -1, experts[i]);
  }
}

__device__ __forceinline__ void count_pairs(const RoutingParams& params) {
  const int own = blockIdx.x % params.entry_groups;
  int count = 0;
  visit_stretch(params, [&](int pair, long long expert) {
    count += pair >= 0 && expert == own ? 1 : 0;
    if (own == 0 && pair >= 0 && (expert < 0 || expert >= params.entry_groups)) params.rows[pair] = -1;
  });
  const auto counts = device::scan_block(count);
  if (device::lane_index() == 0) params.warp_counts[blockIdx.x * kRoutingWarps + threadIdx.x / 32] = counts.before;
  if (threadIdx.x == 0) params.layout.sizes[blockIdx.x] = counts.total;
}

__device__ __forceinline__ void place_pairs(const RoutingParams& params) {
  const int own = blockIdx.x % params.entry_groups;
  int next = params.warp_counts[blockIdx.x * kRoutingWarps + threadIdx.x / 32];
  next += lay_out_group(params.layout, 0x7FFFFFFF, [&](int group) { return params.layout.sizes[group]; });
  visit_stretch(params, [&](int pair, long long expert) {
    const bool is_own = pair >= 0 && expert == own;
    const unsigned lanes = __ballot_sync(device::kWholeWarp, is_own);
    if (is_own) {
      const int row = next + __popc(lanes & ((1U << device::lane_index()) - 1));
      params.pairs[row] = pair;
      params.tokens[row] = params.top_k.quotient(pair);
      params.rows[pair] = row;
    }
    next += __popc(lanes);
  });
}

}  // namespace cubind::grouped
