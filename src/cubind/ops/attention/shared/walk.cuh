// The order in which tiles are taken, and how a warp walks a list.
#pragma once

#include "cubind/ops/attention/shared/params.cuh"

namespace cubind::attention {

struct Place {
  int batch, head, tile;
};

/// So many heads advance together, from their longest tiles down, while what they read fits in L2.
__device__ __forceinline__ Place place_of(uint32_t item, int items, int heads_together, uint32_t heads,
                                          uint32_t tiles) {
  const uint32_t first_head = item / tiles / heads_together * heads_together;
  const uint32_t together = min(heads_together, items / tiles - first_head);
  const uint32_t within = item - first_head * tiles;
  const uint32_t head = first_head + within % together;
  return {static_cast<int>(head / heads), static_cast<int>(head % heads), static_cast<int>(within / together)};
}

/// Classifies 32 entries of a list at a time, one in each lane, and gives those that count one by one.
class Walk {
 public:
  __device__ __forceinline__ Walk(int begin, int end) : at_(begin), end_(end) {}

  /// `classify(entry)` gives a code from 0 up, or -1 to skip the entry. The walk gives -1 at its end.
  template <class Classify>
  __device__ __forceinline__ int next(const Classify& classify) {
#pragma unroll 1
    for (; pending_ == 0 && at_ < end_; at_ += 32) {
      code_ = at_ + lane_index() < end_ ? classify(at_ + lane_index()) : -1;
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

}  // namespace cubind::attention
