// Lets the blocks of a tile of blockwise fp8 share one scale, where their maxima are alike.
#pragma once

#include "cubind/device/types.cuh"
#include "cubind/formats/blockwise.cuh"

namespace cubind::fp8 {

/// It lies in shared memory, and serves a thread block of kWarps.
template <int kWarps>
class TileMaxima {
 public:
  /// All threads call it, each with the largest magnitude of one of the tile's blocks, or with 0. It gives the one from
  /// which to make that block's scale.
  __device__ __forceinline__ float share(float largest) {
    // Magnitudes compare as their bits do. Less one, a zero comes last.
    const unsigned bits = __float_as_uint(largest);
    const uint2 of_warp = range_of_lanes({bits - 1, bits});
    if (threadIdx.x % 32 == 0) ranges_[threadIdx.x / 32] = of_warp;
    __syncthreads();
    const uint2 range = range_of_lanes(ranges_[threadIdx.x % kWarps]);
    return can_share_scale(__uint_as_float(range.x + 1), __uint_as_float(range.y)) ? __uint_as_float(range.y) : largest;
  }

 private:
  __device__ __forceinline__ static uint2 range_of_lanes(uint2 own) {
    return {__reduce_min_sync(device::kWholeWarp, own.x), __reduce_max_sync(device::kWholeWarp, own.y)};
  }

  uint2 ranges_[kWarps];
};

}  // namespace cubind::fp8
