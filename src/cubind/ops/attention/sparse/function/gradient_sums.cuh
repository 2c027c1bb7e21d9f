// The gradients of a function's arrays. A warp whose rows are keys adds up all that goes to one place, by what that
// place depends on, before an atomic addition takes it there.
#pragma once

#include "cubind/device/reduce_scatter.cuh"
#include "cubind/ops/attention/sparse/function/terms.cuh"

namespace cubind::attention {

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
  template <int kTerm>
  __device__ __forceinline__ void add(int i, float value) {
    const int group = i / 4;
    const int half = i / 2 % 2;
    const int odd = i % 2;
    constexpr Along kAlong = Function::term(kTerm).along;
    float* sums = of_term[kTerm];
    if constexpr (kAlong == Along::kNothing) add_to(sums[0], value, i == 0);
    if constexpr (kAlong == Along::kKey) add_to(sums[half], value, group == 0 && odd == 0);
    if constexpr (kAlong == Along::kQuery) add_to(sums[2 * group + odd], value, half == 0);
    if constexpr (kAlong == Along::kDiagonal)
      add_to(sums[2 * (group + 1 - half) + odd], value, half == 0 || group == 0);
  }

  static __device__ __forceinline__ void add_to(float& sum, float value, bool is_first) {
    sum = is_first ? value : sum + value;
  }
};

/// It lives as long as the warp, which calls `flush` at its end.
class GradientSums {
 public:
  template <int kTerm = 0, int kColumns>
  __device__ __forceinline__ void add(const Params& params, const WarpPlace& place, const StepSums<kColumns>& step) {
    if constexpr (kTerm < Function::term_count) {
      const Reader in = {params, place.batch, place.head};
      const WarpTokens<true, kColumns> tokens(place);
      const float* sums = step.of_term[kTerm];
      constexpr Along kAlong = Function::term(kTerm).along;
      if constexpr (kAlong == Along::kNothing) pending_[kTerm].add(Function::sum_of(kTerm, in, 0), sums[0]);
      if constexpr (kAlong == Along::kKey) add_rows(kTerm, in, tokens, sums);
      if constexpr (kAlong == Along::kQuery) add_columns(kTerm, in, tokens, sums);
      if constexpr (kAlong == Along::kDiagonal) add_diagonals(kTerm, in, tokens, sums);
      add<kTerm + 1>(params, place, step);
    }
  }

  __device__ __forceinline__ void flush() const {
#pragma unroll
    for (int term = 0; term < Function::term_count; ++term) pending_[term].flush();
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
