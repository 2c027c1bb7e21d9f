// The gradients of a function's arrays. A warp whose rows are keys adds up all that goes to one place, by what that
// place depends on, before an atomic addition takes it there.
#pragma once

#include "cubind/device/reduce_scatter.cuh"
#include "cubind/ops/attention/sparse/function/terms.cuh"

namespace cubind::attention {

/// Needs no branch.
__device__ __forceinline__ void add_float_if(bool wanted, float* to, float value) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted red.global.add.f32 [%0], %1;}" ::"l"(to),
               "f"(value), "r"(static_cast<int>(wanted)));
}

/// Holds a lane's sum back for as long as its place stays the same: that of a head, of a key, or of a far bucket.
class PendingSum {
 public:
  __device__ __forceinline__ void add(float* to, float value) {
    const bool moves = value != 0 && to != to_;
    add_float_if(moves && sum_ != 0, to_, sum_);
    sum_ = moves ? value : sum_ + value;
    to_ = moves ? to : to_;
  }
  __device__ __forceinline__ void flush() const { add_float_if(sum_ != 0, to_, sum_); }

 private:
  float* to_ = nullptr;
  float sum_ = 0;
};

/// What one step adds to each term, as far as a thread can sum it alone.
template <int kColumns>
struct StepSums {
  static constexpr int kGroups = kColumns / 8;

  float of_term[Function::term_count + 1][2 * kGroups + 2];

  /// Scores come group by group, and in each column the upper row first.
  __device__ __forceinline__ void add(int term, int i, float value) {
    const int group = i / 4;
    const int half = i / 2 % 2;
    const int odd = i % 2;
    const auto add_to = [&](int at, bool is_first) { of_term[term][at] = is_first ? value : of_term[term][at] + value; };
    const Along along = Function::term(term).along;
    if (along == Along::kNothing) add_to(0, i == 0);
    if (along == Along::kKey) add_to(half, group == 0 && odd == 0);
    if (along == Along::kQuery) add_to(2 * group + odd, half == 0);
    if (along == Along::kDiagonal) add_to(2 * (group + 1 - half) + odd, half == 0 || group == 0);
  }
};

/// It lives as long as the warp, which calls `flush` at its end.
class GradientSums {
 public:
  template <int kColumns>
  __device__ __forceinline__ void add(const Params& params, const WarpPlace& place, const StepSums<kColumns>& step) {
    const Reader in = {params, place.batch, place.head};
    const WarpTokens<true, kColumns> tokens(place);
#pragma unroll
    for (int term = 0; term < Function::term_count; ++term) {
      const float* sums = step.of_term[term];
      const Along along = Function::term(term).along;
      if (along == Along::kNothing) pending_[term].add(Function::sum_of(term, in, 0), sums[0]);
      if (along == Along::kKey) add_rows(term, in, tokens, sums);
      if (along == Along::kQuery) add_columns(term, in, tokens, sums);
      if (along == Along::kDiagonal) add_diagonals(term, in, tokens, sums);
    }
  }

  __device__ __forceinline__ void flush() const {
#pragma unroll
    for (int term = 0; term < Function::term_count; ++term) {
      if (Function::term(term).along != Along::kPair) pending_[term].flush();
    }
  }

 private:
  template <int kColumns>
  __device__ __forceinline__ void add_rows(int term, const Reader& in, const WarpTokens<true, kColumns>& tokens,
                                           const float* sums) {
    using Quad = ReduceScatter<2, 4, 2>;
    float of_rows[2] = {sums[0], sums[1]};
    Quad::sum(of_rows);
    pending_[term].add(Function::sum_of(term, in, tokens.of_row(lane_index() / 4 + 8 * Quad::first())), of_rows[0]);
  }

  template <int kColumns>
  __device__ __forceinline__ void add_columns(int term, const Reader& in, const WarpTokens<true, kColumns>& tokens,
                                              const float* sums) {
    using Rows = ReduceScatter<4, 32, kColumns / 4>;
    float of_columns[kColumns / 4];
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) of_columns[i] = sums[i];
    Rows::sum(of_columns);
#pragma unroll
    for (int i = 0; i < Rows::kEach; ++i) {
      const int at = Rows::first() + i;
      pending_[term].add(Function::sum_of(term, in, tokens.of_column(at / 2 * 8 + fragment_column() + at % 2)),
                         of_columns[i]);
    }
  }

  /// Each column of a square is turned up by its number, so that a diagonal lies in one row, and so in one quad. What
  /// passes the top belongs to a diagonal of the next square.
  template <int kColumns>
  __device__ __forceinline__ void add_diagonals(int term, const Reader& in, const WarpTokens<true, kColumns>& tokens,
                                                const float* sums) {
    constexpr int kSquares = kColumns / 8 + 1;
    using Quad = ReduceScatter<1, 4, kSquares + 3>;
    const int row = lane_index() / 4;
    float of_squares[kSquares + 3] = {};
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const int from = row + fragment_column() + odd;
      float before = 0;
#pragma unroll
      for (int square = 0; square <= kSquares; ++square) {
        const float own = square < kSquares ? of_lane(sums[2 * square + odd], from % 8 * 4 + lane_index() % 4) : 0;
        const float taken = from < 8 ? own : before;
        of_squares[square] = odd == 0 ? taken : of_squares[square] + taken;
        before = own;
      }
    }
    Quad::sum(of_squares);
#pragma unroll
    for (int i = 0; i < Quad::kEach; ++i) {
      pending_[term].add(Function::sum_of(term, in, tokens.of_diagonal(8 * (Quad::first() + i) + 7 - row)),
                         of_squares[i]);
    }
  }

  PendingSum pending_[Function::term_count + 1];
};

}  // namespace cubind::attention
