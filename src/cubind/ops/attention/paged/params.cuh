// The shape of a kernel and its struct parameters, as both it and the planner see them. planner.cpp fills them.
#pragma once

#include "cubind/ops/attention/shared/rule.cuh"

namespace cubind::generated {
struct Features;
}

namespace cubind::attention::paged {

/// A warp takes this many keys at a time. They lie in one block of the mask, and in one page unless pages are small.
inline constexpr int kTileKeys = 16;
/// The most blocks that share a tile of queries in a cluster.
inline constexpr int kMaxSplits = 16;
/// For a kernel that learns the size of its cluster at launch.
inline constexpr int kAnySplits = 0;
inline constexpr int kMergeThreads = 128;
inline constexpr int kMergeBlocksPerSm = 4;
/// A thread of the merge takes so many items at once, if there are many and the pieces are few.
inline constexpr int kMergedItems = 4;
inline constexpr int kScheduleThreads = 256;
/// No split of a prompt's keys has fewer steps on average.
inline constexpr int kFewestSplitSteps = 3;
/// Dims past 256 are cut into slices of this many features, one for each warp.
inline constexpr int kSliceDim = 192;
inline constexpr int kMaxSlices = 3;

struct Tiling {
  int dim;    ///< A warp's features of a key, padded to a multiple of 64.
  int v_dim;  ///< And of a value.
  int rows;   ///< Of a tile of queries: 16 or 32.
  int warps;
  int stages;  ///< The tiles of keys that each warp keeps in flight.
  int splits;  ///< The blocks of a cluster, or kAnySplits.
  int slices;  ///< 1 if the warps take different keys. Otherwise there are as many, and they take different features.
  int element_bytes;  ///< Of the pages.
  int has_values;     ///< 0 if a stage has no room for them, because they are part of the keys.
};

CUBIND_HOST_DEVICE constexpr Tiling portable_tiling(int dim, int element_bytes) {
  const int slices = dim > 256 ? kMaxSlices : 1;
  return {.dim = slices > 1 ? kSliceDim : dim,
          .v_dim = slices > 1 ? kSliceDim : dim,
          .rows = 16,
          .warps = slices > 1 ? slices : (dim == 256 ? 2 : 4),
          .stages = slices > 1 ? 2 : (dim == 64 ? 4 : 3) + 2 - element_bytes,
          .splits = 1,
          .slices = slices,
          .element_bytes = element_bytes,
          .has_values = 1};
}

/// The bits of an element of either 16-bit type.
using Half = unsigned short;

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
template <class Value>
struct Input {
  const Value* data;
  long long batch_strides[kMaxBatchRank];
};

struct Pool {
  Input<char> bytes;
  long long head_bytes;
  unsigned token_bytes;  ///< From one key of a page to the next.
};

/// Rows of a sequence's head groups. Row r is head r % group_heads of a group, at the sequence's query r / group_heads.
struct alignas(16) Rows {
  unsigned entry;
  unsigned q_begin, q_len;  ///< The sequence's place in q.
  unsigned first;
};

/// A sequence for the kernels that hold many rows. An item is a tile of one head group, with one split of its keys.
struct alignas(16) Prompt {
  unsigned entry, q_begin, q_len;
  unsigned first_item;
  unsigned splits;
  unsigned first_slot;  ///< Of its Partials, if there are several splits.
  int length;
};

struct Counts {
  unsigned q_tiles;  ///< For stream-K, and the blocks that share them.
  unsigned blocks;
  unsigned prompts, items;
  unsigned taken;  ///< Of the items.
};

/// What `schedule` has made of the offsets and lengths.
struct Schedule {
  Counts* counts;
  Rows* tiles;      ///< For stream-K. Each stands for a query tile in every head group.
  Prompt* prompts;  ///< Longest first.
};

struct Features {
  int is_bf16, dim, v_dim, is_vmapped, has_mask, has_offsets;
  int has_small_pages;  ///< A tile of keys may lie in several.
  int shares_values;    ///< They are the first features of the keys.
};

struct Params : Specialized<Features, generated::Features> {
  /// The caller's batch comes first, then the axes of vmap from the innermost.
  device::Divisor batch_sizes[kMaxBatchRank];
  device::Divisor groups, group_heads, groups_per_kv_head, q_tiles_per_group, page_size, page_tiles;
  unsigned q_tiles, heads, q_len, pages, max_pages, kv_len;
  unsigned page_stride;  ///< From one page to the next in either pool: in tiles, or if pages are small in keys.
  long long q_token_stride, q_head_stride;
  int max_kv_tiles;
  int block_shift;  ///< A block of the mask has 2^block_shift tiles.
  unsigned kv_blocks;
  int max_count;
  int list_stride;  ///< From one group's list to the next: 1, or 0 if all share one.
  Rule rule;
  Half* out;
  float* lse;
  Input<Half> q;
  Pool k, v;
  Input<int> page_table, kv_lengths, indices, counts, kv_block_sizes;
  Input<float> sinks, k_scales, v_scales;
  Input<int> q_offsets;
  Schedule schedule;
};

/// A query tile whose keys were cut into pieces. The first has a slot of its own, and the others follow each other.
struct alignas(16) Cut {
  Rows rows;
  unsigned group;
  int pieces;  ///< 0 if this record is not in use.
  int first_slot, second_slot;
};

struct Partials {
  float4* sums;     ///< [slots, rows, row_items]
  float2* weights;  ///< [slots, rows]
  Cut* cuts;
  int cut_count;
  int rows;
  int row_items;  ///< An item is four features.
};

/// Those of stream-K, and those of the prompts.
struct AllPartials {
  Partials of[2];
};

/// Of the keys, and of the values.
struct PoolMaps {
  device::TensorMap of[2];
};
// NOLINTEND(modernize-avoid-c-arrays)

/// What `schedule` knows of the kernels that follow it.
struct Dealing {
  unsigned entries;  ///< Of vmap.
  int tile_rows, blocks;
  /// A sequence is a prompt if it has at least so many queries, and rows in a group.
  unsigned prompt_queries, prompt_rows;
  int prompt_tile_rows, step_keys, prompt_blocks;
  unsigned slots;
  /// How long a block of stream-K takes for a key, in eighths of the time that a prompt's tile takes. With 0, stream-K
  /// takes all its blocks.
  int decoding_weight;
};

}  // namespace cubind::attention::paged
