// The plain forward kernel, and that for the weights.
#pragma once

#include "cubind/ops/attention/gather/plain/tiles.cuh"
#include "cubind/ops/attention/gather/results.cuh"

namespace cubind::attention::gather {

/// Calls `use(tile, scores, keys)` for each of the task's tiles that has a visible key, while the next one loads.
template <class Use>
__device__ __forceinline__ void for_each_tile(const Params& params, Task& task, int splits, const Use& use) {
  struct Smem {
    VectorTile<kHeads, kDim> q;
    KeyTiles<kHasV> stages[2];
  };
  static_assert(sizeof(Smem) == Tiling::smem_bytes);
  Smem& smem = dynamic_smem<Smem>();
  smem.q.copy(params.q, [&](int head) { return task.row(params, head); });
  const KeyList list = task.open(params, kKeys, splits);
  KeyWalk<kKeys> walk(list, task.first_tile * kKeys + threadIdx.x % kKeys);
  int own = walk.next();
  smem.stages[0].copy(params, own);
  commit_copies();
  for (int tile = 0; tile < task.tiles; ++tile) {
    const uint32_t present = present_keys(own);
    own = walk.next();
    wait_for_copies<0>();
    __syncthreads();
    if (tile + 1 < task.tiles) smem.stages[(tile + 1) % 2].copy(params, own);
    commit_copies();
    if (present == 0) continue;
    float scores[kKeys / 2];
    dot_products(scores, smem.q, smem.stages[tile % 2].k);
    params.rule.score(scores);
    hide_absent_keys(scores, present);
    use(tile, scores, smem.stages[tile % 2]);
  }
  wait_for_copies<0>();
}

template <int kThreads = 32 * kWarps>
__global__ void __launch_bounds__(kThreads)
    plain_forward(const __grid_constant__ Params params, const Results results) {
  Task task(params, blockIdx.x, kHeads, results.splits);
  Softmax softmax;
  float sums[kSlice / 2];
  clear(sums);
  for_each_tile(params, task, results.splits, [&](int, float (&scores)[kKeys / 2], const KeyTiles<kHasV>& keys) {
    softmax.follow(scores, params.rule.exp2_scale, sums);
    softmax.weigh(scores, params.rule.exp2_scale);
    uint32_t weights[kKeys / 4];
    pack_fragment<Element>(weights, scores);
    add_weighted(sums, weights, keys.values(), warp_column());
  });
  store_results(params, results, task, lane_head(), warp_column(), softmax, sums);
}

/// `weights` starts at zero.
template <int kThreads = 32 * kWarps>
__global__ void __launch_bounds__(kThreads)
    plain_weights(const __grid_constant__ Params params, const float* lse, float* weights) {
  Task task(params, blockIdx.x, kHeads, 1);
  const float upper = saved_lse(params, lse, task.row(params, lane_head()));
  const float lower = saved_lse(params, lse, task.row(params, lane_head() + 8));
  float* own = weights + int64_t{task.group / params.kv_heads} * params.top_k;
  for_each_tile(params, task, 1, [&](int tile, float (&scores)[kKeys / 2], const KeyTiles<kHasV>&) {
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) {
      const int at = i / 2 * 4 + i % 2;
      float sum = fast_exp2(fmaf(scores[at], params.rule.exp2_scale, -upper)) +
                  fast_exp2(fmaf(scores[at + 2], params.rule.exp2_scale, -lower));
#pragma unroll
      for (int distance = 4; distance < 32; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
      const uint32_t entry = (tile * kKeys + i / 2 * 8 + fragment_column() + i % 2) / kEntryKeys;
      if (lane_index() < 4 && entry < params.top_k && sum != 0) atomicAdd(own + entry, sum);
    }
  });
}

}  // namespace cubind::attention::gather
