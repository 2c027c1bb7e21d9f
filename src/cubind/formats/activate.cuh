// The activations' values and slopes, for the host and the device alike.
#pragma once

#include "cubind/formats/activation.cuh"
#include "cubind/formats/encoding.cuh"

#ifdef __CUDACC__
#include "cubind/device/math.cuh"
#endif

namespace cubind::mxfp8 {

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

}  // namespace cubind::mxfp8
