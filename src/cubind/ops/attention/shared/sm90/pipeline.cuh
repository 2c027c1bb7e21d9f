// The block of a persistent kernel, one to an SM. A pipeline is a loader warp and math warpgroups of 64 rows each.
#pragma once

#include "cubind/device/tma.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/attention/shared/params.cuh"

namespace cubind::attention {

using generated::Config;

/// The features that a product goes through. TMA fills those past the dim with zeros.
__device__ constexpr int product_width(int dim) { return dim <= 128 ? (dim + 15) / 16 * 16 : (dim + 63) / 64 * 64; }

inline constexpr int kWarpgroups = Config::warpgroups;
inline constexpr int kStages = Config::stages;
inline constexpr int kMathThreads = kWarpgroups * kWarpgroupThreads;
inline constexpr int kMathWarps = kMathThreads / 32;
/// A single warpgroup leaves the tensor cores idle during its softmax, so two such pipelines share a block. As two
/// blocks they would have fewer registers, since each needs a whole warpgroup for its loader.
inline constexpr int kPipelines = Config::pipelines;
inline constexpr int kThreads = kPipelines * kMathThreads + kWarpgroupThreads;
inline constexpr int kLoaderRegisters = Config::loader_registers;
inline constexpr int kMathRegisters =
    (65536 / kThreads / 8 * 8 * kThreads - kLoaderRegisters * kWarpgroupThreads) / (kPipelines * kMathThreads) / 8 * 8;

/// The calling math warp's place in its pipeline.
__device__ __forceinline__ int math_warp() { return (threadIdx.x / 32 - 4) % kMathWarps; }

/// The calling math warp's pipeline.
__device__ __forceinline__ int math_pipeline() {
  return kPipelines == 1 ? 0 : (threadIdx.x - kWarpgroupThreads) / kMathThreads;
}

/// What a loader tells the math warps about a task.
enum class Status : int { kBusy, kEmpty, kFinished };

/// The loaders' warpgroup has warps to spare. Each calls `spare(smem, warp)`, for pipeline warp % kPipelines.
template <class Smem, class Loader, class Math, class... Spare>
__device__ __forceinline__ void run_roles(Loader loader, Math math, Spare... spare) {
  static_assert(kPipelines * sizeof(Smem) <= Config::smem_bytes, "the Plan reserves too little shared memory");
  Smem(&pipelines)[kPipelines] = dynamic_smem<Smem[kPipelines]>();
  if (threadIdx.x < kPipelines) pipelines[threadIdx.x].init_barriers();
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<kLoaderRegisters>();
    if (warp < kPipelines) loader(pipelines[kPipelines == 1 ? 0 : warp]);
    if (warp >= kPipelines) (spare(pipelines[warp % kPipelines], warp), ...);
  } else {
    grow_registers<kMathRegisters>();
    const uint32_t warpgroup = warp / 4 - 1;
    math(pipelines[kPipelines == 1 ? 0 : warpgroup / kWarpgroups],
         kPipelines == 1 ? warpgroup : warpgroup % kWarpgroups);
  }
}

/// A warpgroup's rows of a tile, as wgmma's first operand.
template <class Type, int kWidth, bool kInRegisters, class SharedTile>
struct HeldRows {
  uint32_t pairs[kWidth / 4];
  const SharedTile* tile;
  int first_row;

  __device__ __forceinline__ HeldRows(const SharedTile& tile, int warpgroup)
      : tile(&tile), first_row(warpgroup * kFragmentRows) {
    if constexpr (kInRegisters) load_fragment(pairs, tile, first_row);
  }

  template <int kCount, class KeyTile>
  __device__ __forceinline__ void start_times(float (&scores)[kCount], const KeyTile& keys) const {
    if constexpr (kInRegisters) {
      start_product<Type, kWidth, false>(scores, pairs, rows_of(keys));
    } else {
      start_product<Type, kWidth, false>(scores, rows_of(*tile, first_row), rows_of(keys));
    }
  }
};

}  // namespace cubind::attention
