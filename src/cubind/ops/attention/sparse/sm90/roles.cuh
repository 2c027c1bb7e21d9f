// What the three main kernels share: their tiles, and how their loaders fetch them.
#pragma once

#include "cubind/ops/attention/shared/sm90/pipeline.cuh"
#include "cubind/ops/attention/sparse/lists.cuh"
#include "cubind/ops/attention/sparse/sm90/queue.cuh"

namespace cubind::attention {

inline constexpr int kBlock = Params::block;
inline constexpr bool kHasMask = Params::has_mask;

inline constexpr int kKeyWidth = product_width(Params::dim);
inline constexpr int kValueWidth = product_width(Params::v_dim);

/// The first ticket of the calling loader's pipeline, and the number of pipelines in the grid.
__device__ __forceinline__ int first_ticket() { return uniform(threadIdx.x / 32) * gridDim.x + blockIdx.x; }
__device__ __forceinline__ int pipeline_count() { return kPipelines * gridDim.x; }

template <int kRows>
using HeadTile = OperandTile<Element, kRows, kDim>;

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
