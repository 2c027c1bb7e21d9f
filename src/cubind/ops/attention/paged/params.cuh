// The shape of a kernel and its struct parameters, as both it and the planner see them. gpu.cpp fills them.
#pragma once

#include "cubind/ops/attention/shared/rule.cuh"

namespace cubind::generated {
struct Features;
}

namespace cubind::attention::paged {

/// A warp takes this many keys at a time. They lie in one page, and in one block of the mask.
inline constexpr int kTileKeys = 16;
/// The most blocks that share a tile of queries in a cluster.
inline constexpr int kMaxSplits = 16;
/// For a kernel that learns the size of its cluster at launch.
inline constexpr int kAnySplits = 0;
inline constexpr int kMergeThreads = 128;

struct Tiling {
  int dim;   ///< Padded to a multiple of 64.
  int rows;  ///< Of a tile of queries: 16 or 32.
  int warps;
  int stages;  ///< The tiles of keys that each warp keeps in flight.
  int splits;  ///< The blocks of a cluster, or kAnySplits.
};

template <int kDim>
inline constexpr Tiling kPortableTiling = {
    .dim = kDim, .rows = 16, .warps = kDim == 256 ? 2 : 4, .stages = kDim == 64 ? 4 : 3, .splits = 1};

/// The bits of an element of either 16-bit type.
using Half = unsigned short;

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
template <class Value>
struct Input {
  const Value* data;
  long long batch_strides[kMaxBatchRank];
};

struct Features {
  int dim, is_vmapped, has_mask;
};

struct Params : Specialized<Features, generated::Features> {
  /// The caller's batch comes first, then the axes of vmap from the innermost.
  device::Divisor batch_sizes[kMaxBatchRank];
  device::Divisor groups, group_heads, groups_per_kv_head, q_tiles_per_group, page_tiles;
  unsigned q_tiles, heads, q_len, pages, max_pages, kv_len;
  unsigned token_bytes;  ///< From one key of a page to the next.
  unsigned page_stride;  ///< From one page to the next, in tiles.
  long long kv_head_bytes, q_token_stride, q_head_stride;
  int max_kv_tiles;
  int block_shift;  ///< A block of the mask has 2^block_shift tiles.
  unsigned kv_blocks;
  int max_count;
  int list_stride;  ///< From one group's list to the next: 1, or 0 if all share one.
  Rule rule;
  Half* out;
  float* lse;
  Input<Half> q, k_pages, v_pages;
  Input<int> page_table, kv_lengths, indices, counts, kv_block_sizes;
  Input<float> sinks;
};
// NOLINTEND(modernize-avoid-c-arrays)

/// In stream-K, block b leaves its Partials of query tile t in slot t + b. No other pair has that slot, since neither
/// number falls from one pair to the next.
struct Partials {
  float4* sums;     ///< [slots, rows, kTiling.dim / 4]
  float2* weights;  ///< [slots, rows]
  int2* blocks;     ///< The first and the last that have a part, by query tile.
  int rows;
};

}  // namespace cubind::attention::paged
