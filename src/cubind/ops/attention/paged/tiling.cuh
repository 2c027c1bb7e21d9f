// The shape of a kernel, as both it and the planner see it.
#pragma once

namespace cubind::attention::paged {

/// A warp takes this many keys at a time. They lie in one page, and in one block of the mask.
inline constexpr int kTileKeys = 16;
/// The most blocks that share a unit in a cluster.
inline constexpr int kMaxSplits = 16;
/// For a kernel that learns the size of its cluster at launch.
inline constexpr int kAnySplits = 0;
inline constexpr int kMergeThreads = 128;

struct Tiling {
  int dim;   ///< Padded to a multiple of 64.
  int rows;  ///< 16 or 32 of a team's rows. With their keys they are a unit of work.
  int warps;
  int stages;  ///< The tiles that each warp keeps in flight.
  int splits;  ///< The blocks of a cluster, or kAnySplits.
};

/// What the tuned kernels know as they compile, and the portable ones read from their arguments.
struct Features {
  int dim;
  bool mapped;  ///< By vmap.
  bool has_mask;
  bool has_window;
  bool has_softcap;
};

template <int kDim>
inline constexpr Tiling kPortableTiling = {
    .dim = kDim, .rows = 16, .warps = kDim == 256 ? 2 : 4, .stages = kDim == 64 ? 4 : 3, .splits = 1};

}  // namespace cubind::attention::paged
