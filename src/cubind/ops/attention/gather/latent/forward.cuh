// Feeds the main loop of latent attention from lists, for the forward pass and for the weights.
#pragma once

#include "cubind/device/vector_io.cuh"
#include "cubind/ops/attention/gather/results.cuh"
#include "cubind/ops/attention/shared/latent.cuh"

namespace cubind::attention::gather {

using Smem = LatentSmem<Element, kDim, Task>;

/// Only the queries and the list of a task come from DRAM for certain, and its start waits for both.
__device__ __forceinline__ void prefetch_task(const Params& params, const Task& task) {
  const int heads = min(64, params.group_heads - task.first_head);
  if (threadIdx.x == 0) vector_io::prefetch(row_in<kDim>(params.q, task.row(params, 0)), heads * kDim * 2);
  const int64_t list = params.list_heads == 1 ? task.group / params.kv_heads : task.group;
  if (32 * threadIdx.x < params.top_k) prefetch_to_l2(params.indices + list * params.top_k + 32 * threadIdx.x);
}

__device__ __forceinline__ void feed_lists(const Params& params, int splits, LatentFeed<Smem>& feed) {
  const uint32_t tasks = params.groups * ceil_div(params.group_heads, 64) * splits;
  for (uint32_t index = blockIdx.x; index < tasks; index += gridDim.x) {
    Task task(params, index, 64, splits);
    const KeyList list = task.open(params, 64, splits);
    KeyWalk<64> walk(list, task.first_tile * 64 + latent_row());
    feed.start_task(task, task.tiles, row_in<kDim>(params.q, task.row(params, latent_row())));
    for (int left = task.tiles; left > 0; --left) {
      feed.send_keys(row_in<kDim>(params.k, walk.next()));
      if (left == min(task.tiles, 4) && index + gridDim.x < tasks) {
        prefetch_task(params, Task(params, index + gridDim.x, 64, splits));
      }
      __syncwarp();
    }
  }
}

template <int kThreads = kLatentThreads>
__global__ void __launch_bounds__(kThreads, 1)
    latent_forward(const __grid_constant__ Params params, const __grid_constant__ Results results) {
  let_next_kernel_start();
  run_latent<Smem>(
      params.rule, [&](LatentFeed<Smem>& feed) { feed_lists(params, results.splits, feed); },
      [](const Task&, int, float (&)[32]) {},
      [&](const Task& task, int first_column, const Softmax& softmax, const float (&sums)[kLatentHalf / 2]) {
        store_results(params, results, task, fragment_row(), first_column, softmax, sums);
      });
}

/// The keys are the rows here, so a key's heads lie in four lanes.
__device__ __forceinline__ void weigh_tiles(const Params& params, const float* lse, float* weights, Smem& smem,
                                            int slot) {
  uint32_t keys_parity = 0;
  for (uint32_t parity = 0;; parity ^= 1) {
    smem.q_ring.take(parity);
    const int tiles = uniform(smem.tiles[parity]);
    if (tiles < 0) return;
    const Task task = smem.tasks[parity];
    float* own = weights + int64_t{task.group / params.kv_heads} * params.top_k;
    float of_head[16];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      of_head[i] = saved_lse(params, lse, task.row(params, i / 2 * 8 + fragment_column() + i % 2));
    }
    for (int tile = slot; tile < tiles; tile += 2, keys_parity ^= 1) {
      smem.early[slot].take(keys_parity);
      smem.late[slot].take(keys_parity);
      const uint64_t present = smem.present[slot].bits;
      float scores[32];
      start_product<Element, kDim, false>(scores, rows_of(smem.keys[slot]), rows_of(smem.q));
      await_products<0>(scores);
      smem.early[slot].release();
      smem.late[slot].release();
      params.rule.score(scores);
      float sums[2] = {0, 0};
#pragma unroll
      for (int at = 0; at < 32; ++at) {
        sums[at / 2 % 2] += fast_exp2(fmaf(scores[at], params.rule.exp2_scale, -of_head[at / 4 * 2 + at % 2]));
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = sum_of_lanes<4>(sums[half]);
        const uint32_t key = fragment_row() + 8 * half;
        if (fragment_column() == 0 && (present >> key & 1) != 0) atomicAdd(own + (tile * 64 + key) / kEntryKeys, sum);
      }
      __syncwarp();
    }
    smem.q_ring.release();
  }
}

/// `weights` starts at zero.
template <int kThreads = kLatentThreads>
__global__ void __launch_bounds__(kThreads, 1)
    latent_weights(const __grid_constant__ Params params, const float* lse, float* weights) {
  run_latent_roles<Smem>([&](LatentFeed<Smem>& feed) { feed_lists(params, 1, feed); },
                         [&](Smem& smem, int warpgroup) { weigh_tiles(params, lse, weights, smem, warpgroup); });
}

}  // namespace cubind::attention::gather
