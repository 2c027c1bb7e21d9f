// Merges the pieces of the query tiles whose keys were cut.
#pragma once

#include "cubind/ops/attention/paged/epilogue.cuh"

namespace cubind::attention::paged {

/// The loads that a thread has in flight.
inline constexpr int kLoadsAtOnce = 12;

/// A thread takes kItems items at a time. The blocks along y share them.
template <int kItems>
__device__ __forceinline__ void merge_cut(const Params& params, const Partials& partials, const Cut& cut) {
  constexpr int kPieces = kLoadsAtOnce / kItems;
  const QueryTile q_tile(params, partials.rows, cut.rows, cut.group);
  const uint32_t row_items = params.v_dim / 4;
  // A thread's items are of one row, and so share their weights.
  const uint32_t row_threads = ceil_div(row_items, kItems);
#pragma unroll 1
  for (uint32_t at = blockIdx.y * kMergeThreads + threadIdx.x; at < q_tile.rows * row_threads;
       at += gridDim.y * kMergeThreads) {
    const int row = at / row_threads;
    const int own = at % row_threads;
    const Output output(q_tile, row, 4 * own);
    Partial wholes[kItems];
#pragma unroll 1
    for (int first = 0; first < cut.pieces; first += kPieces) {
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        const int column = min(own + item * row_threads, row_items - 1);
        wholes[item] =
            merge(wholes[item], merge<kPieces>(cut.pieces - first, [&](int i) {
                    const int slot = first + i == 0 ? cut.first_slot : cut.second_slot + first + i - 1;
                    const int place = slot * partials.rows + row;
                    return Partial{partials.sums[place * partials.row_items + column], partials.weights[place]};
                  }));
      }
    }
    const float factor = output.finish(wholes[0].weight);
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (own + item * row_threads < row_items) output.store(wholes[item].sums, factor, 4 * item * row_threads);
    }
  }
}

/// The blocks along x share the Cuts of both kinds, at most 32 to a block. Most records are not in use.
extern "C" __global__ void __launch_bounds__(kMergeThreads, kMergeBlocksPerSm)
    merge_cuts(const __grid_constant__ Params params, const __grid_constant__ AllPartials all) {
  join_chain_of_kernels();
  const auto is_second = [&](int index) { return index >= all.of[0].cut_count; };
  const auto cut_at = [&](int index) {
    return is_second(index) ? all.of[1].cuts + (index - all.of[0].cut_count) : all.of[0].cuts + index;
  };
  const int own = blockIdx.x + lane_index() * gridDim.x;
  const bool is_used = own < all.of[0].cut_count + all.of[1].cut_count && cut_at(own)->pieces != 0;
#pragma unroll 1
  for (uint32_t pending = __ballot_sync(kWholeWarp, is_used); pending != 0; pending &= pending - 1) {
    const int index = blockIdx.x + (__ffs(pending) - 1) * gridDim.x;
    const Cut cut = *cut_at(index);
    const Partials& partials = all.of[is_second(index)];
    if (cut.pieces <= kLoadsAtOnce / 2 && partials.rows * params.v_dim / 4 > gridDim.y * kMergeThreads) {
      merge_cut<kMergedItems>(params, partials, cut);
    } else {
      merge_cut<1>(params, partials, cut);
    }
  }
}

}  // namespace cubind::attention::paged
