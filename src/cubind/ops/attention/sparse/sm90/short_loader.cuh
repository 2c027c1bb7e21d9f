// What feeds the backward kernel for few keys: a loader warp, and warps that find the statistics of each tile.
// No role tells another what comes next, for all go through the same KV heads and tiles.
#pragma once

#include "cubind/ops/attention/sparse/sm90/roles.cuh"
#include "cubind/ops/attention/sparse/statistics.cuh"

namespace cubind::attention {

inline constexpr int kTileQ = kFragmentRows;
/// A warpgroup holds this many tiles of 64 keys.
inline constexpr int kKeyTiles = Config::key_tiles;
inline constexpr int kOwnKeys = kKeyTiles * kFragmentRows;
/// Each is one warpgroup's keys and values. A spare one lets the next KV head load early.
inline constexpr int kKeySlots = Config::key_slots;
inline constexpr int kStatisticsWarps = 2 / kPipelines;

template <int>
struct Handover {};
/// The first warpgroup's share of dq, on its way to the second.
template <>
struct Handover<2> {
  float4 dq[kKeyWidth / 8][kWarpgroupThreads];
};

struct ShortSmem : Handover<kWarpgroups> {
  HeadTile<kOwnKeys> k[kKeySlots], v[kKeySlots];
  HeadTile<kTileQ> q[kStages];
  Tile<Element, kTileQ, kDim> d_out[kStages], out[kStages];
  Tile<Element, kOwnKeys, kTileQ> d_scores[kWarpgroups];
  alignas(16) float lse[kStages][kTileQ];
  alignas(16) float minus_delta[kStages][kTileQ];
  OperandRing<kKeySlots> key_ring;
  Ring<kStages> ring;
  Barrier has_statistics[kStages];
  ThreadRing<1> dq_ring;

  __device__ __forceinline__ void init_barriers() {
    key_ring.init(kWarpgroupThreads);
    ring.init(kMathThreads);
    for (Barrier& barrier : has_statistics) barrier.init(32 * kStatisticsWarps);
    dq_ring.init(kWarpgroupThreads, kWarpgroupThreads);
  }
};

/// Calls `visit(batch, kv_head)` for each task of a pipeline. All cost the same, so they are dealt out in turn.
template <class Visit>
__device__ __forceinline__ void for_each_kv_head(const Params& params, int pipeline, Visit visit) {
  const uint32_t kv_heads = params.kv_heads;
#pragma unroll 1
  for (uint32_t task = blockIdx.x * kPipelines + pipeline; task < params.batch * kv_heads; task += pipeline_count()) {
    visit(task / kv_heads, task % kv_heads);
  }
}

/// Calls `visit(head, first_query)` for each step of a task.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Params& params, int kv_head, Visit visit) {
#pragma unroll 1
  for (int head = kv_head * params.group; head < (kv_head + 1) * params.group; ++head) {
#pragma unroll 1
    for (int first = 0; first < params.q_len; first += kTileQ) visit(head, first);
  }
}

/// The rows of zeros that start a tile of keys, as load_keys has them.
__device__ __forceinline__ int pad_of(int keys, int tile) {
  return clamp((tile + 1) * kFragmentRows - keys, 0, kFragmentRows);
}

__device__ __forceinline__ void load_heads(const Params& params, const TensorMaps& maps, const TensorMap& out_map,
                                           ShortSmem& smem, int pipeline) {
  if (!elect_one()) return;
  RingPosition<kKeySlots> keys_at;
  RingPosition<kStages> at;
  for_each_kv_head(params, pipeline, [&](int batch, int kv_head) {
    const int keys = keys_of(params, batch);
    const auto send_keys = [&](int warpgroup) {
      smem.key_ring.wait_until_free(keys_at);
      OperandBarrier& done = smem.key_ring.filled(keys_at.slot);
      done.arrive_expecting(2 * sizeof(smem.k[0]));
#pragma unroll
      for (int own = 0; own < kKeyTiles; ++own) {
        const int tile = warpgroup * kKeyTiles + own;
        load_keys(smem.k[keys_at.slot], own * kFragmentRows, maps.k, done, params.entry_of(params.k, batch), kv_head,
                  tile, pad_of(keys, tile));
        load_keys(smem.v[keys_at.slot], own * kFragmentRows, maps.v, done, params.entry_of(params.v, batch), kv_head,
                  tile, pad_of(keys, tile));
      }
      keys_at.advance();
    };
    for_each_tile(params, kv_head, [&](int head, int first) {
      smem.ring.wait_until_free(at);
      Barrier& done = smem.ring.filled(at.slot);
      done.arrive_expecting(3 * sizeof(smem.q[0]));
      load_queries(smem.out[at.slot], out_map, done, params.entry_of(params.out, batch), head, first);
      load_queries(smem.d_out[at.slot], maps.d_out, done, params.entry_of(params.d_out, batch), head, first);
      load_queries(smem.q[at.slot], maps.q, done, params.entry_of(params.q, batch), head, first);
      at.advance();
      if (first > 0 || head > kv_head * params.group) return;
#pragma unroll 1
      for (int warpgroup = 0; warpgroup < kWarpgroups; ++warpgroup) send_keys(warpgroup);
    });
  });
}

/// A lane takes whole rows. The swizzle spreads those of neighbours over the banks.
__device__ __forceinline__ void find_statistics(const Params& params, ShortSmem& smem, int pipeline, int warp) {
  constexpr int kRows = kTileQ / 32 / kStatisticsWarps;
  const auto row_of = [&](int own) { return (warp * kRows + own) * 32 + lane_index(); };
  RingPosition<kStages> at;
  for_each_kv_head(params, pipeline, [&](int batch, int kv_head) {
    for_each_tile(params, kv_head, [&](int head, int first) {
      SavedRow saved[kRows];
#pragma unroll
      for (int own = 0; own < kRows; ++own) saved[own] = SavedRow(params, batch, head, first + row_of(own));
      const uint32_t slot = smem.ring.take(at);
#pragma unroll
      for (int own = 0; own < kRows; ++own) {
        const int row = row_of(own);
        float delta = 0;
#pragma unroll 2
        for (int chunk = 0; chunk < Params::v_dim / 8; ++chunk) {
          const auto eight_of = [&](const Tile<Element, kTileQ, kDim>& tile) {
            return reinterpret_cast<const uint4*>(tile.at(chunk / 8, row))[(chunk ^ row) & 7];
          };
          delta += dot_of_eight<Element>(eight_of(smem.out[slot]), eight_of(smem.d_out[slot]));
        }
        smem.lse[slot][row] = saved[own].lse();
        smem.minus_delta[slot][row] = saved[own].minus_delta(delta);
      }
      smem.has_statistics[slot].arrive();
    });
  });
}

}  // namespace cubind::attention
