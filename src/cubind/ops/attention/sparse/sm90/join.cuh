// Adds up the pieces of each column that was cut, in their own order, and rounds them.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/sm90/key_tile.cuh"
#include "cubind/ops/attention/sparse/sm90/pieces.cuh"
#include "cubind/ops/attention/sparse/sm90/queue.cuh"

namespace cubind::attention {

/// A warp takes patches of 16 keys by this many features.
inline constexpr int kPatchColumns = 32;

__global__ void __launch_bounds__(256, 2)
    join_pieces(const __grid_constant__ Params params, const Queue queue, const Gradients gradients) {
  constexpr int kAcross = kDim / kPatchColumns;
  constexpr int kPatches = Params::block / 16 * 2 * kAcross;
  const Pieces& pieces = gradients.pieces;
  const int patches = __ldg(pieces.join_count) * kPatches;
  for (int patch = threadIdx.x / 32 * gridDim.x + blockIdx.x; patch < patches; patch += 8 * gridDim.x) {
    const Join join = pieces.joins[patch / kPatches];
    const int first_column = patch % kAcross * kPatchColumns;
    const bool of_values = patch / kAcross % 2 != 0;
    const int warp = patch % kPatches / (2 * kAcross);
    const int columns = (of_values ? params.v_dim : params.dim) - first_column;
    if (columns <= 0) continue;
    float sums[kPatchColumns / 2] = {};
#pragma unroll 4
    for (int piece = 0; piece < join.pieces; ++piece) {
      const float4* from = piece_sums(pieces, join.first_slot + piece, warp, of_values) + first_column / 8 * 32;
#pragma unroll
      for (int i = 0; i < kPatchColumns / 8; ++i) add_four(sums, i, 8 * i < columns ? __ldcs(from + 32 * i) : float4{});
    }
    const auto [batch, kv_head, block] = place_of(queue, join.item, params.kv_heads, params.kv_blocks);
    const Span real = real_keys(params, batch, keys_of(params, batch), block);
    const KeyBlockPlace place = {batch, kv_head, block, Params::block - (real.end - real.begin)};
    store_key_rows<Params::block>(params, of_values ? gradients.dv : gradients.dk, of_values, place,
                                  16 * warp + lane_index() / 4, sums, first_column);
  }
  // It may run beside round_dq, and what comes next waits for this kernel alone.
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

}  // namespace cubind::attention
