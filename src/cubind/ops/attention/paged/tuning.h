// The knobs of the tuned backend, and what is chosen for those that a call leaves out.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/ops/attention/paged/params.cuh"
#include "cubind/ops/attention/paged/problem.h"

namespace cubind::attention::paged {

std::vector<Knob> knobs();

/// The query tiles of a call, each of up to `rows` rows of one head group of one sequence. With offsets it is a bound.
Expr q_tile_count(const Problem& problem, int rows);
/// The tiles of keys that a query tile may have at most.
Expr max_kv_tiles(const Problem& problem);

int64_t smem_bytes(const Tiling& tiling);
int blocks_per_sm(const Tiling& tiling, const DeviceInfo& gpu);
/// Enough that an SM takes no more than those. Otherwise some SMs get a block more than others, and finish late.
int64_t reserved_smem_bytes(const Tiling& tiling, const DeviceInfo& gpu);

/// `splits` is as in Tiling: 1 for a kernel with no cluster. Beside prompts, a block takes a whole SM.
Tiling tuned_tiling(const Problem& problem, const DeviceInfo& gpu, int splits, bool beside_prompts = false);
/// The blocks that each query tile gets in split-KV, or 0 for stream-K.
Expr tuned_splits(const Problem& problem, const DeviceInfo& gpu);

/// How L2 treats the keys and values that the warps load.
struct Fetching {
  bool is_wide;
  bool evicts_first;
};
Fetching tuned_fetching(const Problem& problem, const Tiling& tiling, const DeviceInfo& gpu);

/// Of Hopper's kernels for sequences with many rows. As it stands, it takes no sequence.
struct PromptTiling {
  int fewest_queries = 1 << 30, fewest_rows = 1 << 30;
  bool takes_all = false;
  int rows = 128, step_keys = 128;
  int decoding_weight = 0;
  int threads = 384;
  int64_t smem_bytes = 0;
  bool is_latent = false;
  // The rest is for the kernel that is not.
  int box_keys = 0;
  int stages = 0;
  int query_stages = 1;
  bool queries_in_registers = false, chains_tasks = false;
  int loader_registers = 56;
};

/// Nothing if split-KV or stream-K serves the whole call.
std::optional<PromptTiling> prompt_tiling(const Problem& problem, const DeviceInfo& gpu);

/// The default of the knob overlap.
int usual_overlap(const Expr& splits, const Expr& q_tiles, const DeviceInfo& gpu);

}  // namespace cubind::attention::paged
