// Blockwise fp8 in the skinny kernel. A step is one block, whose product is scaled and added in fp32.
#pragma once

#include "cubind/ops/matmul/shared/row_cast.cuh"
#include "cubind/ops/matmul/shared/sm90/skinny.cuh"

namespace cubind::mxfp8::sm90 {

template <class Config>
class BlockwiseMath {
 public:
  static constexpr int kRows = Config::rows;
  static constexpr int kLines = Config::warpgroups * kFragmentRows;

  struct Stage {
    ByteTile<kRows> a;
    ByteTile<kLines> b;
  };
  struct Shared {
    alignas(8) float a_scales[Config::stages][kRows];
    float b_scales[Config::stages][kLines];
  };

  static constexpr bool kCopiesScales = true;

  __device__ __forceinline__ static int line_of(int half) {
    return threadIdx.x / 32 * 16 % kLines + lane_index() / 4 + 8 * half;
  }

  __device__ __forceinline__ static void copy_scales(Shared& shared, int slot, const Operands& operands, WorkTile tile,
                                                     int step) {
    const auto copy = [&](float* to, int count, const FactorParams& factor, int first_line) {
#pragma unroll
      for (int first = 0; first < count; first += 32) {
        const int at = first + lane_index();
        const float* scales = factor.float_scales(tile.entry, min(first_line + at, factor.lines - 1));
        if (at < count) copy_word_async(shared_address(to + at), scales + tile.first_step + step, 4);
      }
    };
    copy(shared.b_scales[slot], Config::tiled_b ? 1 : kLines, operands.b.factor, tile.first_line);
    if constexpr (kSource != RowSource::kCast) copy(shared.a_scales[slot], kRows, operands.a.factor, tile.first_row);
  }

  __device__ __forceinline__ static void help(Shared& shared, Stage& stage, int slot, const Operands& operands,
                                              WorkTile tile, int step) {
    const FactorParams& a = operands.a.factor;
    if constexpr (kSource == RowSource::kCast) cast(stage.a, shared.a_scales[slot], a, operands.k, tile, step);
    if constexpr (kSource == RowSource::kCopy) stage.a.copy(a, operands.k, tile.entry, tile.first_row, tile.term(step));
  }

  template <class Pipeline>
  __device__ __forceinline__ static void sum(float (&sums)[kRows / 2], Pipeline& pipeline, typename Pipeline::Position at,
                                             const Operands& /*operands*/, WorkTile tile, int warp) {
    wait_for_previous_kernel();
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      const uint32_t slot = pipeline.take(at);
      const Stage& stage = pipeline.stages[slot];
      float product[kRows / 2];
      start_product<E4m3, kSkinnyDepth, false>(product, rows_of(stage.b, warp / 4 * kFragmentRows % kLines), rows_of(stage.a));
      const float* b_scales = pipeline.shared.b_scales[slot];
      const float of_lines[2] = {b_scales[Config::tiled_b ? 0 : line_of(0)],
                                 b_scales[Config::tiled_b ? 0 : line_of(1)]};
      const auto* of_rows = reinterpret_cast<const float2*>(pipeline.shared.a_scales[slot] + fragment_column());
      await_products<0>(product);
#pragma unroll
      for (int index = 0; index < kRows / 2; ++index) {
        const float2 pair = of_rows[index / 4 * 4];
        const float scale = (index % 2 == 0 ? pair.x : pair.y) * of_lines[index / 2 % 2];
        sums[index] = fmaf(product[index], scale, sums[index]);
      }
      pipeline.ring.release(slot);
    }
  }

 private:
  static constexpr RowSource kSource = RowSource{Config::a_source};
  static_assert(!Config::tiled_b || kWideBlock % kLines == 0, "the lines must share their scale");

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
