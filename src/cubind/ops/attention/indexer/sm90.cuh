// Scores every candidate of a tile of queries, by wgmma.
//
// Keys are the rows, and queries x heads the columns, so heads sum within a thread and its quad. Two warpgroups hold
// their own queries' weights in registers, and take turns at the tensor cores with each tile of keys.
#pragma once

#include "cubind/device/reduce_scatter.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/attention/indexer/rows.cuh"

namespace cubind::attention::indexer {

template <class Element, int kColumns>
struct TileShared {
  OperandTile<Element, kColumns, kDim> q[2];
  OperandTile<Element, kTileKeys, kDim> keys[kKeyStages];
  OperandRing<kKeyStages> ring;
  Barrier q_ready;
};

/// kHeads is padded to a power of two from 8 up. A warpgroup has kColumns / kHeads queries.
template <class Element, int kHeads, int kColumns>
__global__ void __launch_bounds__(3 * kWarpgroupThreads, 1)
    score_tiles(const __grid_constant__ TensorMaps maps, Params params, Chunk chunk) {
  constexpr int kQueries = kColumns / kHeads;
  auto& shared = dynamic_smem<TileShared<Element, kColumns>>();
  const int tiles = ceil_div(chunk.queries, 2 * kQueries);
  const int batch = blockIdx.x / tiles;
  const int first_query = blockIdx.x % tiles * 2 * kQueries;
  const int64_t first_row = int64_t{batch} * params.q_len + chunk.first_query;

  Range all = {params.kv_len, 0};
  for (int query = first_query + lane_index(); query < min(first_query + 2 * kQueries, chunk.queries); query += 32) {
    const Range own = contested_keys(params, first_row + query);
    if (own.end > 0) all = {min(all.start, own.start), max(all.end, own.end)};
  }
  all = {__reduce_min_sync(kWholeWarp, all.start), __reduce_max_sync(kWholeWarp, all.end)};
  if (all.end == 0) return;
  const Range keys = share_of(all);
  if (keys.start >= keys.end) return;

  if (threadIdx.x == 0) {
    shared.ring.init(2 * kWarpgroupThreads);
    shared.q_ready.init(1);
  }
  __syncthreads();
  const int group = uniform(threadIdx.x / kWarpgroupThreads);
  RingPosition<kKeyStages> position;
  if (group == 2) {
    shrink_registers<24>();
    if (threadIdx.x % kWarpgroupThreads != 0) return;
    shared.q_ready.arrive_expecting(sizeof shared.q);
    for (int part = 0; part < 4; ++part) {
      load_box({shared.q[part / 2].at(part % 2, 0), shared.q_ready}, maps.q, part % 2 * kPanelColumns, 0,
               chunk.first_query + first_query + part / 2 * kQueries, batch);
    }
    for (int key = keys.start; key < keys.end; key += kTileKeys, position.advance()) {
      shared.ring.wait_until_free(position);
      auto& filled = shared.ring.filled(position.slot);
      filled.arrive_expecting(sizeof shared.keys[0]);
      for (int panel = 0; panel < 2; ++panel) {
        load_box({shared.keys[position.slot].at(panel, 0), filled}, maps.k, panel * kPanelColumns, key, batch);
      }
    }
  } else {
    grow_registers<240>();
    const int own_query = first_query + group * kQueries;
    float weights[kColumns / 4];
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      const int query = own_query + i / 2 * 8 / kHeads;
      const int head = i / 2 * 8 % kHeads + fragment_column() + i % 2;
      const bool exists = query < chunk.queries && head < params.heads;
      weights[i] = exists ? params.weights[(first_row + query) * params.heads + head] : 0;
    }
    using Quad = ReduceScatter<1, 4, 2 * kQueries>;
    const int queries_left = Quad::is_owner() ? chunk.queries - own_query - Quad::first() / 2 : 0;
    float* scores = chunk.scores + (int64_t{batch} * chunk.queries + own_query + Quad::first() / 2) * chunk.pitch +
                    fragment_row() + Quad::first() % 2 * 8;

    shared.q_ready.wait(0);
    if (group == 1) pass_turn(1, 2 * kWarpgroupThreads);
    for (int key = keys.start; key < keys.end; key += kTileKeys) {
      const uint32_t slot = shared.ring.take(position);
      float dots[kColumns / 2];
      wait_for_turn(1 + group, 2 * kWarpgroupThreads);
      start_product<Element, kDim, false>(dots, rows_of(shared.keys[slot]), rows_of(shared.q[group]));
      if (group == 0 || key + kTileKeys < keys.end) pass_turn(2 - group, 2 * kWarpgroupThreads);
      await_products<0>(dots);
      shared.ring.release(slot);
      float sums[2 * kQueries] = {};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        sums[i / 4 * 8 / kHeads * 2 + i / 2 % 2] += weights[i / 4 * 2 + i % 2] * relu(dots[i]);
      }
      Quad::sum(sums);
#pragma unroll
      for (int i = 0; i < Quad::kEach; ++i) {
        if (i / 2 < queries_left) scores[int64_t{i / 2} * chunk.pitch + key + i % 2 * 8] = sums[i];
      }
    }
  }
}

}  // namespace cubind::attention::indexer
