// Stream-K, for any mix of lengths. The key tiles of all query tiles are laid end to end, and each block takes an equal
// range. A second launch merges the query tiles that were cut. Every block finds its range itself, on the device.
#pragma once

#include "cubind/ops/attention/paged/block.cuh"

namespace cubind::attention::paged {

/// What starting and ending a query tile costs a block, as a number of key tiles. They come before its real ones.
inline constexpr int kOverheadTiles = 8;

/// A query tile, and where its key tiles start among them all.
struct Cursor {
  int64_t start;
  uint32_t q_tile;
};

template <class Kernel>
struct StreamKSmem {
  Block<Kernel> block;
  Cursor first;
  /// Kept here, since the widest kernels have no register to spare.
  int64_t per_block;
};

/// Gives the length of each block's range, and sets `first` to the query tile in which this block's begins.
template <class Kernel>
__device__ __forceinline__ int64_t find_range(const Params& params, uint32_t q_tiles, uint32_t blocks, Cursor& first) {
  const auto cost_of = [&](uint32_t q_tile) {
    return kOverheadTiles + Keys(QueryTile::at(params, Kernel::kTiling.rows, q_tile)).tiles;
  };
  const uint32_t run = ceil_div(q_tiles, Block<Kernel>::kThreads);
  const uint32_t begin = threadIdx.x * run;
  const uint32_t end = min(begin + run, q_tiles);
  if (threadIdx.x == 0) first.q_tile = q_tiles;
  int64_t cost = 0;
#pragma unroll 1
  for (uint32_t q_tile = begin; q_tile < end; ++q_tile) cost += cost_of(q_tile);
  const Scan<int64_t> scan = scan_block(cost);
  // With offsets, the grid was chosen for more work than there may be.
  const int64_t shortest = params.has_offsets ? kOverheadTiles + 2 * Block<Kernel>::kStepTiles : 1;
  const int64_t per_block = max((scan.total + blocks - 1) / blocks, shortest);
  const int64_t start = blockIdx.x * per_block;
  if (scan.before <= start && start < scan.before + cost) {
    Cursor cursor = {scan.before, begin};
#pragma unroll 1
    for (; cursor.q_tile + 1 < end; ++cursor.q_tile) {
      const int64_t next = cursor.start + cost_of(cursor.q_tile);
      if (next > start) break;
      cursor.start = next;
    }
    first = cursor;
  }
  __syncthreads();
  return per_block;
}

/// Only a block's first and last query tiles can be cut. Block b has slot b for one that an earlier block began, and
/// slot gridDim.x + b and Cut b for one that it begins.
template <class Kernel>
__device__ __forceinline__ void attend_to_range(const Params& params, const Partials& partials) {
  using Block = paged::Block<Kernel>;
  auto& smem = dynamic_smem<StreamKSmem<Kernel>>();
  start_kernel<Kernel>();
  if (threadIdx.x == 0) partials.cuts[blockIdx.x].pieces = 0;
  const uint32_t q_tiles = params.has_offsets ? params.schedule.counts->q_tiles : params.q_tiles;
  const uint32_t blocks = params.has_offsets ? params.schedule.counts->blocks : gridDim.x;
  if (blockIdx.x >= blocks) return;
  const int64_t per_block = find_range<Kernel>(params, q_tiles, blocks, smem.first);
  if (smem.first.q_tile == q_tiles) return;
  if (threadIdx.x == 0) smem.per_block = per_block;
  // Both count from the start of the present query tile.
  int begin = blockIdx.x * per_block - smem.first.start;
  int64_t end = begin + per_block;
#pragma unroll 1
  for (uint32_t index = smem.first.q_tile; index < q_tiles && end > 0; ++index, begin = 0) {
    const QueryTile q_tile = QueryTile::at(params, Block::kRows, index);
    const Keys keys(q_tile);
    const int cost = kOverheadTiles + keys.tiles;
    const int limit = static_cast<int>(min(end, int64_t{params.max_kv_tiles + kOverheadTiles})) - kOverheadTiles;
    smem.block.attend(q_tile, keys, {max(begin - kOverheadTiles, 0), Block::kStepTiles, limit});
    const int slot = begin == 0 ? gridDim.x + blockIdx.x : blockIdx.x;
    const bool is_whole = begin == 0 && end >= cost;
    if (threadIdx.x == 0 && begin == 0 && !is_whole) {
      const int pieces = 1 + ceil_div(cost - end, min(smem.per_block, int64_t{cost}));
      partials.cuts[blockIdx.x] = {q_tile.place, q_tile.group, pieces, slot, int(blockIdx.x) + 1};
    }
    const int first_row = slot * partials.rows;
    smem.block.merge_warps(q_tile, [&](uint32_t item, const Partial& partial) {
      if (is_whole) return Block::output_of(q_tile, item).store(partial);
      partials.sums[first_row * Block::kRowItems + item] = partial.sums;
      if (item % Block::kRowItems == 0) partials.weights[first_row + item / Block::kRowItems] = partial.weight;
    });
    __syncthreads();
    end -= cost;
  }
  near_end_of_kernel<Kernel>();
}

}  // namespace cubind::attention::paged
