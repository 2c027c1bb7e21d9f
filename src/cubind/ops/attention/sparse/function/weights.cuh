// A function in the backward pass, in two halves that different warps may take. The first turns scores into weights,
// and leaves one number of each for the second, which makes the scores' gradients.
//
// That number is the slope of the weight by the score, negated if dropout has cleared the weight. Where that does not
// say enough, it is the score itself.
#pragma once

#include "cubind/ops/attention/sparse/function/gradient_sums.cuh"
#include "cubind/ops/attention/sparse/function/scores.cuh"

namespace cubind::attention {

/// Otherwise what is below comes to the plain arithmetic.
inline constexpr bool kWeighsByFunction = kHasScoreFunction || kHasDropout;

/// `score` is -inf if it is hidden. Saturating clears the NaN that a function may give there, or for a query that is
/// padding. It also bounds the weights of a row whose logits are so large that its lse was rounded by much.
__device__ __forceinline__ float weight_of(const Params& params, float score, const PairOutcome& outcome, float lse) {
  if (!kHasScoreFunction) return fast_exp2(fmaf(score, params.rule.exp2_scale, -lse));
  const float weight = __saturatef(fast_exp2(outcome.logit - lse));
  return Function::has_slope && score == -infinity() ? 0 : weight;
}

/// A function's slope may be NaN where the value is 0.
__device__ __forceinline__ float times_slope(float value, bool has_slope, float slope) {
  return has_slope && value != 0 ? value * slope : value;
}

/// The first half. Make it before the wait for the scores.
template <bool kRowsAreKeys, int kColumns>
class Weigher {
 public:
  Weigher() = default;
  __device__ __forceinline__ Weigher(const Params& params, const WarpPlace& place)
      : score_(params, place), kept_(params, place) {}

  /// `scores` come from Rule::score, with the hidden ones -inf. `weights` lack dropout's factor. `lse(i)` is a score's.
  template <class Lse, class Staged = NothingStaged>
  __device__ __forceinline__ void weigh(const Params& params, float* scores, float* weights, const Lse& lse,
                                        const Staged& staged = {}) const {
    score_.for_each(params, scores, staged, [&](int i, const PairOutcome& outcome) {
      weights[i] = weight_of(params, scores[i], outcome, lse(i));
      if (Function::recomputes) return;
      scores[i] = times_slope(weights[i], Function::has_slope, outcome.slope) * params.rule.slope(scores[i]);
    });
    if constexpr (kHasDropout) {
      kept_.for_each(params, nullptr, NothingStaged(), [&](int i, const PairOutcome& outcome) {
        if (!Function::recomputes) scores[i] = outcome.holds ? scores[i] : -scores[i];
        // Derived from what is kept anyway, a weight needs no register until it is packed.
        const bool is_derived = !Function::recomputes && !params.rule.has_slope();
        weights[i] = is_derived ? fmaxf(scores[i], 0) : (outcome.holds ? weights[i] : 0);
      });
    }
  }

 private:
  Terms<Function::Score, kRowsAreKeys, kColumns> score_;
  Terms<Function::Kept, kRowsAreKeys, kColumns> kept_;
};

/// The first half for a kernel that holds queries, and so has no use for the weights.
template <int kColumns, class Lse>
__device__ __forceinline__ void find_slopes(const Params& params, const WarpPlace& place, float* scores,
                                            const Lse& lse) {
  float weights[kColumns / 2];
  Weigher<false, kColumns>(params, place).weigh(params, scores, weights, lse);
}

template <int kTerm = 0, int kColumns>
__device__ __forceinline__ void add_to_terms(StepSums<kColumns>& sums, int i, const PairOutcome& outcome,
                                             float d_logit) {
  if constexpr (kTerm < Function::term_count) {
    constexpr bool kHasSlope = Function::term(kTerm).has_slope;
    sums.template add<kTerm>(i, times_slope(d_logit, kHasSlope, outcome.slopes[kTerm]));
    add_to_terms<kTerm + 1>(sums, i, outcome, d_logit);
  }
}

/// The second half. `values` come as d_out.v, with kLessDelta less delta, and go as the scores' gradients. With
/// kRowsAreKeys and `counts`, the arrays' gradients are found too, and the caller passes the result on to GradientSums.
template <bool kRowsAreKeys, int kColumns, bool kLessDelta = false, class Lse, class MinusDelta>
__device__ __forceinline__ StepSums<kColumns> find_d_scores(const Params& params, const WarpPlace& place,
                                                            const float* left, float* values, const Lse& lse,
                                                            const MinusDelta& minus_delta, bool counts = true) {
  static_assert(!kLessDelta || !kHasDropout);
  constexpr int kCount = kColumns / 2;
#pragma unroll
  for (int i = 0; i < kCount && !kLessDelta && !kHasDropout; ++i) values[i] += minus_delta(i);
  if constexpr (Function::recomputes && kHasDropout) {
    Terms<Function::Kept, kRowsAreKeys, kColumns>(params, place)
        .for_each(params, nullptr, NothingStaged(), [&](int i, const PairOutcome& outcome) {
          values[i] = outcome.holds ? fmaf(values[i], function_of(params).kept_scale, minus_delta(i)) : minus_delta(i);
        });
  } else if constexpr (!Function::recomputes) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = kHasDropout ? fmaf(fmaxf(left[i], 0) * values[i], function_of(params).kept_scale,
                                     fabsf(left[i]) * minus_delta(i))
                              : left[i] * values[i];
    }
  }
  float d_logits[kCount];
#pragma unroll
  for (int i = 0; i < kCount; ++i) d_logits[i] = values[i];
  StepSums<kColumns> sums;
  if constexpr (Function::recomputes || (kRowsAreKeys && Function::term_count > 0)) {
    Terms<Function::Gradient, kRowsAreKeys, kColumns>(params, place)
        .for_each(params, left, NothingStaged(), [&](int i, const PairOutcome& outcome) {
          if (Function::recomputes) {
            d_logits[i] *= weight_of(params, left[i], outcome, lse(i));
            values[i] = times_slope(d_logits[i], Function::has_slope, outcome.slope) * params.rule.slope(left[i]);
          }
          if constexpr (kRowsAreKeys) add_to_terms(sums, i, outcome, d_logits[i]);
        });
  }
  if constexpr (kRowsAreKeys && Function::Scatter::exists) {
    Terms<Function::Scatter, true, kColumns>(params, place)
        .for_each(params, left, [&](int i) { return counts ? d_logits[i] : 0; }, [](int, const PairOutcome&) {});
  }
  return sums;
}

}  // namespace cubind::attention
