// What a function does to a warp's scores and weights in the forward pass, and what its mask does in both.
#pragma once

#include "cubind/ops/attention/sparse/function/terms.cuh"

namespace cubind::attention {

inline constexpr bool kHasScoreFunction = Function::Score::exists;
inline constexpr bool kHasMaskFunction = Function::Visible::exists;
inline constexpr bool kHasDropout = Function::Kept::exists;

/// A tile that the fixed rules leave whole is partial all the same, unless the mask's lists vouch for its block.
__device__ __forceinline__ Coverage with_mask_function(const Params& params, Coverage covered, int batch, int head,
                                                       int first_query, int block) {
  if (!kHasMaskFunction || covered != kWhole) return covered;
  if (!Function::has_whole_blocks) return kPartial;
  const int q_blocks = ceil_div(params.q_len, params.block);
  const int64_t words = ceil_div(params.kv_blocks, 32);
  const int row = head / params.heads_per_mask * q_blocks + first_query / params.block;
  const uint32_t* bits = params.data_of(function_of(params).whole_blocks, batch, params.mask_heads * q_blocks * words);
  return (__ldg(bits + row * words + block / 32) >> block % 32 & 1) != 0 ? kWhole : kPartial;
}

/// False if only the mask function can have made a tile partial.
__device__ __forceinline__ bool rules_may_hide(const Params& params, int pad) {
  return !kHasMaskFunction || params.rule.has_left || params.rule.has_right || params.has_segments || pad > 0;
}

template <bool kRowsAreKeys, int kColumns, class Staged = NothingStaged>
__device__ __forceinline__ void hide_by_function(const Params& params, const WarpPlace& place, float* scores,
                                                 const Staged& staged = {}) {
  if constexpr (kHasMaskFunction) {
    Terms<Function::Visible, kRowsAreKeys, kColumns>(params, place)
        .for_each(params, nullptr, staged,
                  [&](int i, const PairOutcome& outcome) { scores[i] = outcome.holds ? scores[i] : -infinity(); });
  }
}

/// For one step of a warp whose rows are queries. Make it before the wait for the scores.
template <int kColumns>
class StepFunction {
 public:
  StepFunction() = default;
  __device__ __forceinline__ StepFunction(const Params& params, const WarpPlace& place)
      : score_(params, place), kept_(params, place) {}

  /// Turns what Rule::score gave into logits.
  template <class Staged = NothingStaged>
  __device__ __forceinline__ void modify(const Params& params, float* scores, const Staged& staged = {}) const {
    if constexpr (kHasScoreFunction) {
      score_.for_each(params, scores, staged, [&](int i, const PairOutcome& outcome) { scores[i] = outcome.logit; });
    }
  }

  __device__ __forceinline__ void drop(const Params& params, uint32_t* pairs) const {
    if constexpr (kHasDropout) {
      kept_.for_each(params, nullptr, NothingStaged(), [&](int i, const PairOutcome& outcome) {
        if (!outcome.holds) pairs[i / 2] &= i % 2 == 0 ? 0xFFFF0000 : 0xFFFF;
      });
    }
  }

 private:
  Terms<Function::Score, false, kColumns> score_;
  Terms<Function::Kept, false, kColumns> kept_;
};

/// For the sums that the kept weights went into, once they are complete.
template <int kCount>
__device__ __forceinline__ void make_up_for_dropout(const Params& params, float (&sums)[kCount]) {
  if constexpr (kHasDropout) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] *= function_of(params).kept_scale;
  }
}

/// The largest visible score of each of this thread's two rows, for max_logit.
class LargestScores {
 public:
  template <int kCount>
  __device__ __forceinline__ void watch(const float (&scores)[kCount]) {
    if constexpr (Function::has_max_logit) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) largest_[i / 2 % 2] = fmaxf(largest_[i / 2 % 2], scores[i]);
    }
  }

  /// Starts afresh afterwards. Of `place` it does not read the key.
  __device__ __forceinline__ void report(const Params& params, const WarpPlace& place) {
    if constexpr (Function::has_max_logit) {
      float largest = -infinity();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (place.query + lane_index() / 4 + 8 * half < params.q_len) largest = fmaxf(largest, largest_[half]);
        largest_[half] = -infinity();
      }
      largest = max_of_lanes<32>(largest) * params.rule.exp2_scale * kLn2;
      if (lane_index() == 0 && largest > -infinity()) {
        // Positive floats are ordered as their bits are, and negative ones the other way round.
        int* to = reinterpret_cast<int*>(function_of(params).max_logit) + place.batch * params.heads + place.head;
        if (__float_as_int(largest) >= 0) {
          atomicMax(to, __float_as_int(largest));
        } else {
          atomicMin(reinterpret_cast<uint32_t*>(to), __float_as_uint(largest));
        }
      }
      __syncwarp();
    }
  }

 private:
  float largest_[2] = {-infinity(), -infinity()};
};

}  // namespace cubind::attention
