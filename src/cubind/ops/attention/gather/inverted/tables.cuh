// Turns the lists inside out, by a counting sort for each table. params.cuh says what tables and steps are.
#pragma once

#include "cubind/ops/attention/gather/lists.cuh"

namespace cubind::attention::gather {

using generated::Inversion;

/// The rows that a step gives each query: the group's heads, rounded up to a power of two.
inline constexpr int kQueryRows = Inversion::query_rows;
inline constexpr int kStepQueries = 64 / kQueryRows;

/// Tables are numbered as [batch entry, KV head, chunk].
struct Table {
  int first_token, first_group;

  __device__ __forceinline__ Table(const Params& params, const Tables& tables, uint32_t index) {
    const uint32_t column = index / tables.chunks;
    first_token = index % tables.chunks * tables.chunk;
    first_group = (column / params.kv_heads * params.q_len + first_token) * params.kv_heads + column % params.kv_heads;
  }

  __device__ __forceinline__ int group(const Params& params, int query) const {
    return first_group + query * params.kv_heads;
  }
};

/// The first key of a list's tile, or -1 if its query sees none of it.
__device__ __forceinline__ int first_key(const KeyList& list, int place) {
  return list.key(list.entry(64 * place), 64 * place);
}

/// One block for each table. Shared memory has two ints for each tile of keys.
template <int kThreads = kSortThreads>
__global__ void __launch_bounds__(kThreads) invert_lists(const __grid_constant__ Params params, const Tables tables) {
  extern __shared__ int cursors[];
  const int kv_tiles = ceil_div(params.kv_len, 64);
  int* ends = cursors + kv_tiles;
  const Table table(params, tables, blockIdx.x);
  const uint32_t count = min(tables.chunk, params.q_len - table.first_token) * tables.list_tiles.value;
  int2* steps = tables.steps + int64_t{blockIdx.x} * tables.most_steps;
  int* pairs = tables.pairs + int64_t{blockIdx.x} * tables.most_steps * kStepQueries;
  for (int at = threadIdx.x; at < 2 * kv_tiles; at += kThreads) cursors[at] = 0;
  __syncthreads();
  for (uint32_t pair = threadIdx.x; pair < count; pair += kThreads) {
    const KeyList list(params, table.group(params, tables.list_tiles.quotient(pair)));
    const int key = first_key(list, tables.list_tiles.remainder(pair));
    if (key < 0) continue;
    atomicAdd(cursors + key / 64, 1);
    atomicMax(ends + key / 64, list.end() - key);
  }
  __syncthreads();
  int carried = 0;
  for (int first = 0; first < kv_tiles; first += kThreads) {
    const int tile = first + threadIdx.x;
    const int listed = tile < kv_tiles ? cursors[tile] : 0;
    const int own = ceil_div(listed, kStepQueries);
    const Scan<int> scan = scan_block(own);
    const int start = carried + scan.before;
    carried += scan.total;
    if (tile >= kv_tiles) continue;
    cursors[tile] = start * kStepQueries;
    for (int at = listed; at < own * kStepQueries; ++at) pairs[start * kStepQueries + at] = -1;
  }
  if (threadIdx.x == 0) tables.step_counts[blockIdx.x] = carried;
  __syncthreads();
  for (uint32_t pair = threadIdx.x; pair < count; pair += kThreads) {
    const int key = first_key(KeyList(params, table.group(params, tables.list_tiles.quotient(pair))),
                              tables.list_tiles.remainder(pair));
    if (key < 0) continue;
    const int place = atomicAdd(cursors + key / 64, 1);
    pairs[place] = pair;
    if (place % kStepQueries == 0) steps[place / kStepQueries] = {key / 64, min(ends[key / 64], 64)};
  }
}

}  // namespace cubind::attention::gather
