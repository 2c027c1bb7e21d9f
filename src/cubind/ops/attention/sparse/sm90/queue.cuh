// How persistent blocks get their tasks.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/ops/attention/shared/walk.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"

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

struct RowPlace {
  int batch, head, tile, split;
};

/// `head` is the tile's first. A group's last tile may have heads of the next group, whose results are dropped.
__device__ __forceinline__ RowPlace place_of(const Params& params, const Queue& queue, RowTiling tiling, int item) {
  const uint32_t tiles = ceil_div(params.q_len, tiling.tokens);
  const uint32_t splits = tiling.splits;
  const uint32_t in_group = ceil_div(params.group, tiling.heads);
  const uint32_t packs = tiling.heads == 1 ? params.heads : params.kv_heads * in_group;
  const auto [batch, pack, from_end] = place_of(queue, item, packs, tiles * splits);
  const int head = tiling.heads == 1 ? pack : pack / in_group * params.group + pack % in_group * tiling.heads;
  // Under a causal mask the last tiles are the longest.
  return {batch, head, static_cast<int>(tiles - 1 - from_end / splits), static_cast<int>(from_end % splits)};
}

}  // namespace cubind::attention
