// Orders a queue so that uneven lists end together. Tasks far above the mean cost go first, heaviest class first; the
// rest keep their own order, in which neighbours share what they read from L2. One block does it all.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/lists.cuh"
#include "cubind/ops/attention/sparse/sm90/queue.cuh"

namespace cubind::attention {

inline constexpr int kScheduleThreads = 1024;
inline constexpr int kCostClasses = 4;
/// A shorter piece would spend more on its partial sums than it saves.
inline constexpr int kShortestPiece = 16;

struct Cut {
  int pieces, cost_class;
};

/// Sorts the last two tasks of each pipeline, longest first, so that the card does not wait for a long one at the end.
template <class Cost>
__device__ void sort_tail(Task* tasks, int length, int pipelines, Cost cost_of) {
  __shared__ int costs[kScheduleThreads];
  const int count = min(min(2 * pipelines, kScheduleThreads), length);
  const int own = threadIdx.x;
  Task* tail = tasks + length - count;
  Task task;
  __syncthreads();
  if (own < count) {
    task = tail[own];
    costs[own] = cost_of(task.item) / task.pieces;
  }
  __syncthreads();
  if (own >= count) return;
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) place += costs[other] + (other < own) > costs[own];
  tail[place] = task;
}

/// `slots` is how many pieces the cut items may have in all. Gives the number of tasks.
template <class Cost>
__device__ int schedule(const Queue& queue, int slots, Cost cost_of) {
  const int share = ceil_div(queue.items, blockDim.x);
  const int begin = min(threadIdx.x * share, queue.items);
  const int end = min(begin + share, queue.items);
  int64_t own_cost = 0;
#pragma unroll 4
  for (int item = begin; item < end; ++item) own_cost += cost_of(item);
  const int64_t total = scan_block(own_cost).total;
  const int64_t mean = total / queue.items + 1;
  // An item above this length has fewer than 2 * cost / longest pieces, so all of them fit the slots.
  const int longest = slots == 0 ? 0x7FFFFFFF : min(max(2 * total / slots + 1, int64_t{kShortestPiece}), 0x7FFFFFFFll);
  const auto cut = [&](int item) {
    const int cost = cost_of(item);
    const int pieces = max(1, ceil_div(cost, longest));
    const int each = cost / pieces;
    return Cut{pieces, each >= 32 * mean ? 0 : (each >= 8 * mean ? 1 : (each >= 2 * mean ? 2 : 3))};
  };

  int places[kCostClasses] = {};
  int slot = 0;
  for (int item = begin; item < end; ++item) {
    const auto [pieces, cost_class] = cut(item);
#pragma unroll
    for (int at = 0; at < kCostClasses; ++at) places[at] += at == cost_class ? pieces : 0;
    if (pieces > 1) slot += pieces;
  }
  int length = 0;
#pragma unroll
  for (int& place : places) {
    const Scan<int> scan = scan_block(place);
    place = length + scan.before;
    length += scan.total;
  }
  slot = scan_block(slot).before;
  for (int item = begin; item < end; ++item) {
    const auto [pieces, cost_class] = cut(item);
    int place = 0;
#pragma unroll
    for (int at = 0; at < kCostClasses; ++at) {
      place += at == cost_class ? places[at] : 0;
      places[at] += at == cost_class ? pieces : 0;
    }
    for (int piece = 0; piece < pieces; ++piece) queue.tasks[place + piece] = {item, piece, pieces, slot};
    if (pieces > 1) slot += pieces;
  }
  if (threadIdx.x == 0) {
    *queue.taken = 0;
    *queue.length = length;
  }
  return length;
}

__global__ void __launch_bounds__(kScheduleThreads, 1)
    schedule_rows(const __grid_constant__ Params params, const Queue queue, int tile_q) {
  const int tiles = ceil_div(params.q_len, tile_q);
  schedule(queue, 0, [&](int item) {
    const auto [batch, head, tile] = place_of(queue, item, params.heads, tiles);
    return row_list(params, batch, head, (tiles - 1 - tile) * tile_q / params.block).count;
  });
}

/// Also zeroes the counters at which the pieces of a column meet.
__global__ void __launch_bounds__(kScheduleThreads, 1)
    schedule_columns(const __grid_constant__ Params params, const Queue queue, const Columns columns, int slots,
                     int* arrivals, int pipelines) {
  join_chain_of_kernels();
  for (int at = threadIdx.x; at < slots * (params.block / 16); at += blockDim.x) arrivals[at] = 0;
  const auto cost_of = [&](int item) {
    const auto [batch, kv_head, block] = place_of(queue, item, params.kv_heads, params.kv_blocks);
    const int keys = keys_of(params, batch);
    const Span real = real_keys(params, batch, keys, block);
    const Span entries =
        column_list(params, columns, batch, kv_head, block, real, diagonal_shift(params, keys)).entries;
    return (entries.end - entries.begin) * columns.repeats;
  };
  sort_tail(queue.tasks, schedule(queue, slots, cost_of), pipelines, cost_of);
}

}  // namespace cubind::attention
