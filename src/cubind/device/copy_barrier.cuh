// Barriers for buffers that threads fill, by cp.async or by their own stores, and not TMA.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/device/math.cuh"

namespace cubind::device {

/// An mbarrier for a buffer that whole warps fill by cp.async (sm_90).
struct CopyBarrier : detail::Mbarrier {
  __device__ __forceinline__ void init(int threads) { detail::init(*this, threads + threads / 32); }
  /// The buffer is full once the copies that these threads have started are in. What lane 0 has stored goes with it.
  __device__ __forceinline__ void fill() {
    arrive_after_copies();
    if (lane_index() == 0) detail::arrive(*this);
    __syncwarp();
  }
};

/// The barriers of one buffer that a warpgroup fills so. Its uses have parity 0, 1, 0 and so on.
class CopyRing {
 public:
  __device__ __forceinline__ void init(int reading_threads) {
    filled_.init(kWarpgroupThreads);
    detail::init(drained_, reading_threads);
  }
  __device__ __forceinline__ void wait_until_free(uint32_t parity) { drained_.wait(parity ^ 1); }
  __device__ __forceinline__ void fill() { filled_.fill(); }
  __device__ __forceinline__ void take(uint32_t parity) { filled_.wait(parity); }
  __device__ __forceinline__ void release() { drained_.arrive(); }

 private:
  CopyBarrier filled_;
  detail::ThreadBarrier drained_;
};

/// What the warp has written goes to wgmma. Each lane arrives for itself, since racecheck can follow only that.
__device__ __forceinline__ void hand_over(detail::Mbarrier& filled) {
  ProxyFence();
  detail::arrive(filled);
  __syncwarp();
}

/// For what threads write and other threads read.
struct ThreadSignal : detail::ThreadBarrier {
  __device__ __forceinline__ void init(int arrivals) { detail::init(*this, arrivals); }
};

}  // namespace cubind::device
