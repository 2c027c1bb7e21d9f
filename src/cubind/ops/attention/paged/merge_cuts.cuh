// Merges the pieces of the query tiles whose keys were cut.
#pragma once

#include "cubind/ops/attention/paged/epilogue.cuh"

namespace cubind::attention::paged {

/// Along x the grid has the Cuts of both kinds, and along y it shares a Cut's items.
extern "C" __global__ void __launch_bounds__(kMergeThreads)
    merge_cuts(const __grid_constant__ Params params, const __grid_constant__ AllPartials all) {
  constexpr int kAtOnce = 12;
  join_chain_of_kernels();
  const bool is_second = blockIdx.x >= all.of[0].cut_count;
  const Partials& partials = all.of[is_second];
  const Cut cut = partials.cuts[blockIdx.x - (is_second ? all.of[0].cut_count : 0)];
  if (cut.pieces == 0) return;
  const QueryTile q_tile(params, partials.rows, cut.rows, cut.group);
  const uint32_t row_items = params.v_dim / 4;
#pragma unroll 1
  for (uint32_t item = blockIdx.y * kMergeThreads + threadIdx.x; item < q_tile.rows * row_items;
       item += gridDim.y * kMergeThreads) {
    const int row = item / row_items;
    const int column = item % row_items;
    const Output output(q_tile, row, 4 * column);
    Partial whole;
#pragma unroll 1
    for (int first = 0; first < cut.pieces; first += kAtOnce) {
      whole = merge(whole, merge<kAtOnce>(cut.pieces - first, [&](int i) {
                      const int slot = first + i == 0 ? cut.first_slot : cut.second_slot + first + i - 1;
                      const int at = slot * partials.rows + row;
                      return Partial{partials.sums[at * partials.row_items + column], partials.weights[at]};
                    }));
    }
    output.store(whole);
  }
}

}  // namespace cubind::attention::paged
