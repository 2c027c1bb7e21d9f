// The options of a cast, and what a fused one computes before it quantizes, for the host and the device alike.
#pragma once

#include "cubind/formats/blockwise.cuh"
#include "cubind/formats/scale_layout.cuh"
#include "cubind/ops/cast/activation.cuh"

#ifdef __CUDACC__
#include "cubind/device/math.cuh"
#endif

namespace cubind::mxfp8 {

struct Options {
  bool rowwise = false;
  bool colwise = false;
  bool block_2d = false;
  Format format = Format::kE4m3;
  Rounding rounding = Rounding::kRceil;
  bool swizzled = false;
  bool grouped = false;  ///< Strips of 32 rows start anew with each group of rows.
};

/// Blockwise fp8 takes `Options` for its directions, blocks and groups, and these. Its colwise side is transposed.
struct Blockwise {
  cubind::fp8::Rounding rounding = cubind::fp8::Rounding::kRceil;
  bool shows_infinity = false;
  bool block_major = false;  ///< Scales of rows are [blocks, lines], which TMA can load a column of.
};

enum class Normalization : unsigned char { kNone, kRms, kLayer };

struct Form {
  Activation activation = Activation::kNone;
  Normalization norm = Normalization::kNone;
  bool gated = false;
  bool backward = false;
  bool dbias = false;
  bool beta = false;
};

/// 1 / (1 + 2^power).
CUBIND_HOST_DEVICE float logistic(float power) {
#ifdef __CUDACC__
  // The card's tanh would take one special function for these two, but has no correct digit in the negative tail.
  return device::fast_reciprocal(1.0F + device::fast_exp2(power));
#else
  // std::exp2 would not be vectorized. This is 2^whole times the series of 2^rest; 2^128 comes out as Inf.
  constexpr float kShifter = 0x1.8p23F;
  const float above = power < -64.0F ? -64.0F : power;
  const float clamped = above > 128.0F ? 128.0F : above;
  const float shifted = clamped + kShifter;
  const float rest = (clamped - (shifted - kShifter)) * 0.693147181F;
  const float tail = 1.0F / 24 + rest * (1.0F / 120 + rest * (1.0F / 720 + rest * (1.0F / 5040)));
  const float series = 1.0F + rest * (1.0F + rest * (0.5F + rest * (1.0F / 6 + rest * tail)));
  return 1.0F / (1.0F + series * float_of((bits_of(shifted) + 127) << 23));
#endif
}

struct Activated {
  float value;
  float slope;
};

CUBIND_HOST_DEVICE Activated activate(Activation activation, float x) {
  constexpr float kToPower = -1.44269504F;  // e^-x is 2^(kToPower * x).
  const float positive = x <= 0.0F ? 0.0F : x;
  switch (activation) {
    case Activation::kNone: break;
    case Activation::kRelu: return {positive, x > 0.0F ? 1.0F : 0.0F};
    case Activation::kSquaredRelu: return {positive * positive, 2.0F * positive};
    case Activation::kGelu: {
      // (1 + tanh(z)) / 2 is the sigmoid of 2z, which is kLinear * x + kCubic * x^3.
      constexpr float kLinear = 1.59576912F;
      constexpr float kCubic = kLinear * 0.044715F;
      const float gate = logistic(x * (x * x * (kToPower * kCubic) + kToPower * kLinear));
      const float value = x * gate;
      // Far out this is 0, and must meet x twice rather than x^2, which may be Inf.
      const float bell = value - value * gate;
      return {value, bell * x * (x * (3 * kCubic)) + (bell * kLinear + gate)};
    }
    case Activation::kSilu:
    case Activation::kQuickGelu: {
      const float steepness = activation == Activation::kSilu ? 1.0F : 1.702F;
      const float gate = logistic(x * (kToPower * steepness));
      const float value = x * gate;
      return {value, (value - value * gate) * steepness + gate};
    }
  }
  return {x, 1.0F};
}

/// The elements that go into one result. x is [u | w] in a gated form, and else u. g is the incoming gradient.
struct Operands {
  float u = 0;
  float w = 0;
  float g = 0;
};

/// The result of any form but a norm, before it is rounded. Only a gated gradient has a second half.
CUBIND_HOST_DEVICE float evaluate(Form form, Operands in, bool second_half) {
  const Activated f = activate(form.activation, in.u);
  const float first = form.backward ? f.slope * in.g : f.value;
  if (!form.gated) return first;
  return second_half ? f.value * in.g : first * in.w;
}

/// Of one row. RMSNorm takes the mean for 0.
struct RowStats {
  float mean;
  float rstd;
};

CUBIND_HOST_DEVICE float normalize(Form form, float x, RowStats stats, float gamma, float beta) {
  const float unit = (form.norm == Normalization::kLayer ? x - stats.mean : x) * stats.rstd;
  return form.beta ? unit * gamma + beta : unit * gamma;
}

}  // namespace cubind::mxfp8
