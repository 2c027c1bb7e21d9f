// The plain backward kernel. Each warp keeps a slice of dq. The weights and their gradients then pass through shared
// memory, and the warps share out the columns of dk and dv.
#pragma once

#include "cubind/ops/attention/gather/plain/tiles.cuh"

namespace cubind::attention::gather {

struct PairTile : PaddedTile<kHeads, kKeys> {
  __device__ __forceinline__ void store(const uint32_t (&pairs)[kKeys / 4]) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      *reinterpret_cast<uint32_t*>(&rows[lane_head() + i % 2 * 8][i / 2 * 8 + fragment_column()]) = pairs[i];
    }
  }
  /// Sixteen keys by all the heads.
  __device__ __forceinline__ void load_transposed(uint32_t (&pairs)[kHeads / 4], int key) const {
#pragma unroll
    for (int head = 0; head < kHeads; head += 16) load_matrices_transposed(pairs + head / 4, across(head, key));
  }
};

struct PlainBackwardSmem {
  VectorTile<kHeads, kDim> q;
  VectorTile<kHeads, kValueDim> d_out;
  KeyTiles<kHasV> keys;
  PairTile weights, d_scores;
};
static_assert(sizeof(PlainBackwardSmem) == Tiling::smem_bytes);

/// Lane i has the row of key i.
__device__ __forceinline__ void add_to_keys(const Gradients& gradients, const PlainBackwardSmem& smem, int own) {
#pragma unroll 1
  for (int key = 0; key < kKeys; key += 16) {
    const RowAdder adder(__shfl_sync(kWholeWarp, own, key + lane_index() / 4),
                         __shfl_sync(kWholeWarp, own, key + lane_index() / 4 + 8));
    uint32_t weights[kHeads / 4], d_scores[kHeads / 4];
    smem.weights.load_transposed(weights, key);
    smem.d_scores.load_transposed(d_scores, key);
    float sums[16];
    for (int column = threadIdx.x / 32 * 32; column < kDim; column += 32 * kWarps) {
      clear(sums);
      add_weighted(sums, d_scores, smem.q, column);
      if (!kHasV && column < kValueDim) add_weighted(sums, weights, smem.d_out, column);
      adder.add<kDim>(gradients.dk_sums, column, sums);
    }
    for (int column = threadIdx.x / 32 * 32; kHasV && column < kValueDim; column += 32 * kWarps) {
      clear(sums);
      add_weighted(sums, weights, smem.d_out, column);
      adder.add<kValueDim>(gradients.dv_sums, column, sums);
    }
  }
}

__global__ void __launch_bounds__(32 * kWarps)
    plain_backward(const __grid_constant__ Params params, const Gradients gradients) {
  PlainBackwardSmem& smem = dynamic_smem<PlainBackwardSmem>();
  Task task(params, blockIdx.x, kHeads, 1);
  const auto row_at = [&](int head) { return task.row(params, head); };
  smem.q.copy(params.q, row_at);
  smem.d_out.copy(gradients.d_out, row_at);
  const RowTerms terms(gradients, row_at(lane_head()), row_at(lane_head() + 8));
  const KeyList list = task.open(params, kKeys, 1);
  KeyWalk<kKeys> walk(list, threadIdx.x % kKeys);
  int own = walk.next();
  smem.keys.copy(params, own);
  commit_copies();
  float dq[kSlice / 2];
  clear(dq);
  for (int tile = 0; tile < task.tiles; ++tile) {
    wait_for_copies<0>();
    __syncthreads();
    float scores[kKeys / 2], d_weights[kKeys / 2];
    dot_products(scores, smem.q, smem.keys.k);
    dot_products(d_weights, smem.d_out, smem.keys.values());
    params.rule.score(scores);
    hide_absent_keys(scores, present_keys(own));
    terms.weigh(params.rule, scores);
    uint32_t weights[kKeys / 4], d_scores[kKeys / 4];
    pack_fragment<Element>(weights, scores);
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      d_scores[i] = terms.d_scores(params.rule, i, {scores[2 * i], scores[2 * i + 1]}, d_weights);
    }
    if (warp_column() == 0) {
      smem.weights.store(weights);
      smem.d_scores.store(d_scores);
    }
    add_weighted(dq, d_scores, smem.keys.k, warp_column());
    __syncthreads();
    const int next = walk.next();
    if (tile + 1 < task.tiles) smem.keys.copy(params, next);
    commit_copies();
    add_to_keys(gradients, smem, own);
    own = next;
  }
  wait_for_copies<0>();
  store_dq(params, gradients, task, lane_head(), warp_column(), dq);
}

}  // namespace cubind::attention::gather
