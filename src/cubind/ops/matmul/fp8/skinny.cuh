// Blockwise fp8 in the skinny kernel. A step is one block, whose product is scaled and added in fp32.
#pragma once

#include "cubind/ops/matmul/shared/row_cast.cuh"
#include "cubind/ops/matmul/shared/sm90/skinny.cuh"

namespace cubind::mxfp8::sm90 {

/// The scales of kLines lines in kSteps steps. A step has only 4 bytes of a line, so a team copies many at once.
template <int kLines, int kSteps>
struct ScaleWindow {
  alignas(8) float of_steps[kSteps][kLines + 2];  ///< The spare columns spread a line over the banks.

  template <int kThreads>
  __device__ __forceinline__ void start_copy(const FactorParams& factor, WorkTile tile, int first_line,
                                             int first_step) {
    const int step = threadIdx.x % kSteps;
    if (first_step + step >= tile.steps) return;
#pragma unroll 4
    for (int line = threadIdx.x % kThreads / kSteps; line < kLines; line += kThreads / kSteps) {
      const float* scales = factor.float_scales(tile.entry, min(first_line + line, factor.lines - 1));
      copy_word_async(shared_address(&of_steps[step][line]), scales + tile.first_step + first_step + step, 4);
    }
  }
};

template <class Config>
class BlockwiseMath {
  static constexpr RowSource kSource = RowSource{Config::a_source};
  static constexpr bool kCasts = kSource == RowSource::kCast;
  static constexpr int kWindow = kHeldScales / Config::teams;
  static constexpr int kTeamThreads = Config::warpgroups * kWarpgroupThreads;

 public:
  static constexpr int kRows = Config::rows;
  static constexpr int kLines = Config::warpgroups * kFragmentRows;
  using Sums = float[kRows / 2];

  struct Stage {
    ByteTile<kRows> a;
    ByteTile<kLines> b;
  };
  struct Shared {
    union {
      ScaleWindow<kRows, kWindow> a_scales[Config::teams];
      float cast_scales[Config::stages][kRows];
    };
    ScaleWindow<Config::tiled_b ? 1 : kLines, kWindow> b_scales[Config::teams];
  };

  __device__ __forceinline__ static int line_of(int half) {
    return threadIdx.x / 32 * 16 % kLines + lane_index() / 4 + 8 * half;
  }

  __device__ __forceinline__ static void help(Shared& shared, Stage& stage, int slot, const Operands& operands,
                                              WorkTile tile, int step) {
    const FactorParams& a = operands.a.factor;
    if constexpr (kCasts) cast(stage.a, shared.cast_scales[slot], a, operands.k, tile, step);
    if constexpr (kSource == RowSource::kCopy) stage.a.copy(a, operands.k, tile.entry, tile.first_row, tile.term(step));
  }

  template <class Pipeline>
  __device__ __forceinline__ static void sum(Sums& sums, Pipeline& pipeline, typename Pipeline::Position at,
                                             const Operands& operands, WorkTile tile, int warp) {
    const int team = warp / (kTeamThreads / 32);
    auto& a_scales = pipeline.shared.a_scales[team];
    auto& b_scales = pipeline.shared.b_scales[team];
    wait_for_previous_kernel();
#pragma unroll 1
    for (int first = 0; first < tile.steps; first += kWindow) {
      if (first > 0) wait_for_turn(2 + team, kTeamThreads);
      b_scales.template start_copy<kTeamThreads>(operands.b.factor, tile, tile.first_line, first);
      if constexpr (!kCasts) a_scales.template start_copy<kTeamThreads>(operands.a.factor, tile, tile.first_row, first);
      commit_copies();
      wait_for_copies<0>();
      wait_for_turn(2 + team, kTeamThreads);
#pragma unroll 1
      for (int step = 0; step < min(kWindow, tile.steps - first); ++step) {
        const uint32_t slot = pipeline.take(at);
        const float* of_rows = kCasts ? pipeline.shared.cast_scales[slot] : a_scales.of_steps[step];
        add_block(sums, pipeline.stages[slot], of_rows, b_scales.of_steps[step], warp,
                  [&] { pipeline.ring.release(slot); });
      }
    }
  }

 private:
  static_assert(!Config::tiled_b || kWideBlock % kLines == 0, "the lines must share their scale");

  template <class Release>
  __device__ __forceinline__ static void add_block(Sums& sums, const Stage& stage, const float* of_rows,
                                                   const float* of_lines, int warp, Release release) {
    Sums product;
    start_product<E4m3, kSkinnyDepth, false>(product, rows_of(stage.b, warp / 4 * kFragmentRows % kLines),
                                             rows_of(stage.a));
    const float own[2] = {of_lines[Config::tiled_b ? 0 : line_of(0)], of_lines[Config::tiled_b ? 0 : line_of(1)]};
    // As many scales as registers allow are read beside the product.
    constexpr int kEarlyPairs = kRows > 64 ? 4 : kRows / 8;
    const auto pair_at = [&](int i) { return reinterpret_cast<const float2*>(of_rows + fragment_column())[4 * i]; };
    float2 pairs[kRows / 8];
#pragma unroll
    for (int i = 0; i < kEarlyPairs; ++i) pairs[i] = pair_at(i);
    await_products<0>(product);
    if constexpr (!kCasts) release();
#pragma unroll
    for (int index = 0; index < kRows / 2; ++index) {
      if (index % 4 == 0 && index / 4 >= kEarlyPairs) pairs[index / 4] = pair_at(index / 4);
      const float scale = (index % 2 == 0 ? pairs[index / 4].x : pairs[index / 4].y) * own[index / 2 % 2];
      sums[index] = fmaf(product[index], scale, sums[index]);
    }
    if constexpr (kCasts) release();
  }

  /// One warp casts a step of wide rows, four rows at a time. Those past the last repeat it.
  __device__ __forceinline__ static void cast(ByteTile<kRows>& to, float* scales, const FactorParams& a, int k,
                                              WorkTile tile, int step) {
    using Run = WideRun<Type{Config::a_type}>;
    constexpr int kInFlight = kRows == 8 ? 2 : 8 / Run::kItemBytes;
    const int index = lane_index() % to.kRunsAcross;
    const int term = tile.term(step) + index * kCastRun;
    const unsigned char* start = a.data + (a.data_start(tile.entry, k) + term) * Run::kItemBytes;
    const Index row_bytes = Index{k} * Run::kItemBytes;
    const bool is_whole = tile.term(step + 1) <= k && (vector_io::misalignment(start, 16) | row_bytes % 16) == 0;
#pragma unroll 1
    for (int first = lane_index() / to.kRunsAcross; first < kRows; first += 4 * kInFlight) {
      const auto address = [&](int i) { return start + min(tile.first_row + first + 4 * i, a.lines - 1) * row_bytes; };
      Run runs[kInFlight];
      if (is_whole) {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) runs[i].load(address(i));
      } else {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) runs[i].load(address(i), k - term);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const cubind::fp8::Scale scale = scale_of_cast(runs[i].template largest<kWideBlock>(), kWideBlock);
        to.run(first + 4 * i, index) = runs[i].times(scale.inverse);
        if (index == 0) scales[first + 4 * i] = scale.value;
      }
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks)
    skinny_blockwise(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                     const __grid_constant__ SkinnyParams params) {
  run_skinny<Config, BlockwiseMath<Config>>(a, b, params);
}

}  // namespace cubind::mxfp8::sm90
