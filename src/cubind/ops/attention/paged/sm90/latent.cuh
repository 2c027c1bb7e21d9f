// MLA with many heads or queries on Hopper: the main loop of latent attention, with a loader of pages.
#pragma once

#include "cubind/ops/attention/paged/sm90/pieces.cuh"
#include "cubind/ops/attention/shared/latent.cuh"

namespace cubind::attention::paged {

struct LatentPages : LatentSmem<Element, Params::dim, Piece> {
  uint32_t tickets[2];
};

/// Only two tiles fit shared memory, which is too few to hide the wait for DRAM. So keys are brought to L2 a step
/// ahead.
__device__ __forceinline__ void prefetch_key(const char* key) {
  // Two threads have each row.
#pragma unroll
  for (int line = 0; line < (Params::dim / 64 + 1) / 2; ++line) {
    const int offset_bytes = (2 * line + lane_index() / 16) * 128;
    if (key != nullptr && offset_bytes < 2 * Params::dim) prefetch_to_l2(key + offset_bytes);
  }
}

__device__ __forceinline__ void load_latent_pages(const Params& params, Pieces pieces, uint32_t (&tickets)[2],
                                                  LatentFeed<LatentPages>& feed) {
#pragma unroll 1
  for (uint32_t parity = 0;; parity ^= 1) {
    if (uniform(threadIdx.x / 32) == 0) {
      const uint32_t ticket = pieces.draw();
      if (lane_index() == 0) tickets[parity] = ticket;
    }
    wait_for_turn(kLoadersBarrier, kWarpgroupThreads);
    const Piece piece = pieces.at(uniform(tickets[parity]));
    if (piece.steps < 0) return;
    const QueryTile q_tile = piece.q_tile(params);
    Span real = piece.real_keys(params);
    real.end = min(real.end, piece.first_key + piece.steps * kStepKeys);
    const auto key_at = [&](int step) {
      return key_in(params.k, q_tile, real, piece.first_key + step * kStepKeys + latent_row());
    };
    const char* key = key_at(0);
    const char* next = key_at(1);
    prefetch_key(key);
    feed.start_task(piece, piece.steps, latent_row() < q_tile.rows ? q_tile.query(latent_row()) : nullptr);
#pragma unroll 1
    for (int step = 0; step < piece.steps; ++step) {
      prefetch_key(next);
      const char* later = key_at(step + 2);
      feed.send_keys(key);
      key = next;
      next = later;
    }
  }
}

__global__ void __launch_bounds__(kLatentThreads, 1)
    attend_latent(const __grid_constant__ Params params, const __grid_constant__ Partials partials) {
  uint32_t (&tickets)[2] = dynamic_smem<LatentPages>().tickets;
  run_latent<LatentPages>(
      params.rule, [&](LatentFeed<LatentPages>& feed) { load_latent_pages(params, {params, partials}, tickets, feed); },
      [&](const Piece& piece, int step, float (&scores)[kStepKeys / 2]) {
        const int first_key = piece.first_key + step * kStepKeys;
        if (piece.is_on_edge(step)) hide_keys(params, piece, 0, first_key, 0, scores);
      },
      [&](const Piece& piece, int first, const Softmax& softmax, const float (&sums)[kLatentHalf / 2]) {
        store_piece(params, partials, piece, 0, first, softmax, sums);
      });
}

}  // namespace cubind::attention::paged
