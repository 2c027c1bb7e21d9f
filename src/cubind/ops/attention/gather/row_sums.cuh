// Gradients that many blocks add to, as rows of fp32 in global memory, and the arithmetic that all backward kernels
// share.
//
// A row's width is rounded up to 32. Each 16 columns lie in the order in which four lanes hold them: 0 1 8 9, 2 3 10 11
// and so on. One atomic instruction then adds four values of a thread, and eight lanes a whole line.
#pragma once

#include "cubind/device/tma.cuh"
#include "cubind/ops/attention/gather/lists.cuh"

namespace cubind::attention::gather {

__device__ constexpr int padded_width(int dim) { return (dim + 31) / 32 * 32; }

/// Adds a warp's fragments to rows that lie anywhere.
class RowAdder {
 public:
  /// The rows of this thread's two halves. One of -1 is skipped.
  __device__ __forceinline__ RowAdder(int upper, int lower) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      rows_[i / 2][i % 2] = __shfl_sync(kWholeWarp, i < 2 ? upper : lower, (lane_index() & ~4) | i % 2 * 4);
    }
  }

  /// The columns must lie within the padded width.
  template <int kWidth, int kCount>
  __device__ __forceinline__ void add(float* sums, int first_column, const float (&values)[kCount]) const {
    const bool is_odd = (threadIdx.x & 4) != 0;
    float* own = sums + first_column + threadIdx.x % 8 * 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int line = 0; line < kCount / 16; ++line) {
        float parts[2][4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int at = 16 * line + i / 2 * 4 + 2 * half + i % 2;
          // The lanes of two rows trade, so that each instruction goes to one of them.
          const float traded = __shfl_xor_sync(kWholeWarp, is_odd ? values[at] : values[at + 8], 4);
          parts[0][i] = is_odd ? traded : values[at];
          parts[1][i] = is_odd ? values[at + 8] : traded;
        }
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int row = rows_[half][i];
          add_four(row >= 0, own + int64_t{row} * padded_width(kWidth) + 32 * line, parts[i]);
        }
      }
    }
  }

 private:
  __device__ __forceinline__ static void add_four(bool wanted, float* to, const float (&values)[4]) {
    if (!wanted) return;
    if constexpr (__CUDA_ARCH__ >= 900) {
      add_float4(reinterpret_cast<float4*>(to), {values[0], values[1], values[2], values[3]});
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) atomicAdd(to + i, values[i]);
    }
  }

  int rows_[2][2];
};

/// The statistics of this thread's two rows, either of which may be -1.
class RowTerms {
 public:
  __device__ __forceinline__ RowTerms(const Gradients& gradients, int upper, int lower) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = half == 0 ? upper : lower;
      terms_[half] = row < 0 ? float2{infinity(), 0} : __ldg(gradients.statistics + row);
    }
  }

  /// Turns scores into probabilities.
  template <int kCount>
  __device__ __forceinline__ void weigh(const Rule& rule, float (&scores)[kCount]) const {
#pragma unroll
    for (int at = 0; at < kCount; ++at)
      scores[at] = fast_exp2(fmaf(scores[at], rule.exp2_scale, -terms_[at / 2 % 2].x));
  }

  /// The gradients of pair `i` of the dot products, from the probabilities and their gradients.
  template <int kCount>
  __device__ __forceinline__ uint32_t d_scores(const Rule& rule, int i, float2 weights,
                                               const float (&d_weights)[kCount]) const {
    return Element::pack(weights.x * (d_weights[2 * i] + terms_[i % 2].y) * rule.scale,
                         weights.y * (d_weights[2 * i + 1] + terms_[i % 2].y) * rule.scale);
  }

 private:
  float2 terms_[2];
};

/// Rounds this thread's two rows of dq.
template <int kCount>
__device__ __forceinline__ void store_dq(const Params& params, const Gradients& gradients, const Task& task, int head,
                                         int first_column, const float (&sums)[kCount]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = task.row(params, head + 8 * half);
    Element* to = static_cast<Element*>(gradients.dq) + int64_t{row} * kDim + first_column;
    store_row(row < 0 ? nullptr : to, sums, half, 1, min(2 * kCount, kDim - first_column));
  }
}

}  // namespace cubind::attention::gather
