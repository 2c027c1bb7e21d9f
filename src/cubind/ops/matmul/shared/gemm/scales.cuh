// How the scales of blockwise fp8 reach the warps that sum. They may have any strides and any alignment.
#pragma once

#include "cubind/device/fragment.cuh"
#include "cubind/device/latency.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/matmul/shared/gemm/scheduler.cuh"

namespace cubind::gemm {

/// The columns of a tile of kColumns that surely lie in one 2D block of b.
template <int kColumns>
inline constexpr int kSpanOf = kColumns % 128 == 0 ? 128 : 64;

/// The scales of a thread's two rows, and those of b if 128 lines share them. They go straight to registers: each of
/// the four lanes that share a row loads one of a window's four steps, a window ahead.
template <class Config>
class RowScales {
 public:
  static constexpr int kWindow = 4;
  /// The columns of a tile that surely share a scale of b.
  static constexpr int kSpan = Config::column_scales ? Config::columns : kSpanOf<Config::columns>;
  static constexpr int kSpans = Config::columns / kSpan;
  /// For each span and row. With a scale for each column, these are a's alone.
  using Factors = float[kSpans][2];

  /// The next window to load is the first of this tile.
  __device__ __forceinline__ void aim(const Params& params, const Work& work, int first_row) {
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
    steps_left_ = has_rows ? ceil_div(work.terms, kBlockTerms) : 0;
  }

  /// Starts to load the next window, and makes the one that was loading the current one.
  __device__ __forceinline__ void advance(const Params& params) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const ScaleParams& scales = i < 2 ? params.a.scales : params.b.scales;
      now_[i] = __int_as_float(next_[i]);
      next_[i] =
          load_if(lane_index() % kWindow < steps_left_, reinterpret_cast<const int*>(scales.data) + offsets_[i], 0);
      offsets_[i] += kWindow * scales.block_stride;
    }
    steps_left_ -= kWindow;
  }

  /// All lanes call it, for a step of the current window.
  __device__ __forceinline__ void select(int step) {
#pragma unroll
    for (int half = 0; half < 2; ++half) of_rows_[half] = __shfl_sync(kWholeWarp, now_[half], step, kWindow);
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      of_spans_[span] = Config::column_scales ? 1 : __shfl_sync(kWholeWarp, now_[2], kWindow * span + step);
    }
  }

  /// Those of the step that was selected.
  __device__ __forceinline__ void get(Factors& factors) const {
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i) factors[i / 2][i % 2] = of_rows_[i % 2] * of_spans_[i / 2];
  }

 private:
  static constexpr int kLoads = Config::column_scales ? 2 : 3;

  unsigned offsets_[3];
  int steps_left_;
  float of_rows_[2];
  float of_spans_[kSpans];
  float now_[3];
  int next_[3] = {};
};

/// One step's scales of each of a tile's lines of b. They lie in shared memory.
template <int kColumns>
class ColumnScales {
 public:
  static constexpr int kSpan = kSpanOf<kColumns>;
  static constexpr int kSpans = kColumns / kSpan;

  /// A copier's share. The two warps take every other span.
  struct Loaded {
    float scales[(kSpans + 1) / 2][kSpan / 32];
  };

  /// All copiers call it. It is quickest if the scales of neighbouring lines lie side by side.
  __device__ __forceinline__ static Loaded load(const OperandParams& b, const Work& work, int step) {
    const int* from = reinterpret_cast<const int*>(b.scales.data) + (work.b_scales + step * b.scales.block_stride);
    Loaded loaded;
#pragma unroll
    for (int turn = 0; 2 * turn < kSpans; ++turn) {
#pragma unroll
      for (int i = 0; i < kSpan / 32; ++i) {
        const int line = min(work.column + span_of(turn) * kSpan + 32 * i + int(lane_index()), b.lines - 1);
        loaded.scales[turn][i] = __int_as_float(load_if(true, from + line * b.scales.line_stride, 0));
      }
    }
    return loaded;
  }

  /// Stores them in the order in which the threads that sum read them.
  __device__ __forceinline__ void put(const Loaded& loaded) {
    const int lane = lane_index();
    float* to = reinterpret_cast<float*>(vectors_) + (lane / 16 * 16 + lane % 8 / 2 * 4 + lane / 8 % 2 * 2 + lane % 2);
#pragma unroll
    for (int turn = 0; 2 * turn < kSpans; ++turn) {
      if (span_of(turn) >= kSpans) break;
      const float first = __shfl_sync(kWholeWarp, loaded.scales[turn][0], 0);
      bool is_shared = true;
#pragma unroll
      for (int i = 0; i < kSpan / 32; ++i) {
        to[span_of(turn) * kSpan + 32 * i] = loaded.scales[turn][i];
        is_shared &= loaded.scales[turn][i] == first;
      }
      is_shared = __all_sync(kWholeWarp, is_shared);
      if (lane == 0) of_spans_[span_of(turn)] = is_shared ? first : __int_as_float(0x7FFFFFFF);
    }
  }

  /// The scale that all columns of a span share, or NaN.
  __device__ __forceinline__ float of_span(int span) const { return of_spans_[span]; }

  /// Those of this thread's four of the 16 columns from `first`.
  __device__ __forceinline__ float4 read(int first) const { return vectors_[first / 4 + lane_index() % 4]; }

 private:
  __device__ __forceinline__ static int span_of(int turn) { return 2 * turn + threadIdx.x / 32 % 2; }

  float4 vectors_[kColumns / 4];
  float of_spans_[4];
};

}  // namespace cubind::gemm
