// How persistent blocks get their work, and how a loader warp walks a list.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/device/math.cuh"

namespace cubind::attention {

using namespace cubind::device;

/// An item is a tile of queries or a column of keys. A long column is cut into pieces, whose sums meet in slots.
struct alignas(16) Work {
  int item;  ///< -1 when there is no more.
  int piece;
  int pieces;
  int first_slot;
};

struct Queue {
  int* taken;   ///< Starts at 0.
  int* length;  ///< Of `works`.
  Work* works;  ///< Null if the items are taken whole and in their own order.
  int items;
  /// So many heads advance together, from their longest tiles down, while what they read fits in L2.
  int heads_together;

  /// Called by a whole warp. Each of the `teams` starts with its own number as its ticket.
  __device__ __forceinline__ int next_ticket(int teams) const {
    return uniform(lane_index() == 0 ? teams + atomicAdd(taken, 1) : 0);
  }

  template <bool kScheduled>
  __device__ __forceinline__ Work work_of(int ticket) const {
    if constexpr (!kScheduled) return {ticket < items ? ticket : -1, 0, 1, 0};
    if (ticket >= __ldg(length)) return {-1};
    const int4 work = __ldg(reinterpret_cast<const int4*>(works + ticket));
    return {uniform(work.x), uniform(work.y), uniform(work.z), uniform(work.w)};
  }

  struct Place {
    int batch, head, tile;
  };

  __device__ __forceinline__ Place place_of(uint32_t item, uint32_t heads, uint32_t tiles) const {
    const uint32_t first_head = item / tiles / heads_together * heads_together;
    const uint32_t together = min(heads_together, items / tiles - first_head);
    const uint32_t within = item - first_head * tiles;
    const uint32_t head = first_head + within % together;
    return {static_cast<int>(head / heads), static_cast<int>(head % heads), static_cast<int>(within / together)};
  }
};

/// Judges 32 entries of a list at a time, one in each lane, and gives those that count one by one.
class Walk {
 public:
  __device__ __forceinline__ Walk(int begin, int end) : at_(begin), end_(end) {}

  /// `judge(entry)` gives a code from 0 up, or -1 to skip the entry. The walk gives -1 at its end.
  template <class Judge>
  __device__ __forceinline__ int next(const Judge& judge) {
#pragma unroll 1
    for (; pending_ == 0 && at_ < end_; at_ += 32) {
      code_ = at_ + lane_index() < end_ ? judge(at_ + lane_index()) : -1;
      pending_ = __ballot_sync(kWholeWarp, code_ >= 0);
    }
    if (pending_ == 0) return -1;
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    return __shfl_sync(kWholeWarp, code_, lane);
  }

 private:
  int at_;
  int end_;
  uint32_t pending_ = 0;
  int code_ = -1;
};

/// What a loader tells the math warps about a work.
enum class Status : int { kBusy, kEmpty, kFinished };

}  // namespace cubind::attention
