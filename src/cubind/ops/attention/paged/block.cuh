// What a block does with its share of the keys of a query tile. Its warps take the key tiles round-robin, each through
// a ring of its own, and do not meet until the end. Past dim 256 they all take each tile, and a slice of its features.
//
// `Kernel` gives Element, kTiling, kWideFetch, kEvictsFirst and kOverlap.
#pragma once

#include "cubind/ops/attention/paged/epilogue.cuh"
#include "cubind/ops/attention/paged/warp.cuh"

namespace cubind::attention::paged {

/// When the next kernel of the stream may start. With kNever, this one does not start early either.
enum class Overlap { kNever, kAfterKeys, kAtOnce };

template <class Kernel>
__device__ __forceinline__ void start_kernel() {
  if constexpr (Kernel::kOverlap != Overlap::kNever) wait_for_previous_kernel();
  if constexpr (Kernel::kOverlap == Overlap::kAtOnce) let_next_kernel_start();
}

template <class Kernel>
__device__ __forceinline__ void near_end_of_kernel() {
  if constexpr (Kernel::kOverlap == Overlap::kAfterKeys) let_next_kernel_start();
}

template <class Kernel>
struct Block {
  static constexpr Tiling kTiling = Kernel::kTiling;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kWarps = kTiling.warps;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr bool kIsSliced = kTiling.slices > 1;
  /// The tiles of keys that the block takes at once.
  static constexpr int kStepTiles = kIsSliced ? 1 : kWarps;
  static constexpr int kWarpItems = kTiling.v_dim / 4;
  static constexpr int kRowItems = kTiling.slices * kWarpItems;

  union {
    Stage<Kernel> ring[kStages];
    Sums<kRows, kTiling.v_dim> sums;
  } warps[kWarps];
  float2 weights[kWarps][kRows];
  /// Two, so that one barrier in a step is enough.
  float4 exchanges[kIsSliced ? 2 * sizeof(Exchange<kTiling.slices>) / sizeof(float4) : 1];

  static __device__ __forceinline__ Output output_of(const QueryTile& q_tile, uint32_t item) {
    return Output(q_tile, item / kRowItems, item % kRowItems * 4);
  }

  /// `share` is the block's, in which a step is kStepTiles tiles.
  __device__ __forceinline__ void attend(const QueryTile& q_tile, const Keys& keys, Share share) {
    const int warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0);
    const int slice = kIsSliced ? warp : 0;
    Warp<Kernel> math(q_tile, slice);
    Loader<Kernel> loader(q_tile, keys, {share.begin + warp - slice, share.stride, share.limit}, slice * kTiling.dim);
    Loaded in_flight[kStages] = {};
    // The first steps only fill the ring. One loop for both keeps the code short, and it all has to be fetched.
#pragma unroll 1
    for (int step = 0, slot = 0;; ++step, slot = slot + 1 == kStages ? 0 : slot + 1) {
      Stage<Kernel>& stage = warps[warp].ring[slot];
      if (step >= kStages) {
        if (in_flight[0].first_key < 0) break;
        wait_for_copies<kStages - 1>();
        __syncwarp();
        math.attend(stage, in_flight[0], keys.length,
                    reinterpret_cast<Exchange<kTiling.slices>*>(exchanges)[kIsSliced ? step % 2 : 0]);
        __syncwarp();
      }
#pragma unroll
      for (int i = 1; i < kStages; ++i) in_flight[i - 1] = in_flight[i];
      in_flight[kStages - 1] = loader.load_next(stage);
      commit_copies();
    }
    math.store(warps[warp].sums, weights[warp]);
    __syncthreads();
  }

  /// After `attend`, calls `take(item, partial)` for each item of the query tile.
  template <class Take>
  __device__ __forceinline__ void merge_warps(const QueryTile& q_tile, const Take& take) {
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < q_tile.rows * kRowItems; item += kThreads) {
      const int row = item / kRowItems;
      const int column = item % kRowItems;
      take(item, merge<kStepTiles>(kStepTiles, [&](int part) {
             const int warp = kIsSliced ? column / kWarpItems : part;
             return Partial{warps[warp].sums[row][column % kWarpItems], weights[warp][row]};
           }));
    }
  }
};

}  // namespace cubind::attention::paged
