// The struct parameters that only the tuned kernels take. backend.cpp fills them.
#pragma once

#include "cubind/ops/attention/sparse/params.cuh"

namespace cubind::attention {

/// How the share of dq that backward_keys finds reaches its fp32 sums. The values are those of the knob backward_dq.
enum class DqPath : unsigned char { kSeparatePass, kFromRegisters, kThroughSmem };

struct TensorMaps {
  device::TensorMap q, k, v, d_out;
};

/// An item is a tile of queries or a column of keys. A column may be cut into pieces, each with a slot for its sums.
struct alignas(16) Task {
  int item;        ///< -1 when there is no more.
  int begin, end;  ///< Its part of the item's list.
  int slot;        ///< -1 for a whole item.
};

/// A column that was cut. Its pieces' slots follow each other.
struct alignas(16) Join {
  int item, first_slot, pieces;
};

struct Pieces {
  int slots;
  int pipelines;      ///< Of the main kernel.
  int columns_in_l2;  ///< L2 holds what so many columns stream.
  int* join_count;
  Join* joins;
  float4* sums;  ///< [slots, block / 16 warps, dk and dv, kDim / 8, 32 lanes].
};

struct Queue {
  int* taken;   ///< Starts at 0.
  int* length;  ///< Of `tasks`.
  Task* tasks;  ///< Null if the items are taken whole and in their own order.
  int items;
  int heads_together;
};

/// The items of a kernel that holds queries. A tile has `tokens` queries of each of `heads` heads that share a KV head
/// (packed GQA), and its keys are cut into `splits` items (split-KV).
struct RowTiling {
  int heads, tokens, splits;
};

/// What the items of a split tile leave for merge_splits. Rows are counted as in lse.
struct SplitResults {
  float4* sums;     ///< [rows, splits, v_dim / 4]
  float2* weights;  ///< [rows, splits]
  int splits;
};

/// In merge_splits, so many lanes share the splits of four columns of a row.
inline constexpr int kMergeLanes = 4;
inline constexpr int kMergeThreads = 128;

/// A copy of the first `keys` of each row, with a gap that makes the row a multiple of 16 bytes.
struct AlignedRows {
  const void* from;
  void* to;
  long long count;
  int from_keys, to_keys, keys, gap_start;
};
inline constexpr int kAlignThreads = 256;

struct Gradients {
  Element* dk;
  Element* dv;
  float* dq_sums;
  Pieces pieces;
};

struct ShortGradients {
  Element* dq;
  Element* dk;
  Element* dv;
};

}  // namespace cubind::attention
