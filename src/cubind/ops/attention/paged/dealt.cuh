// The schedule for any mix of lengths. The units' tiles are laid end to end, and each block takes an equal stretch.
// A second launch merges the pieces of each unit. Every block works out the stretches itself, from device data.
#pragma once

#include "cubind/ops/attention/paged/block.cuh"

namespace cubind::attention::paged {

/// What starting and ending a unit costs a block, as a number of tiles. They come first in the unit's stretch.
inline constexpr int kUnitTiles = 8;

/// Block b leaves its piece of unit u in slot u + b, which no other pair has, since both only rise along the line.
struct Pieces {
  float4* sums;     ///< [slots, rows, kTiling.dim / 4]
  float2* weights;  ///< [slots, rows]
  int2* blocks;     ///< The first and the last that have a piece, by unit.
  int rows;
};

/// A place on the line.
struct Cursor {
  int64_t unit_start;
  uint32_t unit;
};

template <class Kernel>
struct DealtSmem {
  Block<Kernel> block;
  Cursor first;
};

/// Gives the length of each block's stretch, and sets `first` to the unit in which this block's begins.
template <class Kernel>
__device__ __forceinline__ int64_t find_stretch(const Params& params, Features features, Cursor& first) {
  const auto cost_of = [&](uint32_t unit) {
    return kUnitTiles + Keys(Unit(params, features, Kernel::kTiling.rows, unit)).tiles;
  };
  const uint32_t run = ceil_div(params.units, Block<Kernel>::kThreads);
  const uint32_t begin = threadIdx.x * run;
  const uint32_t end = min(begin + run, params.units);
  if (threadIdx.x == 0) first.unit = params.units;
  int64_t cost = 0;
#pragma unroll 1
  for (uint32_t unit = begin; unit < end; ++unit) cost += cost_of(unit);
  const Scan<int64_t> scan = scan_block(cost);
  const int64_t stretch = (scan.total + gridDim.x - 1) / gridDim.x;
  const int64_t start = blockIdx.x * stretch;
  if (scan.before <= start && start < scan.before + cost) {
    Cursor cursor = {scan.before, begin};
#pragma unroll 1
    for (; cursor.unit + 1 < end; ++cursor.unit) {
      const int64_t next = cursor.unit_start + cost_of(cursor.unit);
      if (next > start) break;
      cursor.unit_start = next;
    }
    first = cursor;
  }
  __syncthreads();
  return stretch;
}

template <class Kernel>
__device__ __forceinline__ void attend_to_stretch(const Params& params, Features features, const Pieces& pieces) {
  using Block = paged::Block<Kernel>;
  auto& smem = dynamic_smem<DealtSmem<Kernel>>();
  start_kernel<Kernel>();
  const int64_t stretch = find_stretch<Kernel>(params, features, smem.first);
  if (smem.first.unit == params.units) return;
  // Both count from the start of the present unit.
  int begin = blockIdx.x * stretch - smem.first.unit_start;
  int64_t end = begin + stretch;
#pragma unroll 1
  for (uint32_t index = smem.first.unit; index < params.units && end > 0; ++index, begin = 0) {
    const Unit unit(params, features, Block::kRows, index);
    const Keys keys(unit);
    const int cost = kUnitTiles + keys.tiles;
    if (threadIdx.x == 0 && begin == 0) pieces.blocks[index].x = blockIdx.x;
    if (threadIdx.x == 0 && end >= cost) pieces.blocks[index].y = blockIdx.x;
    const int limit = static_cast<int>(min(end, int64_t{params.most_tiles + kUnitTiles})) - kUnitTiles;
    smem.block.attend(unit, keys, {max(begin - kUnitTiles, 0), Block::kWarps, limit});
    const int64_t first_row = int64_t{index + blockIdx.x} * pieces.rows;
    smem.block.merge_warps(unit, [&](uint32_t item, const Partial& piece) {
      pieces.sums[first_row * Block::kRowItems + item] = piece.sums;
      if (item % Block::kRowItems == 0) pieces.weights[first_row + item / Block::kRowItems] = piece.weight;
    });
    __syncthreads();
    end -= cost;
  }
  near_end_of_kernel<Kernel>();
}

/// One thread for each item of each unit.
template <class Kernel>
__device__ __forceinline__ void merge_pieces(const Params& params, Features features, const Pieces& pieces) {
  constexpr int kRowItems = Block<Kernel>::kRowItems;
  constexpr int kAtOnce = 12;
  const int64_t thread = int64_t{blockIdx.x} * kMergeThreads + threadIdx.x;
  const uint32_t index = static_cast<uint32_t>(thread / kRowItems) / pieces.rows;
  const int row = static_cast<uint32_t>(thread / kRowItems) % pieces.rows;
  const int chunk = thread % kRowItems;
  const Unit unit(params, features, Kernel::kTiling.rows, index);
  start_kernel<Kernel>();
  near_end_of_kernel<Kernel>();
  if (index >= params.units || row >= unit.rows) return;
  const Output<Kernel> output(unit, row * kRowItems + chunk);
  const int2 blocks = pieces.blocks[index];
  Partial whole = Partial::empty();
#pragma unroll 1
  for (int first = blocks.x; first <= blocks.y; first += kAtOnce) {
    whole = merge(whole, merge<kAtOnce>(blocks.y + 1 - first, [&](int i) {
                    const int64_t at = int64_t{index + first + i} * pieces.rows + row;
                    return Partial{pieces.sums[at * kRowItems + chunk], pieces.weights[at]};
                  }));
  }
  output.store(whole);
}

}  // namespace cubind::attention::paged
