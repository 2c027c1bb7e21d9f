// The loader of band.cuh. A task is a few queries of several heads of one group, with all the keys that they see. Its
// steps are dealt to the math warpgroups in turn, and each of those has a ring of queries of its own.
#pragma once

#include "cubind/ops/attention/sparse/sm90/roles.cuh"

namespace cubind::attention {

/// A step's rows are kStepTokens queries of each of kStepHeads heads. The fewer tokens, the fewer keys they see.
inline constexpr int kStepHeads = Config::step_heads;
inline constexpr int kStepTokens = kFragmentRows / kStepHeads;
inline constexpr int kStepKeys = Config::step_keys;
inline constexpr int kHeadSteps = Config::heads / kStepHeads;
inline constexpr int kHeldKeys = Config::tokens - kStepTokens + kStepKeys;
inline constexpr int kQueryStages = Config::query_stages;
static_assert(kDim == kPanelColumns && kStepTokens >= 16, "a row is one panel, and a warp has one head");

struct BandTask {
  int batch, first_head, first_query, first_key, keys;
  int steps;  ///< 0 when there is no more.
};

__device__ __forceinline__ int tokens_before(uint32_t step) { return step / kHeadSteps * kStepTokens; }
__device__ __forceinline__ int heads_before(uint32_t step) { return step % kHeadSteps * kStepHeads; }

/// A step's results take its place, on their way out.
using StepTile = Tile<Element, kFragmentRows, kDim>;

struct BandSmem {
  HeadTile<kHeldKeys> k[kStages];
  Tile<Element, kHeldKeys, kDim> v[kStages];
  StepTile q[kWarpgroups][kQueryStages];
  BandTask tasks[kStages];
  Ring<kStages> ring;
  Ring<kQueryStages> query_rings[kWarpgroups];

  __device__ __forceinline__ void init_barriers() {
    ring.init(kMathThreads);
    for (auto& query_ring : query_rings) query_ring.init(kWarpgroupThreads);
  }
};

/// Neighbouring items are the heads of the same tokens, which lie side by side in memory.
__device__ __forceinline__ BandTask band_task(const Params& params, uint32_t item) {
  const uint32_t head_parts = params.heads / Config::heads;
  const uint32_t tiles = ceil_div(params.q_len, Config::tokens);
  const int batch = item / head_parts / tiles;
  if (batch >= params.batch) return {};
  const int first_query = item / head_parts % tiles * Config::tokens;
  const int keys = keys_of(params, batch);
  return {batch,       static_cast<int>(item % head_parts * Config::heads),
          first_query, first_query + diagonal_shift(params, keys) - params.rule.left,
          keys,        ceil_div(min(Config::tokens, params.q_len - first_query), kStepTokens) * kHeadSteps};
}

/// One thread does it all. Tasks cost the same, so they are dealt to the blocks in turn.
__device__ __forceinline__ void load_band(const Params& params, const TensorMaps& maps, BandSmem& smem) {
  RingPosition<kStages> at;
  RingPosition<kQueryStages> query_at;
  for (uint32_t item = blockIdx.x;; item += gridDim.x, at.advance()) {
    const BandTask task = band_task(params, item);
    smem.ring.wait_until_free(at);
    smem.tasks[at.slot] = task;
    Barrier& held = smem.ring.filled(at.slot);
    held.arrive_expecting(task.steps == 0 ? 0 : sizeof(smem.k[0]) + sizeof(smem.v[0]));
    if (task.steps == 0) return;
    const int kv_head = task.first_head / params.group;
#pragma unroll
    for (int row = 0; row < kHeldKeys; row += Config::box_keys) {
      const int key = task.first_key + row;
      load_box({smem.k[at.slot].at(0, row), held}, maps.k, 0, key, kv_head, params.entry_of(params.k, task.batch));
      load_box({smem.v[at.slot].at(0, row), held}, maps.v, 0, key, kv_head, params.entry_of(params.v, task.batch));
    }
    // Every warpgroup gets a step in each round, so the rings stay alike. Past the last query it is empty.
#pragma unroll 1
    for (int round = 0; round < task.steps; round += kWarpgroups, query_at.advance()) {
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) {
        smem.query_rings[warpgroup].wait_until_free(query_at);
        Barrier& done = smem.query_rings[warpgroup].filled(query_at.slot);
        done.arrive_expecting(sizeof(StepTile));
        load_queries(smem.q[warpgroup][query_at.slot], maps.q, done, params.entry_of(params.q, task.batch),
                     task.first_head + heads_before(round + warpgroup),
                     task.first_query + tokens_before(round + warpgroup));
      }
    }
  }
}

}  // namespace cubind::attention
