// The block of the three main kernels, one to an SM. A pipeline is a loader warp and math warpgroups of 64 rows each.
#pragma once

#include "cubind/device/tma.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/attention/sparse/lists.cuh"
#include "cubind/ops/attention/sparse/sm90/queue.cuh"

namespace cubind::attention {

using generated::Config;

inline constexpr int kBlock = Params::block;
inline constexpr bool kHasMask = Params::has_mask;

/// The features that a product goes through. TMA fills those past the dim with zeros.
__device__ constexpr int product_width(int dim) { return dim <= 128 ? (dim + 15) / 16 * 16 : (dim + 63) / 64 * 64; }
inline constexpr int kKeyWidth = product_width(Params::dim);
inline constexpr int kValueWidth = product_width(Params::v_dim);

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

/// The first ticket of the calling loader's pipeline, and the number of pipelines in the grid.
__device__ __forceinline__ int first_ticket() { return uniform(threadIdx.x / 32) * gridDim.x + blockIdx.x; }
__device__ __forceinline__ int pipeline_count() { return kPipelines * gridDim.x; }

template <int kRows>
using HeadTile = OperandTile<Element, kRows, kDim>;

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

template <class SharedTile, class Done>
__device__ __forceinline__ void load_queries(SharedTile& tile, const TensorMap& map, Done& done, int entry, int head,
                                             int first, int panels = SharedTile::kPanels, int first_feature = 0) {
#pragma unroll
  for (int panel = 0; panel < panels; ++panel) {
    load_box({tile.at(panel, 0), done}, map, first_feature + panel * kPanelColumns, first, head, entry);
  }
}

/// A block with padding is loaded so that its real tokens end the tile and TMA fills the start with zeros. NaN in the
/// padding is then never read, at no cost. Row r of the tile is key block * kBlock - pad + r, for r >= pad.
///
/// The map has tokens as [block, place in the block], so that a place before 0 is outside it and reads as zeros.
template <class SharedTile, class Done>
__device__ __forceinline__ void load_keys(SharedTile& tile, int first_row, const TensorMap& map, Done& done, int entry,
                                          int kv_head, int block, int pad, int panels = SharedTile::kPanels,
                                          int first_feature = 0) {
#pragma unroll
  for (int panel = 0; panel < panels; ++panel) {
    load_box({tile.at(panel, first_row), done}, map, first_feature + panel * kPanelColumns, -pad, block, kv_head,
             entry);
  }
}

}  // namespace cubind::attention
