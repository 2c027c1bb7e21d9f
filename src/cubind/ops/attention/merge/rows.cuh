// Merges a row of attention's results, and gives its gradients. The CPU backend and the kernels both run this.
#pragma once

#include "cubind/ops/attention/shared/any_type.cuh"

#ifndef __CUDACC__
#include <cmath>
#endif

namespace cubind::attention::merging {

inline constexpr int kThreads = 256;
/// So many lanes share a row.
inline constexpr int kRowLanes = 8;

/// Parts that are stacked on a first axis, or their gradients.
struct Stack {
  AnyArray outs;
  float* lses;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
struct Params {
  Stack stacks[2];
  int parts[2];
  Stack whole;  ///< The result, or in the backward pass its cotangents.
  Stack gradients[2];
  long long rows;  ///< Of one part, in one entry of vmap.
  long long all_rows;
  unsigned heads, q_len;  ///< `heads` is 1 if the rows of out are in the order of lse.
  int dim;
};
// NOLINTEND(modernize-avoid-c-arrays)

/// A row is one query of one head.
class Row {
 public:
  CUBIND_HOST_DEVICE Row(const Params& params, long long index) : params_(params), entry_(index / params.rows) {
    out_row_ = index - entry_ * params.rows;
    const auto within = static_cast<unsigned>(out_row_ % (static_cast<long long>(params.heads) * params.q_len));
    lse_row_ = out_row_ - within + (within % params.heads * params.q_len + within / params.heads);
    for (int part = 0; part < count(); ++part) top_ = fmaxf(top_, lse_of(part));
    for (int part = 0; part < count(); ++part) total_ += exponential(part);
  }

  /// A lane takes the runs `lane`, `lane + lanes` and so on.
  template <int kCount>
  CUBIND_HOST_DEVICE void merge(int lane, int lanes) const {
    for (int column = lane * kCount; column < params_.dim; column += lanes * kCount) {
      Floats<kCount> sums{};
      for (int part = 0; part < count(); ++part) {
        const float weight = weight_of(part);
        if (weight == 0) continue;
        const Floats<kCount> values = params_.stacks[stack_of(part)].outs.load<kCount>(out_at(part) + column);
        for (int i = 0; i < kCount; ++i) sums.bits[i] += weight * values.bits[i];
      }
      params_.whole.outs.store(whole_out() + column, sums);
    }
    if (lane == 0) params_.whole.lses[whole_lse()] = top_ + logf(total_);
  }

  /// `add_lanes` sums a value over the row's lanes. With weights w and p = d_out · out for each part, d_outs = w d_out
  /// and d_lses = w (d_lse + p - Σ w p).
  template <int kCount, class AddLanes>
  CUBIND_HOST_DEVICE void differentiate(int lane, int lanes, const AddLanes& add_lanes) const {
    float mean = 0;
    for (int part = 0; part < count(); ++part) {
      const float weight = weight_of(part);
      const Stack& gradient = params_.gradients[stack_of(part)];
      float product = 0;
      for (int column = lane * kCount; column < params_.dim; column += lanes * kCount) {
        Floats<kCount> d_out{};
        if (weight != 0) {
          d_out = params_.whole.outs.load<kCount>(whole_out() + column);
          const Floats<kCount> values = params_.stacks[stack_of(part)].outs.load<kCount>(out_at(part) + column);
          for (int i = 0; i < kCount; ++i) product += d_out.bits[i] * values.bits[i];
          for (float& value : d_out.bits) value *= weight;
        }
        gradient.outs.store(out_at(part) + column, d_out);
      }
      product = add_lanes(product);
      mean += weight * product;
      if (lane == 0) gradient.lses[lse_at(part)] = product;
    }
    for (int part = 0; lane == 0 && part < count(); ++part) {
      float& d_lse = params_.gradients[stack_of(part)].lses[lse_at(part)];
      const float weight = weight_of(part);
      d_lse = weight == 0 ? 0 : weight * (params_.whole.lses[whole_lse()] + (d_lse - mean));
    }
  }

 private:
  CUBIND_HOST_DEVICE static float minus_infinity() { return -mxfp8::float_of(mxfp8::kInfinityBits); }

  [[nodiscard]] CUBIND_HOST_DEVICE int count() const { return params_.parts[0] + params_.parts[1]; }
  [[nodiscard]] CUBIND_HOST_DEVICE int stack_of(int part) const { return part < params_.parts[0] ? 0 : 1; }
  [[nodiscard]] CUBIND_HOST_DEVICE long long first_row(int part) const {
    const int stack = stack_of(part);
    return (entry_ * params_.parts[stack] + (part - stack * params_.parts[0])) * params_.rows;
  }
  [[nodiscard]] CUBIND_HOST_DEVICE long long out_at(int part) const {
    return (first_row(part) + out_row_) * params_.dim;
  }
  [[nodiscard]] CUBIND_HOST_DEVICE long long lse_at(int part) const { return first_row(part) + lse_row_; }
  [[nodiscard]] CUBIND_HOST_DEVICE long long whole_out() const {
    return (entry_ * params_.rows + out_row_) * params_.dim;
  }
  [[nodiscard]] CUBIND_HOST_DEVICE long long whole_lse() const { return entry_ * params_.rows + lse_row_; }
  [[nodiscard]] CUBIND_HOST_DEVICE float lse_of(int part) const {
    return params_.stacks[stack_of(part)].lses[lse_at(part)];
  }

  /// Infinities are not subtracted, which would make NaN.
  [[nodiscard]] CUBIND_HOST_DEVICE float exponential(int part) const {
    const float lse = lse_of(part);
    if (lse == minus_infinity()) return 0;
    return lse == top_ ? 1 : expf(lse - top_);
  }
  [[nodiscard]] CUBIND_HOST_DEVICE float weight_of(int part) const {
    return total_ == 0 ? 0 : exponential(part) / total_;
  }

  const Params& params_;
  long long entry_;
  long long out_row_ = 0;
  long long lse_row_ = 0;
  float top_ = minus_infinity();
  float total_ = 0;
};

}  // namespace cubind::attention::merging
