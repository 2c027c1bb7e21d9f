// MXFP8 in the skinny kernel.
//
// Lines of b arrive as fp8, and are widened in registers. Each of the four lanes that share a line takes one whole
// block of a step, so it needs one scale and two 16-byte loads. That shuffles the terms of the step, and `arrange_rows`
// widens a in the same order.
#pragma once

#include "cubind/ops/matmul/mxfp8/sm90/scale_windows.cuh"
#include "cubind/ops/matmul/mxfp8/sm90/widener.cuh"
#include "cubind/ops/matmul/shared/sm90/skinny.cuh"

namespace cubind::mxfp8::sm90 {

template <class Config>
class WideningMath {
  using LineWidener = Widener<Format{Config::format}>;
  using Scales = ScaleWindows<Config::swizzled>;

 public:
  static constexpr int kRows = Config::rows;
  static constexpr int kLines = Config::warpgroups * kFragmentRows;
  using Sums = float[kRows / 2];

  struct Stage {
    OperandTile<Bf16, kRows, kSkinnyDepth> a;
    ByteTile<kLines> b;
  };
  struct Shared {
    Scales of_warps[4 * Config::warpgroups * Config::teams];
  };

  /// A thread's two lines are neighbours. Every second thread down takes them in reverse, which keeps their loads in
  /// different banks.
  __device__ __forceinline__ static int line_of(int own) {
    return threadIdx.x / 4 * 2 % kLines + (own ^ threadIdx.x / 4 % 2);
  }

  __device__ __forceinline__ static void help(Shared&, Stage&, int, const Operands&, WorkTile, int) {}

  /// The second half of a step is widened while the products of the first run.
  template <class Pipeline>
  __device__ __forceinline__ static void sum(Sums& sums, Pipeline& pipeline, typename Pipeline::Position at,
                                             const Operands& operands, WorkTile tile, int warp) {
    Scales& scales = pipeline.shared.of_warps[warp];
    const typename Scales::Source source{
        .factor = operands.b.factor,
        .scales = operands.b.factor.scales_of(tile.entry),
        .first_line = tile.first_line + 16 * warp % kLines,
        .first_block = 4 * tile.first_step,
        .blocks = min(4 * tile.steps, ceil_div(operands.k, kBlock) - 4 * tile.first_step)};
    scales.fetch(source, 0);
    scales.fetch(source, 1);
    wait_for_previous_kernel();
    const LineStates rows(operands.a, tile.entry);
    bool has_unusual_rows = false;
#pragma unroll
    for (int row = 0; row < kRows; row += 32)
      has_unusual_rows |= rows.shift(tile.first_row + row + lane_index()) != kLift;

    uint32_t offsets[2] = {offset_of(0), offset_of(1)};
    // Hides the sums, or the compiler would make them anew in each step.
    asm("" : "+r"(offsets[0]), "+r"(offsets[1]));
    pin(sums);
    uint32_t pairs[kSkinnyDepth / 4];
    LineWidener wideners[2];
#pragma unroll 1
    for (int step = 0, window = 0; step < tile.steps; ++window) {
      scales.wait();
      const unsigned char* next_codes[2];
      for (int own = 0; own < 2; ++own)
        next_codes[own] = scales.codes(source, window, line_of(own) % 16) + lane_index() % 4;
#pragma unroll 1
      for (const int end = min(tile.steps, step + Scales::kSteps); step < end; ++step) {
        const int codes[2] = {*next_codes[0], *next_codes[1]};
        for (auto& next : next_codes) next += 4;
        const uint32_t slot = pipeline.take(at);
        const Stage& stage = pipeline.stages[slot];
        Words<4> bytes[2][2];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          bytes[i / 2][i % 2] = vector_io::load_shared_anew(shared_address(&stage.b) + (offsets[i % 2] ^ i / 2 * 16));
        }
        const bool needs_rescale =
            __any_sync(kWholeWarp, wideners[0].needs_rescale(codes[0]) | wideners[1].needs_rescale(codes[1]));
        if (needs_rescale) scale_lines(sums, wideners[0].make_room(codes[0]), wideners[1].make_room(codes[1]));
        const auto widen_half = [&](int half) {
          for (int own = 0; own < 2; ++own) wideners[own].widen(bytes[half][own], codes[own], pairs + 16 * half + own);
          if (!needs_rescale) return;
          for (int own = 0; own < 2; ++own)
            wideners[own].rescale(bytes[half][own], codes[own], pairs + 16 * half + own);
        };
        widen_half(0);
        start_product<Bf16, kSkinnyDepth / 2, true>(sums, pairs, rows_of(stage.a));
        widen_half(1);
        start_product<Bf16, kSkinnyDepth, true, kSkinnyDepth / 2>(sums, pairs, rows_of(stage.a));
        await_products<0>(sums);
        pipeline.ring.release(slot);
      }
      scales.fetch(source, window + 2);
    }
    restore(sums, wideners, has_unusual_rows, operands, tile);
  }

 private:
  /// Of the first half of this lane's block in a Stage's b.
  __device__ __forceinline__ static uint32_t offset_of(int own) {
    const uint32_t line = line_of(own);
    return line * kSkinnyDepth + (threadIdx.x % 4 * 2 ^ line % 8) * 16;
  }

  __device__ __forceinline__ static void scale_lines(Sums& sums, float first, float second) {
#pragma unroll
    for (int index = 0; index < kRows / 2; ++index) sums[index] *= index / 2 % 2 == 0 ? first : second;
  }

  __device__ __forceinline__ static void restore(Sums& sums, const LineWidener (&wideners)[2], bool has_unusual_rows,
                                                 const Operands& operands, WorkTile tile) {
    constexpr int kUsual = LineWidener::kUsualShift;
    const int shifts[2] = {wideners[0].shift(), wideners[1].shift()};
    const bool is_unusual = __any_sync(kWholeWarp, has_unusual_rows || min(shifts[0], shifts[1]) < kUsual);
    const float factor = is_unusual ? 1 : power_of_two(-kLift - kUsual);
    const float nan = scale_value(255);
    scale_lines(sums, wideners[0].line_is_nan() ? nan : factor, wideners[1].line_is_nan() ? nan : factor);
    if (!is_unusual) return;
    const bool lossy[2] = {wideners[0].line_is_lossy(), wideners[1].line_is_lossy()};
    const LineStates rows(operands.a, tile.entry);
    const auto place_of = [&](int index) {
      return Place{tile.first_row + fragment_column() + index / 4 * 8 + index % 2,
                   tile.first_line + line_of(index / 2 % 2)};
    };
    const auto shift_of_line = [&](int index) { return index / 2 % 2 == 0 ? shifts[0] : shifts[1]; };
    restore_each_sum(
        sums, operands, tile.entry, tile.term(0), min(tile.term(tile.steps), operands.k), place_of,
        [&](int index) { return rows.shift(place_of(index).row) + shift_of_line(index); },
        [&](int index) { return rows.is_lossy(place_of(index).row) || (index / 2 % 2 == 0 ? lossy[0] : lossy[1]); });
  }
};

template <class Config>
__global__ void __launch_bounds__(Config::threads, Config::blocks)
    skinny_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                  const __grid_constant__ SkinnyParams params) {
  run_skinny<Config, WideningMath<Config>>(a, b, params);
}

}  // namespace cubind::mxfp8::sm90
