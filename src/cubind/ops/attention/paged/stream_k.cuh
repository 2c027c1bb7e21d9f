// Stream-K, for any mix of lengths. The key tiles of all query tiles are laid end to end, and each block takes an equal
// range. A second launch merges the query tiles that were cut. Every block finds its range itself, on the device.
#pragma once

#include "cubind/ops/attention/paged/block.cuh"

namespace cubind::attention::paged {

/// What starting and ending a query tile costs a block, as a number of key tiles. They come before its real ones.
inline constexpr int kOverheadTiles = 8;
/// What a block saves, in steps, if it stays within one query tile. Where no block would get more than this above an
/// equal range, each query tile has the same number of blocks to itself. With one, the merge has nothing to do.
inline constexpr int kSpareSteps = 3;

/// A block's work. Both ends count from the start of its first query tile.
struct Range {
  uint32_t q_tile;
  int begin;
  int64_t end;
  /// Of the later blocks that share a query tile which this one begins.
  int64_t length;
};

template <class Kernel>
struct StreamKSmem {
  Block<Kernel> block;
  /// Kept here, since the widest kernels have no register to spare.
  Range range;
};

/// One of `pieces` equal parts of a query tile. It is empty if the tile is short.
template <class Kernel>
__device__ __forceinline__ Range piece_of(uint32_t q_tile, int cost, int piece, int pieces) {
  constexpr int kStep = Block<Kernel>::kStepTiles;
  const int length = max(ceil_div(cost - kOverheadTiles, pieces * kStep), 1) * kStep;
  const int begin = kOverheadTiles + piece * length;
  return {q_tile, piece == 0 ? 0 : begin, piece == 0 || begin < cost ? min(begin + length, cost) : 0, length};
}

/// Its end is 0 if the block has no work.
template <class Kernel>
__device__ __forceinline__ void find_range(const Params& params, uint32_t q_tiles, uint32_t blocks, Range& range) {
  constexpr int kStep = Block<Kernel>::kStepTiles;
  const auto cost_of = [&](uint32_t q_tile) {
    return kOverheadTiles + Keys(QueryTile::at(params, Kernel::kTiling.rows, q_tile)).tiles;
  };
  const uint32_t run = ceil_div(q_tiles, Block<Kernel>::kThreads);
  const uint32_t begin = threadIdx.x * run;
  const uint32_t end = min(begin + run, q_tiles);
  const uint32_t pieces = blocks / max(q_tiles, 1u);
  const uint32_t own_tile = blockIdx.x / max(pieces, 1u);
  if (threadIdx.x == 0) range.end = 0;
  int64_t cost = 0;
  int longest = 0;
  int own_cost = 0;
#pragma unroll 1
  for (uint32_t q_tile = begin; q_tile < end; ++q_tile) {
    const int each = cost_of(q_tile);
    cost += each;
    longest = max(longest, each);
    if (q_tile == own_tile) own_cost = each;
  }
  const Scan<int64_t> scan = scan_block(cost);
  // With offsets, the grid was chosen for more work than there may be.
  const int64_t shortest = params.has_offsets ? kOverheadTiles + 2 * kStep : 1;
  const int64_t length = max((scan.total + blocks - 1) / blocks, shortest);
  const int64_t start = blockIdx.x * length;
  if (!__syncthreads_or(longest > pieces * (length + kSpareSteps * kStep))) {
    if (own_cost > 0) range = piece_of<Kernel>(own_tile, own_cost, blockIdx.x % pieces, pieces);
  } else if (scan.before <= start && start < scan.before + cost) {
    uint32_t q_tile = begin;
    int64_t offset = start - scan.before;
#pragma unroll 1
    for (; q_tile + 1 < end; ++q_tile) {
      const int each = cost_of(q_tile);
      if (each > offset) break;
      offset -= each;
    }
    range = {q_tile, static_cast<int>(offset), offset + length, length};
  }
  __syncthreads();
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
  find_range<Kernel>(params, q_tiles, blocks, smem.range);
  // Both count from the start of the present query tile.
  int64_t end = smem.range.end;
  if (end == 0) return;
  int begin = smem.range.begin;
#pragma unroll 1
  for (uint32_t index = smem.range.q_tile; index < q_tiles && end > 0; ++index, begin = 0) {
    const QueryTile q_tile = QueryTile::at(params, Block::kRows, index);
    const Keys keys(q_tile);
    const int cost = kOverheadTiles + keys.tiles;
    const int limit = static_cast<int>(min(end, int64_t{params.max_kv_tiles + kOverheadTiles})) - kOverheadTiles;
    smem.block.attend(q_tile, keys, {max(begin - kOverheadTiles, 0), Block::kStepTiles, limit});
    const int slot = begin == 0 ? gridDim.x + blockIdx.x : blockIdx.x;
    const bool is_whole = begin == 0 && end >= cost;
    if (threadIdx.x == 0 && begin == 0 && !is_whole) {
      const int pieces = 1 + ceil_div(cost - end, min(smem.range.length, int64_t{cost}));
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
