// The prologue of activations, gated forms and gradients: it turns a tile of the operands into one to quantize.
#pragma once

#include "cubind/ops/cast/gpu/operands.cuh"

namespace cubind::mxfp8 {

/// With kHalves = 2, a tile of g gives a tile in each half of a gated gradient.
template <class Tile, Form kForm, int kHalves>
class ActivationPrologue {
 public:
  static constexpr int kVector = Tile::kVector;
  static constexpr int kThreadRows = Tile::kThreadRows;
  static constexpr int kWarpsDown = Tile::kRows / Tile::kWarpRows;
  using Vectors = Words<4>[kThreadRows];

  struct Smem {
    alignas(16) float sums[kForm.dbias ? kHalves : 1][kWarpsDown][kForm.dbias ? Tile::kColumns : 1];
  };

  __device__ __forceinline__ ActivationPrologue(const FusedParams& params, const Tile& tile, Smem& smem)
      : params_(params), tile_(tile), smem_(smem) {}

  __device__ __forceinline__ void operator()(Vectors (&results)[kHalves]) {
    Vectors u = {};
    Vectors w = {};
    Vectors g = {};
    if constexpr (kPicksHalf) {
      load_own_half(u, w, g);
    } else {
      load(u, w, g);
    }
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      float values[kHalves][kVector];
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        const Operands in = {element(u[i], at), element(w[i], at), element(g[i], at)};
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          values[half][at] = evaluate(kForm, in, kPicksHalf ? is_in_second_half(at) : half == 1);
          if (!kPassesThrough) sums_[half][at] += values[half][at];
        }
      }
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        results[half][i] = kPassesThrough ? g[i] : rounded(values[half]);
      }
    }
    if constexpr (kForm.dbias && !kPassesThrough) keep_sums();
  }

  /// A gradient that passes through is added up as it is cast. Earlier, its widened values would fill the registers.
  __device__ __forceinline__ void visit(const Words<4>& vector) {
#pragma unroll
    for (int at = 0; kPassesThrough && at < kVector; ++at) sums_[0][at] += element(vector, at);
  }

  /// Follows the last visit.
  __device__ __forceinline__ void end_visits() {
    if constexpr (kPassesThrough) keep_sums();
  }

  /// The tile's part of the bias gradient. It follows the quantizer's barrier.
  __device__ __forceinline__ void store_sums() const {
    const Index n = tile_.n;
    float* to = params_.column_sums + tile_.strip * n * kHalves + tile_.first_column;
#pragma unroll
    for (int first = 0; first < Tile::kColumns; first += Tile::kThreads) {
      const int column = first + threadIdx.x;
      if (column >= tile_.columns) return;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        float sum = smem_.sums[half][0][column];
#pragma unroll
        for (int warp = 1; warp < kWarpsDown; ++warp) sum += smem_.sums[half][warp][column];
        to[half * n + column] = sum;
      }
    }
  }

 private:
  static constexpr bool kPassesThrough = kForm.activation == Activation::kNone;
  /// A block may straddle the halves of this gated gradient, so each thread finds its own operands.
  static constexpr bool kPicksHalf = kForm.gated && kForm.backward && kHalves == 1;

  __device__ __forceinline__ static float element(const Words<4>& vector, int at) {
    return packed::element<Tile::kWide>(vector.word, at);
  }

  __device__ __forceinline__ static Words<4> rounded(const float (&values)[kVector]) {
    Words<4> vector;
#pragma unroll
    for (int word = 0; word < 4; ++word) vector.word[word] = packed::pack<Tile::kWide>(values + word * kVector / 4);
    return vector;
  }

  /// Every form makes zero of the zeros that lie outside the matrix.
  __device__ __forceinline__ void load(Vectors& u, Vectors& w, Vectors& g) const {
    const Tile of_u = kForm.gated ? tile_.in_half(0) : tile_;
    if (!kPassesThrough) of_u.load(params_.cast.x, u);
    if (kForm.backward) tile_.load(params_.g, g);
    if (kForm.gated) tile_.in_half(1).load(params_.cast.x, w);
    if (!kPassesThrough) of_u.prefetch(params_.cast.x, params_.cast.prefetch_rows);
    if (kForm.backward) tile_.prefetch(params_.g, params_.cast.prefetch_rows);
    if (kForm.gated) tile_.in_half(1).prefetch(params_.cast.x, params_.cast.prefetch_rows);
  }

  /// In aligned rows, the second half starts with a vector.
  __device__ __forceinline__ bool is_in_second_half(int at) const {
    return tile_.left + (Tile::kAligned ? 0 : at) >= Tile::within(tile_.n / 2 - tile_.first_column, Tile::kColumns);
  }

  /// What a thread loads of an operand with rows of `n` elements, if its vectors start at `column` of one half.
  __device__ __forceinline__ Tile own_part(Index n, Index column, Index shift) const {
    Tile part = tile_;
    part.n = n;
    part.size = n == tile_.n ? tile_.size : tile_.size >> 1;
    part.start = (tile_.matrix * tile_.m + tile_.first_row) * n + column + shift;
    part.left = 0;
    part.columns = Tile::within(tile_.n / 2 - column, kVector);
    return part;
  }

  __device__ __forceinline__ void load_own_half(Vectors& u, Vectors& w, Vectors& g) const {
    const Index h = tile_.n / 2;
    const bool is_second = is_in_second_half(0);
    const Index column = tile_.first_column + tile_.left - (is_second ? h : 0);
    own_part(2 * h, column, 0).load(params_.cast.x, u);
    own_part(h, column, 0).load(params_.g, g);
    if (!is_second) own_part(2 * h, column, h).load(params_.cast.x, w);
    tile_.prefetch(params_.cast.x, params_.cast.prefetch_rows);
    if (Tile::kAligned || is_second || column + kVector <= h) return;
    // These vectors end in the second half, which starts from the first elements of the same rows.
    const auto append = [&](const Byte* operand, Index n, Vectors& to) {
      Vectors heads;
      own_part(n, 0, 0).load(operand, heads);
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const Words<4> moved = vector_io::straddle({}, heads[i], (column + kVector - h) * (16 / kVector));
#pragma unroll
        for (int word = 0; word < 4; ++word) to[i].word[word] |= moved.word[word];
      }
    };
    append(params_.cast.x, 2 * h, u);
    append(params_.g, h, g);
  }

  __device__ __forceinline__ void keep_sums() {
    using Columns = device::ReduceScatter<Tile::kLanesAcross, 32, kVector>;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Columns::sum(sums_[half]);
      float* to = &smem_.sums[half][tile_.top / Tile::kWarpRows][tile_.left + Columns::first()];
#pragma unroll
      for (int at = 0; at < Columns::kEach; ++at) to[at] = sums_[half][at];
    }
  }

  const FusedParams& params_;
  const Tile& tile_;
  Smem& smem_;
  float sums_[kHalves][kVector] = {};
};

}  // namespace cubind::mxfp8
