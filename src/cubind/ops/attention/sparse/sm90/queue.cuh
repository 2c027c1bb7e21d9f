// How persistent blocks get their tasks.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"
#include "cubind/ops/attention/sparse/walk.cuh"

namespace cubind::attention {

/// Called by a whole warp. Each of the `pipelines` starts with its own number as its ticket.
__device__ __forceinline__ int next_ticket(const Queue& queue, int pipelines) {
  return uniform(lane_index() == 0 ? pipelines + atomicAdd(queue.taken, 1) : 0);
}

template <bool kScheduled>
__device__ __forceinline__ Task task_of(const Queue& queue, int ticket) {
  if constexpr (!kScheduled) return {ticket < queue.items ? ticket : -1, 0, 0, -1};
  if (ticket >= __ldg(queue.length)) return {-1};
  const int4 task = __ldg(reinterpret_cast<const int4*>(queue.tasks + ticket));
  return {uniform(task.x), uniform(task.y), uniform(task.z), uniform(task.w)};
}

__device__ __forceinline__ Place place_of(const Queue& queue, uint32_t item, uint32_t heads, uint32_t tiles) {
  return place_of(item, queue.items, queue.heads_together, heads, tiles);
}

/// What a loader tells the math warps about a task.
enum class Status : int { kBusy, kEmpty, kFinished };

}  // namespace cubind::attention
