// Orders a queue so that uneven lists end together. Tasks far above the mean cost go first, heaviest class first; the
// rest keep their own order, in which neighbours share what they read from L2. One block does it all.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/lists.cuh"
#include "cubind/ops/attention/sparse/sm90/cutter.cuh"
#include "cubind/ops/attention/sparse/sm90/queue.cuh"

namespace cubind::attention {

inline constexpr int kScheduleThreads = 1024;
inline constexpr int kCostClasses = 4;

/// Sorts the last two tasks of each pipeline, longest first, so that the card does not wait for a long one at the end.
__device__ void sort_tail(Task* tasks, int length, int pipelines) {
  __shared__ int costs[kScheduleThreads];
  const int count = min(min(2 * pipelines, kScheduleThreads), length);
  const int own = threadIdx.x;
  Task* tail = tasks + length - count;
  Task task;
  __syncthreads();
  if (own < count) {
    task = tail[own];
    costs[own] = task.end - task.begin;
  }
  __syncthreads();
  if (own >= count) return;
  int place = 0;
#pragma unroll 8
  for (int other = 0; other < count; ++other) place += costs[other] + (other < own) > costs[own];
  tail[place] = task;
}

/// Gives the number of tasks.
template <class Cost>
__device__ int schedule(const Queue& queue, const Pieces& pieces, Cost cost_of) {
  __shared__ int join_count;
  if (threadIdx.x == 0) join_count = 0;
  const Cutter cutter(queue.items, pieces, cost_of);
  const int64_t mean = cutter.total() / queue.items + 1;
  const auto class_of = [&](const Cut& cut) {
    const int each = min(cut.cost, cut.length);
    // A column that is so small a part of a pipeline's work gains more from the heads' order.
    if (pieces.pipelines > 0 && int64_t{each} * 16 * pieces.pipelines < cutter.total()) return kCostClasses - 1;
    return each >= 32 * mean ? 0 : (each >= 8 * mean ? 1 : (each >= 2 * mean ? 2 : 3));
  };

  int places[kCostClasses] = {};
  int slot = 0;
  cutter.for_own_items(cost_of, [&](int /*item*/, const Cut& cut) {
#pragma unroll
    for (int at = 0; at < kCostClasses; ++at) places[at] += at == class_of(cut) ? cut.pieces : 0;
    if (cut.pieces > 1) slot += cut.pieces;
  });
  int length = 0;
#pragma unroll
  for (int& place : places) {
    const Scan<int> scan = scan_block(place);
    place = length + scan.before;
    length += scan.total;
  }
  slot = scan_block(slot).before;
  cutter.for_own_items(cost_of, [&](int item, const Cut& cut) {
    int place = 0;
#pragma unroll
    for (int at = 0; at < kCostClasses; ++at) {
      place += at == class_of(cut) ? places[at] : 0;
      places[at] += at == class_of(cut) ? cut.pieces : 0;
    }
    if (cut.pieces > 1) pieces.joins[atomicAdd(&join_count, 1)] = {item, slot, cut.pieces};
    for (int piece = 0; piece < cut.pieces; ++piece) {
      queue.tasks[place + piece] = {item, cut.start_of(piece), cut.start_of(piece + 1), cut.pieces > 1 ? slot++ : -1};
    }
  });
  __syncthreads();
  if (threadIdx.x == 0) {
    *queue.taken = 0;
    *queue.length = length;
    if (pieces.join_count != nullptr) *pieces.join_count = join_count;
  }
  return length;
}

__global__ void __launch_bounds__(kScheduleThreads, 1)
    schedule_rows(const __grid_constant__ Params params, const Queue queue, const RowTiling tiling) {
  join_chain_of_kernels();
  schedule(queue, Pieces{}, [&](int item) {
    const RowPlace place = place_of(params, queue, tiling, item);
    return row_list(params, place.batch, place.head, place.tile * tiling.tokens / params.block).count;
  });
}

__global__ void __launch_bounds__(kScheduleThreads, 1)
    schedule_columns(const __grid_constant__ Params params, const Queue queue, const Columns columns,
                     const Pieces pieces) {
  join_chain_of_kernels();
  const auto cost_of = [&](int item) {
    const auto [batch, kv_head, block] = place_of(queue, item, params.kv_heads, params.kv_blocks);
    const int keys = keys_of(params, batch);
    const Span real = real_keys(params, batch, keys, block);
    const Span entries =
        column_list(params, columns, batch, kv_head, block, real, diagonal_shift(params, keys)).entries;
    return (entries.end - entries.begin) * columns.repeats;
  };
  sort_tail(queue.tasks, schedule(queue, pieces, cost_of), pieces.pipelines);
}

}  // namespace cubind::attention
