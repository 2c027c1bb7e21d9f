// Runs one of a function's programs over a warp's 16 rows of scores, which lie as device/fragment.cuh says.
//
// What depends only on the head, the query, the key or the diagonal is found once. Where that is costly for columns or
// diagonals, each lane finds a few, and shuffles deal them out.
#pragma once

#include "cubind/device/fragment.cuh"
#include "cubind/ops/attention/sparse/function/nodes.cuh"

/// For a lambda that a function may make so large that NVRTC would call it, with all its captures on the stack.
#define CUBIND_INLINED __attribute__((always_inline))

namespace cubind::generated {
struct Function;
}

namespace cubind::attention {

template <class Printed>
struct PrintedOrNone : NoFunction {};
template <class Printed>
  requires requires { sizeof(Printed); }
struct PrintedOrNone<Printed> : Printed {};

using Function = PrintedOrNone<generated::Function>;
using KernelParams = Function::KernelParams;
using PairOutcome = Outcome<Function::term_count>;

/// Of the warp's row 0 and column 0. Its rows are 16 tokens in a row, of one head.
struct WarpPlace {
  int batch, head, query, key;
};

/// The calling warp's first row in its warpgroup's 64.
__device__ __forceinline__ int warp_row() { return threadIdx.x / 32 % 4 * 16; }

/// In place of an array in shared memory.
struct NothingStaged {
  __device__ __forceinline__ float operator()(int /*score*/) const { return 0; }
};

template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};
template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

/// The tokens of a warp's rows and columns.
template <bool kRowsAreKeys, int kColumns>
class WarpTokens {
 public:
  WarpTokens() = default;
  /// The masks change nothing, but tell the compiler which bits are 0. It then folds divisions by powers of two.
  __device__ __forceinline__ explicit WarpTokens(const WarpPlace& place)
      : query_(place.query & (kPastEveryToken * 2 - (kRowsAreKeys ? kColumns : 16))),
        key_(Function::has_aligned_keys ? place.key & (kPastEveryToken * 2 - (kRowsAreKeys ? 16 : kColumns))
                                        : place.key) {}

  __device__ __forceinline__ int of_row(int row) const { return kRowsAreKeys ? key_at(row) : query_ | row; }
  __device__ __forceinline__ int of_column(int column) const { return kRowsAreKeys ? query_ | column : key_at(column); }
  /// Diagonal 0 is that of the last row's first column, and the next ones lie to its right.
  __device__ __forceinline__ int of_diagonal(int diagonal) const {
    return query_ - key_ + (kRowsAreKeys ? diagonal - 15 : 15 - diagonal);
  }

 private:
  __device__ __forceinline__ int key_at(int at) const { return Function::has_aligned_keys ? key_ | at : key_ + at; }

  int query_, key_;
};

template <class Program, bool kRowsAreKeys, int kColumns>
class Terms {
 public:
  Terms() = default;
  /// Starts the loads, so it belongs before the wait for the scores.
  __device__ __forceinline__ Terms(const Params& params, const WarpPlace& place)
      : batch_(place.batch), head_(place.head), tokens_(place) {
    const Reader in = {params, batch_, head_};
    of_head_ = Program::OfHead::at(in);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      of_rows_[half] = OfRow::at(in, of_head_, tokens_.of_row(lane_index() / 4 + 8 * half));
    }
    if constexpr (OfColumn::is_linear)
      of_columns_[0] = OfColumn::at(in, of_head_, tokens_.of_column(fragment_column()));
    if constexpr (OfDiagonal::is_linear)
      of_diagonals_[0] = OfDiagonal::at(in, of_head_, tokens_.of_diagonal(first_diagonal()));
#pragma unroll
    for (int i = 0; i < ceil_div(kColumns, 32) && OfColumn::is_shared; ++i) {
      of_columns_[i] = OfColumn::at(in, of_head_, tokens_.of_column(32 * i + lane_index()));
    }
#pragma unroll
    for (int i = 0; i < kDiagonalRounds && OfDiagonal::is_shared; ++i) {
      of_diagonals_[i] = OfDiagonal::at(in, of_head_, tokens_.of_diagonal(24 * i + lane_index()));
    }
  }

  /// Calls `visit(i, outcome)` for each of this thread's scores. `staged(i)` is its element of the staged array.
  template <class Staged, class Visit>
  __device__ __forceinline__ void for_each(const Params& params, const float* scores, const Staged& staged,
                                           const Visit& visit) const {
    if constexpr (Program::is_long) {
      // A rolled loop puts what it indexes on the stack, so it gets copies.
      const Terms copy = *this;
      float own_scores[kCount];
      decltype(staged(0)) own_staged[kCount];
      PairOutcome outcomes[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        own_scores[i] = scores == nullptr ? 0 : scores[i];
        if constexpr (Program::reads_staged) own_staged[i] = staged(i);
      }
#pragma unroll 1
      for (int i = 0; i < kCount; ++i) {
        const Reader in = {params, batch_, head_};
        copy.find(in, i / 2 % 2, copy.column(in, i / 4, i % 2), copy.diagonal(in, i / 4 + 1 - i / 2 % 2, i % 2),
                  own_scores[i], Program::reads_staged ? own_staged[i] : 0, outcomes[i]);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(i, outcomes[i]);
    } else {
      const Reader in = {params, batch_, head_};
      OfDiagonal lower[2] = {diagonal(in, 0, 0), diagonal(in, 0, 1)};
#pragma unroll
      for (int pair = 0; pair < kCount / 2; ++pair) {
        const int group = pair / 2;
        const int odd = pair % 2;
        const OfColumn of_column = column(in, group, odd);
        const OfDiagonal upper = diagonal(in, group + 1, odd);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const int i = 4 * group + 2 * half + odd;
          PairOutcome outcome;
          find(in, half, of_column, half == 0 ? upper : lower[odd], scores == nullptr ? 0 : scores[i],
               Program::reads_staged ? staged(i) : 0, outcome);
          visit(i, outcome);
        }
        lower[odd] = upper;
      }
    }
  }

 private:
  using OfRow = typename Either<kRowsAreKeys, typename Program::OfKey, typename Program::OfQuery>::Type;
  using OfColumn = typename Either<kRowsAreKeys, typename Program::OfQuery, typename Program::OfKey>::Type;
  using OfDiagonal = typename Program::OfDiagonal;

  static constexpr int kCount = kColumns / 2;
  /// A square of 8 by 8 has 15 diagonals, so 32 lanes hold those of three in a row.
  static constexpr int kDiagonalRounds = kColumns / 24 + 1;

  __device__ __forceinline__ OfColumn column(const Reader& in, int group, int odd) const {
    if constexpr (OfColumn::is_shared) {
      return of_columns_[group / 4].of_lane(group % 4 * 8 + fragment_column() + odd);
    } else if constexpr (OfColumn::is_linear) {
      return of_columns_[0].ahead(of_head_, 8 * group + odd);
    } else {
      return OfColumn::at(in, of_head_, tokens_.of_column(8 * group + fragment_column() + odd));
    }
  }

  static __device__ __forceinline__ int first_diagonal() { return fragment_column() + 7 - lane_index() / 4; }

  /// Of the lower row in the square `group`, and so of the upper row in the square before.
  __device__ __forceinline__ OfDiagonal diagonal(const Reader& in, int group, int odd) const {
    const int own = first_diagonal() + odd;
    if constexpr (OfDiagonal::is_shared) {
      return of_diagonals_[group / 3].of_lane(group % 3 * 8 + own);
    } else if constexpr (OfDiagonal::is_linear) {
      return of_diagonals_[0].ahead(of_head_, (8 * group + odd) * (kRowsAreKeys ? 1 : -1));
    } else {
      return OfDiagonal::at(in, of_head_, tokens_.of_diagonal(8 * group + own));
    }
  }

  template <class Value>
  __device__ __forceinline__ void find(const Reader& in, int half, const OfColumn& of_column,
                                       const OfDiagonal& of_diagonal, float score, Value staged,
                                       PairOutcome& outcome) const {
    if constexpr (kRowsAreKeys) {
      Program::of_pair(in, of_head_, of_column, of_rows_[half], of_diagonal, score, staged, outcome);
    } else {
      Program::of_pair(in, of_head_, of_rows_[half], of_column, of_diagonal, score, staged, outcome);
    }
  }

  int batch_, head_;
  WarpTokens<kRowsAreKeys, kColumns> tokens_;
  typename Program::OfHead of_head_;
  OfRow of_rows_[2];
  OfColumn of_columns_[ceil_div(kColumns, 32)];
  OfDiagonal of_diagonals_[kDiagonalRounds];
};

}  // namespace cubind::attention
