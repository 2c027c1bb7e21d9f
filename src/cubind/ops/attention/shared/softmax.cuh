// Masking and online softmax, on scores that are laid out as device/fragment.cuh says.
#pragma once

#include "cubind/device/fragment.cuh"
#include "cubind/ops/attention/shared/merge.cuh"
#include "cubind/ops/attention/shared/rule.cuh"

namespace cubind::attention {

/// A bit for each of this thread's scores, in each of its two rows.
struct ScoreBits {
  uint32_t of_row[2];
};

/// Those of this thread's scores in a row that lie before a column, which may be outside the tile.
__device__ __forceinline__ uint32_t bits_before(int column) {
  const uint32_t ahead = max(column - fragment_column(), 0);
  return __funnelshift_lc(~0u, 0, ahead / 8 * 2 + min(ahead % 8, 2));
}

/// Sets to -inf the scores outside the columns that `visible(row)` gives, for this thread's rows `row` and `row + 8`.
/// Without kHasEnd, those columns reach to the end of the tile. One instruction turns seven bits into predicates, so
/// this costs little more than the selection.
template <int kColumns, bool kHasEnd = true, class Visible>
__device__ __forceinline__ void hide_scores(float* scores, int row, const ScoreBits& also_hidden, Visible visible) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Span span = visible(row + 8 * half);
    const uint32_t hidden = also_hidden.of_row[half] | bits_before(span.begin) | (kHasEnd ? ~bits_before(span.end) : 0);
#pragma unroll
    for (int bit = 0; bit < kColumns / 4; ++bit) {
      if ((hidden & 1u << bit) != 0) scores[bit / 2 * 4 + 2 * half + bit % 2] = -infinity();
    }
  }
}

/// Leaves one of this thread's two rows as Partials, for a merge. The sums are those of the features from `first`.
template <int kCount>
__device__ __forceinline__ void store_partial_row(float4* to_sums, float2& to_weight, int v_dim, float2 weight,
                                                  const float (&sums)[kCount], int half, int first) {
  float2* pairs = reinterpret_cast<float2*>(to_sums) + (first + fragment_column()) / 2;
#pragma unroll
  for (int j = 0; j < kCount / 4; ++j) {
    if (first + 8 * j < v_dim) pairs[4 * j] = {sums[4 * j + 2 * half], sums[4 * j + 2 * half + 1]};
  }
  if (first + fragment_column() == 0) to_weight = weight;
}

/// The running softmax of this thread's two rows. The reference that is subtracted from the scores follows their
/// maximum only when that outgrows it by kSlack, so most steps rescale nothing.
class Softmax {
 public:
  /// Takes in the maximum of the scores. True if the sums so far must be rescaled, in the whole warp alike.
  /// Passing them as `out` does that at once, which spares the factors' registers.
  template <int kCount, class... Out>
  __device__ __forceinline__ bool follow(const float (&scores)[kCount], float exp2_scale, Out&... out) {
    float highest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half];
      float odd = scores[2 * half + 1];
#pragma unroll
      for (int at = 4 + 2 * half; at < kCount; at += 4) {
        even = fmaxf(even, scores[at]);
        odd = fmaxf(odd, scores[at + 1]);
      }
      highest[half] = fmaxf(even, odd) * exp2_scale;
    }
    const bool outgrown =
        __any_sync(kWholeWarp, highest[0] > reference_[0] + kSlack || highest[1] > reference_[1] + kSlack);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float reference = fmaxf(reference_[half], max_of_lanes<4>(highest[half]));
        factor_[half] = fast_exp2(reference_[half] - reference);
        reference_[half] = reference;
        total_[half] *= factor_[half];
      }
      (rescale(out), ...);
    }
    return outgrown;
  }

  /// Turns scores into weights.
  template <int kCount>
  __device__ __forceinline__ void weigh(float (&scores)[kCount], float exp2_scale) {
    float sums[4] = {total_[0], 0, total_[1], 0};
#pragma unroll
    for (int at = 0; at < kCount; ++at) {
      scores[at] = fast_exp2(fmaf(scores[at], exp2_scale, -reference_[at / 2 % 2]));
      sums[at % 4] = at == 1 || at == 3 ? scores[at] : sums[at % 4] + scores[at];
    }
    total_[0] = sums[0] + sums[1];
    total_[1] = sums[2] + sums[3];
  }

  /// `follow`, `weigh` and `pack_fragment` in one, for steps after the first. It keeps the reference without looking at
  /// the maximum, and starts again only if the sum of the weights shows that a score has outgrown it. True if
  /// it had to.
  template <class Element, int kCount, class Out>
  __device__ __forceinline__ bool weigh_on_trust(float (&scores)[kCount], float exp2_scale,
                                                 uint32_t (&weights)[kCount / 2], Out& out) {
    float sums[4];
#pragma unroll
    for (int at = 0; at < kCount; at += 2) {
      const float even = fast_exp2(fmaf(scores[at], exp2_scale, -reference_[at / 2 % 2]));
      const float odd = fast_exp2(fmaf(scores[at + 1], exp2_scale, -reference_[at / 2 % 2]));
      sums[at % 4] = at < 4 ? even : sums[at % 4] + even;
      sums[at % 4 + 1] = at < 4 ? odd : sums[at % 4 + 1] + odd;
      weights[at / 2] = Element::pack(even, odd);
    }
    const float of_row[2] = {sums[0] + sums[1], sums[2] + sums[3]};
    if (__builtin_expect(__all_sync(kWholeWarp, of_row[0] <= kLargestSum && of_row[1] <= kLargestSum), 1)) {
      total_[0] += of_row[0];
      total_[1] += of_row[1];
      return false;
    }
    follow(scores, exp2_scale, out);
    weigh(scores, exp2_scale);
    pack_fragment<Element>(weights, scores);
    return true;
  }

  template <int kCount>
  __device__ __forceinline__ void rescale(float (&out)[kCount]) const {
#pragma unroll
    for (int at = 0; at < kCount; ++at) out[at] *= factor_[at / 2 % 2];
  }

  /// For warpgroups that take turns at one softmax, and each keep some columns of its sums.
  __device__ __forceinline__ float4 state() const { return {reference_[0], reference_[1], total_[0], total_[1]}; }
  template <int kCount>
  __device__ __forceinline__ void resume(float4 state, float (&out)[kCount]) {
    if (__any_sync(kWholeWarp, state.x != reference_[0] || state.y != reference_[1])) {
      factor_[0] = fast_exp2(reference_[0] - state.x);
      factor_[1] = fast_exp2(reference_[1] - state.y);
      rescale(out);
    }
    reference_[0] = state.x, reference_[1] = state.y, total_[0] = state.z, total_[1] = state.w;
  }

  /// For keep_before_wait.
  __device__ __forceinline__ float witness() const { return total_[0] + total_[1]; }

  /// That of a Partial. The four lanes of a row call it together.
  __device__ __forceinline__ float2 weight(int half) const { return {reference_[half], sum_of_lanes<4>(total_[half])}; }

 private:
  /// In base 2. Weights stay below 2^kSlack, which fp16 holds.
  static constexpr float kSlack = 6;
  /// Of a thread's weights in one row and step. Above it, one of them is above 2^kSlack. fp16 holds this too.
  static constexpr float kLargestSum = 2048;

  float reference_[2] = {kLowestLogit, kLowestLogit};
  float total_[2] = {0, 0};  ///< This thread's share.
  float factor_[2];
};

}  // namespace cubind::attention
