// Fills wgmma's tiles of 64 rows from rows that lie anywhere in global memory, by cp.async.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/device/copy_barrier.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"

namespace cubind::attention {

/// kWarps warps share a tile, and eight lanes copy each line of 128 bytes.
template <int kWarps>
class GatheredRows {
 public:
  static constexpr int kWarpRows = 64 / kWarps;

  __device__ __forceinline__ static int own_row() { return first_row() + threadIdx.x % kWarpRows; }

  /// Each thread gives the address of its `own_row()`, or null for zeros.
  __device__ __forceinline__ explicit GatheredRows(const void* own) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      from_[pass] = __shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own), 4 * pass + lane_index() / 8);
    }
  }

  template <int kPanels, class SharedTile>
  __device__ __forceinline__ void copy(SharedTile& tile, int first_panel) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t row = first_row() + 4 * pass + lane_index() / 8;
      const uint32_t to = shared_address(tile.at(first_panel, row)) + (threadIdx.x ^ row) % 8 * 16;
      const char* from = reinterpret_cast<const char*>(from_[pass]) + first_panel * 128 + threadIdx.x % 8 * 16;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_async_if(from_[pass] != 0, to + panel * SharedTile::kPanelBytes, from + panel * 128);
      }
    }
  }

 private:
  static constexpr int kPasses = kWarpRows / 4;

  __device__ __forceinline__ static int first_row() { return threadIdx.x / 32 % kWarps * kWarpRows; }

  uint64_t from_[kPasses];
};

/// A bit for each key of a tile, in shared memory.
struct KeyBits {
  uint64_t bits;

  /// Each thread of GatheredRows<kWarps> gives that of its own row.
  template <int kWarps>
  __device__ __forceinline__ void set(bool own) {
    const uint32_t of_warp = __ballot_sync(kWholeWarp, own);
    const int warp = threadIdx.x / 32 % kWarps;
    if (lane_index() != 0) return;
    if constexpr (kWarps == 4) reinterpret_cast<unsigned short*>(this)[warp] = of_warp;
    if constexpr (kWarps == 8) reinterpret_cast<unsigned char*>(this)[warp] = of_warp;
  }
};

/// Sets to -inf the scores of the keys that have no bit, which the whole warp has alike.
template <int kCount>
__device__ __forceinline__ void hide_absent_keys(float (&scores)[kCount], uint64_t present) {
  if (present == ~0ULL >> (64 - 2 * kCount)) return;
  const uint64_t own = present >> fragment_column();
#pragma unroll
  for (int at = 0; at < kCount; ++at) {
    if ((own >> (at / 4 * 8 + at % 2) & 1) == 0) scores[at] = -infinity();
  }
}

}  // namespace cubind::attention
