// How the scales of blockwise fp8 reach the warps that sum. They may have any strides and any alignment.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/matmul/shared/gemm/scheduler.cuh"

namespace cubind::gemm {

/// The scales of a thread's two rows, and those of b if 128 lines share them. They go straight to registers: each of
/// the four lanes that share a row loads one of four steps, four steps ahead.
template <class Config>
class RowScales {
 public:
  /// The columns of a tile that surely share a scale of b.
  static constexpr int kSpan = Config::column_scales ? Config::columns : Config::columns % 128 == 0 ? 128 : 64;
  static constexpr int kSpans = Config::columns / kSpan;
  /// For each span and row. With a scale for each column, these are a's alone.
  using Factors = float[kSpans][2];

  /// Starts the first loads of a tile.
  __device__ __forceinline__ void open(const Params& params, const Work& work, int first_row) {
    const bool has_rows = work.terms > 0 && first_row < work.row_end;
    const ScaleParams& a = params.a.scales;
    const ScaleParams& b = params.b.scales;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int row = min(first_row + fragment_row() + 8 * half, work.row_end - 1);
      if constexpr (Config::gathers_a) row = load_if(has_rows && params.a_rows != nullptr, params.a_rows + row, row);
      offsets_[half] = work.a_scales + (row >> a.line_shift) * a.line_stride + lane_index() % 4 * a.block_stride;
    }
    const int span = lane_index() / 4 % kSpans;
    const int line = min(work.column + span * (Config::gated ? params.b.lines / 2 : kSpan), params.b.lines - 1);
    offsets_[2] = work.b_scales + line / kBlockTerms * b.line_stride + lane_index() % 4 * b.block_stride;
    fetch(params, 0, has_rows ? ceil_div(work.terms, kBlockTerms) : 0);
  }

  /// All lanes call it for each step in turn.
  __device__ __forceinline__ void get(const Params& params, int step, int steps, Factors& factors) {
    if (step % 4 == 0) {
#pragma unroll
      for (int i = 0; i < kLoads; ++i) now_[i] = next_[i];
      fetch(params, step + 4, steps);
    }
    const float upper = __int_as_float(__shfl_sync(kWholeWarp, now_[0], step % 4, 4));
    const float lower = __int_as_float(__shfl_sync(kWholeWarp, now_[1], step % 4, 4));
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      const float b = kLoads == 2 ? 1 : __int_as_float(__shfl_sync(kWholeWarp, now_[2], 4 * span + step % 4));
      factors[span][0] = upper * b;
      factors[span][1] = lower * b;
    }
  }

 private:
  static constexpr int kLoads = Config::column_scales ? 2 : 3;

  __device__ __forceinline__ void fetch(const Params& params, int step, int steps) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const ScaleParams& scales = i < 2 ? params.a.scales : params.b.scales;
      const int* from = reinterpret_cast<const int*>(scales.data) + (offsets_[i] + step * scales.block_stride);
      next_[i] = load_if(step + lane_index() % 4 < steps, from, 0);
    }
  }

  unsigned offsets_[3];
  int now_[3] = {};
  int next_[3];
};

/// One step's scales of each of a tile's lines of b, in the order in which the threads that sum read them.
template <int kColumns>
class ColumnScales {
 public:
  /// All copiers call it. It is quickest if the scales of neighbouring lines lie side by side.
  __device__ __forceinline__ void copy(const OperandParams& b, const Work& work, int step) {
    const int own = threadIdx.x % kCopierThreads;
    const uint32_t to = shared_address(vectors_) + 4 * (own / 16 * 16 + own % 8 / 2 * 4 + own / 8 % 2 * 2 + own % 2);
    const float* from = b.scales.data + (work.b_scales + step * b.scales.block_stride);
#pragma unroll
    for (int first = 0; first < kColumns; first += kCopierThreads) {
      copy_word_async(to + 4 * first, from + min(work.column + first + own, b.lines - 1) * b.scales.line_stride, 4);
    }
  }

  /// Those of this thread's four of the 16 columns from `first`.
  __device__ __forceinline__ float4 read(int first) const { return vectors_[first / 4 + lane_index() % 4]; }

 private:
  float4 vectors_[kColumns / 4];
};

}  // namespace cubind::gemm
