// The knobs of the Hopper kernels, their defaults, and the shared memory that follows from them.
#pragma once

#include "cubind/ops/attention/shared/problem.h"
#include "cubind/ops/attention/sparse/sm90/forward_tiling.h"
#include "cubind/ops/attention/sparse/sm90/params.cuh"
#include "cubind/ops/attention/sparse/sm90/staged_array.h"

namespace cubind::attention {

inline constexpr int kWidestDim = 512;

/// What the three main kernels have in common.
struct BlockConfig {
  int warpgroups = 0;
  int stages = 0;
  int loader_registers = 0;
  int64_t smem_bytes = 0;
  int chunk = 0;  ///< The features in a stage, if that holds a chunk of 64 tokens. The kernel is then one in wide/.
  std::optional<StagedArray> staged;
  std::optional<int> chosen_pipelines;

  [[nodiscard]] int pipelines() const { return chosen_pipelines.value_or(warpgroups == 1 ? 2 : 1); }
  [[nodiscard]] int threads() const { return 128 * (pipelines() * warpgroups + 1); }
};

/// Of a kernel that holds queries and streams keys.
struct RowConfig : BlockConfig {
  bool shares_queries = false;  ///< The warpgroups hold the same 64.
  int blocks_per_step = 1;
  bool queries_in_registers = false;
  bool ping_pong = false;
  bool stages_output = false;
  bool chains_tasks = false;
  int query_stages = 1;
  int tile_heads = 1;
  Expr splits = 1;
  Expr scratch_rows;
};

/// Of the kernel that holds keys and streams queries.
struct ColumnConfig : BlockConfig {
  int tile_q = 0;
  DqPath dq_path = DqPath::kSeparatePass;
  bool split_columns = true;
  int key_slots = 1;
};

/// Of the backward kernel that holds all the keys of a head.
struct ShortConfig : BlockConfig {
  int key_tiles = 0;
  int key_slots = 0;
};

struct Sm90Config {
  int dim = 0;  ///< Of a tile.
  RowConfig forward;
  ColumnConfig keys;
  RowConfig dq;
  std::optional<ShortConfig> few_keys;  ///< If set, it takes the place of those two.
};

/// Throws InvalidArgument, with the reason, for knobs that do not suit the problem.
Sm90Config make_config(const Problem& problem, const ForwardTiling& tiling);

}  // namespace cubind::attention
