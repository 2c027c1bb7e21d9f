// What the code that printer.cpp writes is made of.
#pragma once

#include "cubind/ops/attention/shared/function/scalar.cuh"
#include "cubind/ops/attention/sparse/function/params.cuh"

namespace cubind::attention {

/// Only for a kernel that was compiled with a function.
__device__ __forceinline__ const FunctionParams& function_of(const Params& params) {
  return static_cast<const ParamsWithFunction&>(params).function;
}

__device__ __forceinline__ float widen(Bf16 stored) { return Bf16::unpack(stored.bits).x; }
__device__ __forceinline__ float widen(Fp16 stored) { return Fp16::unpack(stored.bits).x; }
__device__ __forceinline__ float widen(float stored) { return stored; }
__device__ __forceinline__ long widen(long long stored) { return stored; }
template <class Integer>
__device__ __forceinline__ int widen(Integer stored) {
  return static_cast<int>(stored);
}

template <class Stored>
__device__ __forceinline__ Stored read_only(const Stored* from) {
  if constexpr (requires { Stored::kIsBf16; }) {
    return {__ldg(&from->bits)};
  } else {
    return __ldg(from);
  }
}

/// A function's view of one head of one batch entry.
struct Reader {
  const Params& params;
  int entry;  ///< Of the whole batch, vmap's dimensions included.
  int head;

  __device__ __forceinline__ int batch() const { return params.batch_rank == 1 ? entry : entry % own_batch(); }
  __device__ __forceinline__ float score_factor() const { return function_of(params).score_factor; }
  __device__ __forceinline__ int size(int array, int axis) const { return of(array).sizes[axis]; }
  __device__ __forceinline__ int entry_of(int array) const {
    return params.batch_rank == 1 ? 0 : params.entry_of(of(array), entry);
  }

  template <class Stored>
  __device__ __forceinline__ auto load(int array, int64_t offset) const {
    return widen(read_only(static_cast<const Stored*>(of(array).data) + entry_of(array) * of(array).elements + offset));
  }
  __device__ __forceinline__ float* sum(int array, int64_t offset) const {
    return of(array).sums + (params.batch_rank == 1 ? 0 : entry / own_batch()) * of(array).elements + offset;
  }

 private:
  __device__ __forceinline__ const FunctionArray& of(int array) const { return function_of(params).arrays[array]; }
  __device__ __forceinline__ uint32_t own_batch() const { return params.batch_sizes[params.batch_rank - 1]; }
};

template <class Value>
__device__ __forceinline__ Value of_lane(Value own, int lane) {
  return __shfl_sync(kWholeWarp, own, lane);
}

/// abs(x) <= limit, for a limit from 0 up and an x whose abs does not overflow.
__device__ __forceinline__ bool is_within(int x, int limit) { return static_cast<uint32_t>(x) + limit <= 2u * limit; }

__device__ __forceinline__ void add_float_if(bool wanted, float* to, float value) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted red.global.add.f32 [%0], %1;}" ::"l"(to),
               "f"(value), "r"(static_cast<int>(wanted)));
}

/// For what depends on the score, which is rounded anyway.
namespace approximate {
__device__ __forceinline__ float exp2_(float x) { return fast_exp2(x); }
__device__ __forceinline__ float exp_(float x) { return fast_exp2(x * kLog2E); }
__device__ __forceinline__ float log2_(float x) { return __log2f(x); }
__device__ __forceinline__ float log_(float x) { return __logf(x); }
__device__ __forceinline__ float tanh_(float x) { return fast_tanh(x); }
__device__ __forceinline__ float sigmoid_(float x) { return fast_reciprocal(1 + exp_(-x)); }
__device__ __forceinline__ float div_(float x, float y) { return x * fast_reciprocal(y); }
}  // namespace approximate

/// What the place that a gradient goes to depends on, besides the head.
enum class Along { kNothing, kQuery, kKey, kDiagonal };

/// A load whose gradient is summed on the chip.
struct GradientTerm {
  Along along;
  bool has_slope;  ///< Otherwise it is added to the logit as it is.
};

/// What a program finds for one query and key.
template <int kTerms>
struct Outcome {
  float logit;  ///< In base 2.
  float slope;  ///< Of the logit in base e, by the score.
  bool holds;
  float slopes[kTerms + 1];  ///< By each GradientTerm's load.
};

/// The values of one label that a program's other nodes read.
struct NoValues {
  /// True if it pays that one lane finds them for all.
  static constexpr bool is_shared = false;
  /// True if they are linear in the position. `ahead(head, count)` then gives those of a later one.
  static constexpr bool is_linear = false;

  template <class... Any>
  static __device__ __forceinline__ NoValues at(const Any&...) {
    return {};
  }
};

/// A printed program derives from it, and hides what it has.
struct NoProgram {
  static constexpr bool exists = false;
  /// Too long to repeat for each of a thread's scores.
  static constexpr bool is_long = false;
  static constexpr bool reads_staged = false;
  using OfHead = NoValues;
  using OfQuery = NoValues;
  using OfKey = NoValues;
  using OfDiagonal = NoValues;

  template <class... Any>
  static __device__ __forceinline__ void of_pair(const Any&...) {}
};

/// Likewise for generated::Function.
struct NoFunction {
  static constexpr bool exists = false;
  using KernelParams = Params;

  using Score = NoProgram;     ///< Gives `logit`, and `slope` in the backward pass.
  using Visible = NoProgram;   ///< Gives `holds`.
  using Kept = NoProgram;      ///< Gives `holds`.
  using Gradient = NoProgram;  ///< Gives `slopes`, and what Score does if `recomputes`.
  /// Adds the gradients of the other loads, score by score. It is given the logit's gradient as `staged`.
  using Scatter = NoProgram;

  static constexpr bool has_slope = false;
  /// The backward pass keeps the score, and finds the weight twice, since its gradients need more than one number.
  static constexpr bool recomputes = false;
  static constexpr bool has_whole_blocks = false;
  static constexpr bool has_max_logit = false;
  /// No tile of keys starts with padding.
  static constexpr bool has_aligned_keys = false;
  /// None does but the last.
  static constexpr bool has_fixed_padding = false;

  static constexpr int term_count = 0;
  static __device__ constexpr GradientTerm term(int) { return {}; }
  /// Where a term's sum for this query, key or diagonal goes.
  static __device__ __forceinline__ float* sum_of(int /*term*/, const Reader&, int /*at*/) { return nullptr; }

  /// The type of the array that comes through shared memory, and which of its matrices a head reads.
  using Staged = float;
  static __device__ __forceinline__ int staged_matrix(const Reader&) { return 0; }
};

}  // namespace cubind::attention
