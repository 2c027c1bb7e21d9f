// Lays out the groups, and sorts pairs by expert. The sort counts: a pair's row is its group's start, plus the group's
// pairs in earlier chunks, plus its rank in its own chunk. So it is stable, and needs no atomics.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/ops/matmul/grouped/rows/vectors.cuh"

namespace cubind::grouped {

__device__ __forceinline__ long long integer_at(Integers integers, int at) {
  return integers.are_int64 ? static_cast<const long long*>(integers.data)[at]
                            : static_cast<const int*>(integers.data)[at];
}

/// A thread block serves one group, and adds up the sizes before it.
__device__ __forceinline__ void lay_out_group(const LayoutParams& params) {
  __shared__ RowBlock own;
  const int group = blockIdx.x;
  const long long m = params.m;
  long long rows_before = 0;
  int first_block = 0;
  for (int first = 0; first <= group; first += blockDim.x) {
    const int at = first + threadIdx.x;
    const long long given = at <= group ? max(0LL, min(integer_at(params.sizes, at), m)) : 0;
    const auto rows = device::scan_block(given);
    const long long start = min(rows_before + rows.before, m);
    const int size = static_cast<int>(min(given, m - start));
    if (at == group) own = {static_cast<int>(start), size};
    rows_before += rows.total;
    first_block += device::scan_block(at < group ? device::ceil_div(size, kSide) : 0).total;
  }
  const auto [start, size] = own;
  const int blocks = device::ceil_div(size, kSide);
  const int written = group == gridDim.x - 1 ? params.block_count - first_block : blocks;
  for (int block = threadIdx.x; block < written; block += blockDim.x) {
    params.blocks[first_block + block] =
        block < blocks ? RowBlock{start + block * kSide, min(size - block * kSide, kSide)} : RowBlock{0, 0};
  }
  if (threadIdx.x != 0) return;
  if (group == 0) params.starts[0] = params.block_starts[0] = 0;
  params.starts[group + 1] = start + size;
  params.block_starts[group + 1] = first_block + blocks;
}

/// -1 for a pair that has no expert, or does not exist.
__device__ __forceinline__ int group_of(const RoutingParams& params, int pair) {
  const long long expert = pair < params.pair_count ? integer_at(params.experts, pair) : -1;
  if (expert < 0 || expert >= params.entry_groups) return -1;
  return params.entry_pairs.quotient(pair) * params.entry_groups + static_cast<int>(expert);
}

/// A thread block serves one chunk and one window of groups. It leaves each pair's rank in `rows`.
__device__ __forceinline__ void rank_in_chunk(const RoutingParams& params) {
  __shared__ unsigned short counts[kChunkPairs / 32][kWindowGroups];
  const int pair = blockIdx.x * kChunkPairs + threadIdx.x;
  const int first_group = blockIdx.y * kWindowGroups;
  // Those of earlier windows, and the pairs of no group, wrap around.
  const unsigned own = group_of(params, pair) - first_group;
  auto& of_warp = counts[threadIdx.x / 32];
  for (int at = device::lane_index(); at < kWindowGroups; at += 32) of_warp[at] = 0;
  __syncwarp();
  const unsigned peers = __match_any_sync(device::kWholeWarp, own);
  const int rank = __popc(peers & ((1U << device::lane_index()) - 1));
  if (own < kWindowGroups && rank == 0) of_warp[own] = __popc(peers);
  __syncthreads();
  if (const int group = first_group + threadIdx.x; threadIdx.x < kWindowGroups && group < params.groups) {
    int total = 0;
#pragma unroll 8
    for (int warp = 0; warp < blockDim.x / 32; ++warp) {
      const int count = counts[warp][threadIdx.x];
      counts[warp][threadIdx.x] = total;
      total += count;
    }
    params.counts[static_cast<long long>(group) * params.chunks + blockIdx.x] = total;
  }
  __syncthreads();
  if (own < kWindowGroups) params.rows[pair] = of_warp[own] + rank;
}

/// A thread block serves one group, and replaces each chunk's count by the sum of those before it.
__device__ __forceinline__ void scan_over_chunks(const RoutingParams& params) {
  int* counts = params.counts + static_cast<long long>(blockIdx.x) * params.chunks;
  int total = 0;
  for (int first = 0; first < params.chunks; first += blockDim.x) {
    const int chunk = first + threadIdx.x;
    const auto sums = device::scan_block(chunk < params.chunks ? counts[chunk] : 0);
    if (chunk < params.chunks) counts[chunk] = total + sums.before;
    total += sums.total;
  }
  if (threadIdx.x == 0) params.sizes[blockIdx.x] = total;
}

__device__ __forceinline__ void place_in_groups(const RoutingParams& params) {
  const int pair = blockIdx.x * blockDim.x + threadIdx.x;
  const long long group = group_of(params, pair);
  const bool is_unrouted = group < 0 && pair < params.pair_count;
  if (is_unrouted) params.rows[pair] = -1;
  if (group >= 0) {
    const int earlier = pair < kChunkPairs ? 0 : params.counts[group * params.chunks + pair / kChunkPairs];
    const int row = params.starts[group] + earlier + params.rows[pair];
    params.pairs[row] = pair;
    params.tokens[row] = params.top_k.quotient(pair);
    params.rows[pair] = row;
  }
  if (params.hidden == nullptr) return;
  const int width = params.hidden_width;
  for (unsigned left = __ballot_sync(device::kWholeWarp, is_unrouted); left != 0; left &= left - 1) {
    unsigned short* row = params.hidden + static_cast<long long>(pair - device::lane_index() + __ffs(left) - 1) * width;
    const bool aligned = width % 8 == 0 && vector_io::misalignment(row, 16) == 0;
    for (int column = 8 * device::lane_index(); column < width; column += 8 * 32) {
      store_vector(row + column, Vector{}, width - column, aligned);
    }
  }
}

}  // namespace cubind::grouped
