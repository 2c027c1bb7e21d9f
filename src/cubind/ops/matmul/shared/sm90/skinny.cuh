// The kernel of a product with few rows, which is bound by reading b once.
//
// The product is summed transposed: each math warpgroup has 64 lines of b as wgmma's A operand, and the rows of a are
// its columns. One warp drives TMA. Helper warps take turns, a step each, at what TMA cannot bring. k is split among
// the blocks of a cluster, and then among a block's teams of warpgroups, which hide each other's waits. Their sums are
// added in a fixed order, through shared memory. A format supplies a `Math` with
//
//   Stage, which has the members a and b, and Shared, which lies beside the stages;
//   help(shared, stage, slot, operands, tile, step), for a helper;
//   sum(sums, pipeline, at, operands, tile, warp), which waits for the previous kernel before it reads a;
//   line_of(half), the line in the tile of half of a thread's sums.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/device/packed.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/matmul/shared/sm90/skinny_loader.cuh"

namespace cubind::mxfp8::sm90 {

using packed::Type;

/// It lies in shared memory.
template <class Config, class Math>
class SkinnyPipeline {
 public:
  static constexpr int kRows = Config::rows;
  static constexpr int kLines = Config::warpgroups * kFragmentRows;
  static constexpr int kTeams = Config::teams;
  static constexpr int kMathThreads = kTeams * Config::warpgroups * kWarpgroupThreads;
  using Sums = float[kRows / 2];
  using Stage = typename Math::Stage;
  using Position = RingPosition<Config::stages>;
  // Or a warp could take an earlier phase of a barrier for its own.
  static_assert(Config::stages % kTeams == 0 && Config::stages % (Config::helpers > 0 ? Config::helpers : 1) == 0,
                "a slot must keep its team and its helper");

  __device__ __forceinline__ static WorkTile find_tile(const SkinnyParams& params) {
    const auto& [a, b, k] = params.operands;
    const unsigned down = ceil_div(a.factor.lines, kRows);
    const unsigned across = ceil_div(b.factor.lines, kLines);
    const unsigned cluster = blockIdx.x / params.splits;
    const int steps = ceil_div(k, kSkinnyDepth);
    const unsigned split = blockIdx.x % params.splits;
    const int first_step = split * steps / params.splits;
    // TMA is slow to fill rows that do not exist, so the last tile moves up.
    const int row = cluster % down * kRows;
    const int first_row = max(min(row, a.factor.lines - kRows), 0);
    // A constant entry spares the first loads the divisions that find their matrices.
    return {.entry = Config::batched ? cluster / down / across : 0,
            .first_row = first_row,
            .first_line = static_cast<int>(cluster / down % across * kLines),
            .first_step = first_step,
            .steps = static_cast<int>((split + 1) * steps / params.splits) - first_step,
            .repeated_rows = row - first_row};
  }

  __device__ __forceinline__ void start() {
    if (threadIdx.x == kMathThreads) ring.init(kMathThreads / kTeams, Config::helpers > 0 ? 33 : 1);
    if (threadIdx.x == 0) parts_arrived.init(1);
    __syncthreads();
  }

  /// One thread calls it. Early steps of b do not wait for the previous kernel, which must have waited before it let
  /// this one start.
  __device__ __forceinline__ void load(const TensorMap& a, const TensorMap& b, const SkinnyParams& params,
                                       WorkTile tile) {
    constexpr bool kLoadsA = RowSource{Config::a_source} == RowSource::kTma;
    const Operands& operands = params.operands;
    const int a_matrix = operands.a.tile_batch.matrix(tile.entry);
    const int b_matrix = operands.b.tile_batch.matrix(tile.entry);
    const auto load_b = [&](uint32_t slot, int term) {
      Barrier& filled = ring.filled(slot);
      filled.arrive_expecting((kLoadsA ? sizeof(Stage::a) : 0) + (Config::copies_b ? 0 : sizeof(Stage::b)));
      if constexpr (!Config::copies_b) {
        load_box_under(evict_first(), {&stages[slot].b, filled}, b, term, tile.first_line, b_matrix);
      }
    };
#pragma unroll 1
    for (int turn = 0; turn < min(tile.steps, Config::early_steps); ++turn) {
      load_b(turn, tile.term(tile.step_in_turn<kTeams>(turn)));
    }
    wait_for_previous_kernel();
    Position at;
#pragma unroll 1
    for (int turn = 0; turn < tile.steps; ++turn, at.advance()) {
      const int step = tile.step_in_turn<kTeams>(turn);
      Barrier& filled = ring.filled(at.slot);
      ring.wait_until_free(at);
      if (turn >= Config::early_steps) load_b(at.slot, tile.term(step));
#pragma unroll
      for (int panel = 0; kLoadsA && panel < decltype(Stage::a)::kPanels; ++panel) {
        const int term = tile.term(step) + panel * kPanelColumns;
        load_box({stages[at.slot].a.at(panel, 0), filled}, a, term, tile.first_row, a_matrix);
      }
    }
  }

  __device__ __forceinline__ void help(const Operands& operands, WorkTile tile, int helper) {
    wait_for_previous_kernel();
    Position at{static_cast<uint32_t>(helper)};
#pragma unroll 1
    for (int turn = helper; turn < tile.steps; turn += Config::helpers, skip(at, Config::helpers)) {
      const int step = tile.step_in_turn<kTeams>(turn);
      Stage& stage = stages[at.slot];
      ring.wait_until_free(at);
      Math::help(shared, stage, at.slot, operands, tile, step);
      if constexpr (Config::copies_b) {
        stage.b.copy(operands.b.factor, operands.k, tile.entry, tile.first_line, tile.term(step));
      }
      ring.filled(at.slot).arrive();
    }
  }

  /// Waits for a team's next step, and gives its slot.
  __device__ __forceinline__ uint32_t take(Position& at) {
    const uint32_t slot = at.slot;
    ring.filled(slot).wait(at.parity);
    skip(at, kTeams);
    return slot;
  }

  /// Each math thread calls it. The other threads of the block end without it, so the cluster does not wait for them.
  __device__ __forceinline__ void store(const Sums& sums, const SkinnyParams& params, WorkTile tile) {
    const int m = params.operands.a.factor.lines;
    const int n = params.operands.b.factor.lines;
    const unsigned splits = params.splits;
    // A run is four neighbouring sums of a row, and each block of the cluster finishes a share of the runs.
    const int first_row = tile.first_row + tile.repeated_rows;
    const unsigned runs = min(kRows, m - first_row) * kRunsAcross;
    const unsigned share = (runs + splits - 1) / splits;
    const unsigned rank = blockIdx.x % splits;
    const unsigned first = min(rank * share, runs);
    const unsigned count = min(share, runs - first);
    const auto own = [&](unsigned run) {
      const auto of_team = [&](int team) {
        return reinterpret_cast<const float4*>(
            results.own[team][tile.repeated_rows + run / kRunsAcross])[run % kRunsAcross];
      };
      float4 sum = of_team(0);
#pragma unroll
      for (int team = 1; team < kTeams; ++team) sum = sum_of(sum, of_team(team));
      return sum;
    };
    wait_for_turn(1, kMathThreads);
    if (splits > 1) arrive_in_cluster();
#pragma unroll
    for (int index = 0; index < kRows / 2; ++index) {
      results.own[threadIdx.x / (kMathThreads / kTeams)][fragment_column() + index / 4 * 8 + index % 2]
                 [Math::line_of(index / 2 % 2)] = sums[index];
    }
    wait_for_turn(1, kMathThreads);
    if (splits > 1) {
      // After this, no block needs its stages.
      wait_for_cluster();
      if (threadIdx.x == 0) parts_arrived.arrive_expecting(splits * count * sizeof(float4));
#pragma unroll 1
      for (unsigned to = 0; to < splits; ++to) {
#pragma unroll 4
        for (unsigned at = threadIdx.x; at < share && to * share + at < runs; at += kMathThreads) {
          send(to, results.parts[rank * share + at], own(to * share + at), parts_arrived);
        }
      }
      parts_arrived.wait(0);
    }
#pragma unroll 2
    for (unsigned at = threadIdx.x; at < count; at += kMathThreads) {
      float4 sum = splits > 1 ? results.parts[at] : own(at);
#pragma unroll 1
      for (unsigned split = 1; split < splits; ++split) sum = sum_of(sum, results.parts[split * share + at]);
      const int column = tile.first_line + (first + at) % kRunsAcross * 4;
      const Index row = Index{tile.entry} * m + first_row + (first + at) / kRunsAcross;
      store_run(params.c, row * n + column, {sum.x, sum.y, sum.z, sum.w}, n - column);
    }
  }

  union {
    struct {
      Stage stages[Config::stages];
      typename Math::Shared shared;
    };
    struct {
      float own[kTeams][kRows][kLines + 4];  ///< The spare columns keep a warp's stores in different banks.
      float4 parts[kRows * kLines / 4 + kMostSplits];
    } results;
  };
  Ring<Config::stages> ring;
  Barrier parts_arrived;

 private:
  static constexpr int kRunsAcross = kLines / 4;

  /// At most once around the ring.
  __device__ __forceinline__ static void skip(Position& at, int slots) {
    at.slot += slots;
    if (at.slot >= Config::stages) at = {at.slot - Config::stages, at.parity ^ 1};
  }

  __device__ __forceinline__ static float4 sum_of(float4 one, float4 other) {
    return {one.x + other.x, one.y + other.y, one.z + other.z, one.w + other.w};
  }

  __device__ __forceinline__ static void store_run(void* c, Index at, const float (&values)[4], int count) {
    constexpr Type kType = Type{Config::type};
    constexpr int kWords = 4 / packed::kPerWord<kType>;
    char* to = static_cast<char*>(c) + at * kWords;
    if (count >= 4 && vector_io::misalignment(to, 4 * kWords) == 0) {
      Words<kWords> words;
#pragma unroll
      for (int i = 0; i < kWords; ++i) words.word[i] = packed::pack<kType>(values + i * packed::kPerWord<kType>);
      vector_io::store<vector_io::StoreHint::kCached>(to, words);
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < count) packed::store<kType>(c, at + i, values[i]);
    }
  }
};

/// The maps of operands that TMA does not load are not used.
template <class Config, class Math>
__device__ __forceinline__ void run_skinny(const TensorMap& a, const TensorMap& b, const SkinnyParams& params) {
  using Pipeline = SkinnyPipeline<Config, Math>;
  constexpr int kWarpgroups = Config::warpgroups * Config::teams;
  static_assert(sizeof(Pipeline) <= Config::smem_bytes, "the Plan reserves too little shared memory");
  let_next_kernel_start();
  if (threadIdx.x == 32 && RowSource{Config::a_source} == RowSource::kTma) prefetch_map(a);
  if (threadIdx.x == 64 && !Config::copies_b) prefetch_map(b);
  Pipeline& pipeline = dynamic_smem<Pipeline>();
  const WorkTile tile = Pipeline::find_tile(params);
  pipeline.start();
  const int warp = uniform(threadIdx.x / 32);
  if (warp >= 4 * kWarpgroups) {
    if constexpr (Config::moves_registers) shrink_registers<32>();
    const int helper = warp - 4 * kWarpgroups - 1;
    if (helper < 0 && elect_one()) pipeline.load(a, b, params, tile);
    if constexpr (Config::helpers > 0) {
      if (helper >= 0) pipeline.help(params.operands, tile, helper);
    }
  } else {
    if constexpr (Config::moves_registers) grow_registers<kWarpgroups == 3 ? 160 : 112>();
    typename Pipeline::Sums sums;
    clear(sums);
    const uint32_t team = warp / (4 * Config::warpgroups);
    Math::sum(sums, pipeline, {team}, params.operands, tile.of_team<Config::teams>(team), warp);
    pipeline.store(sums, params, tile);
  }
}

}  // namespace cubind::mxfp8::sm90
