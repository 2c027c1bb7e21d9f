// The options of a cast, and what a fused one computes before it quantizes, for the host and the device alike.
#pragma once

#include "cubind/formats/activate.cuh"
#include "cubind/formats/blockwise.cuh"
#include "cubind/formats/scale_layout.cuh"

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

/// Blockwise fp8 takes `Options` for its directions and blocks, and these. Its colwise side is transposed.
struct Blockwise {
  cubind::fp8::Rounding rounding = cubind::fp8::Rounding::kRceil;
  bool shows_infinity = false;
  bool pads = false;           ///< Zeros round the transposed rows up to 16 bytes, which a product needs for TMA.
  bool shares_scales = false;  ///< The transposed blocks of a tile take one scale, if `can_share_scale`.
  bool block_major = false;    ///< The kernel stores scales as [blocks, lines]. Only the planner sets it.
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
