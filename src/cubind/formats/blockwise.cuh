// The arithmetic of blockwise fp8's scales, for the host and the device alike. Elements are E4M3, as in encoding.cuh.
#pragma once

#include "cubind/formats/encoding.cuh"

namespace cubind::fp8 {

/// The elements of a row that share a scale, and the side of a 2D block.
inline constexpr int kBlock = 128;

struct Scaling {
  Rounding rounding = Rounding::kRceil;
  /// "rceil" saturates Inf, which a small factor can then hide in a product. With this it becomes NaN, as under "none".
  bool shows_infinity = false;
};

/// An element is stored as E4M3(x * inverse), saturated, and stands for that times `value`.
struct Scale {
  float value;
  float inverse;
};

/// `largest` is a block's largest magnitude, in which NaN counts as 0.
CUBIND_HOST_DEVICE Scale scale_of(float largest, Scaling scaling) {
  if (scaling.rounding != Rounding::kRceil) {
    const float ratio = largest / 448.0F;
    const float value = ratio > 0x1p-126F ? ratio : 0x1p-126F;
    return {value, 1.0F / value};
  }
  const int code = mxfp8::scale_code(largest, mxfp8::Format::kE4m3);
  const bool is_shown = scaling.shows_infinity && code == 254;
  return {mxfp8::scale_value(code), is_shown ? 0.0F : mxfp8::inverse_scale(code)};
}

/// Whether up to 128 blocks, one above the other, may all take the scale of the `largest` of their maxima. `least` is
/// the smallest that is not 0. An element then still keeps all its bits down to 1/56 of its own block's largest, and
/// below that its error stays under 2^-9 of it.
CUBIND_HOST_DEVICE bool can_share_scale(float least, float largest) {
  return largest <= 256 * least && mxfp8::bits_of(largest) < 0x7F800000;
}

/// Sets all `count` maxima to their largest, if `can_share_scale`.
CUBIND_HOST_DEVICE void share_maxima(float* maxima, int count) {
  float largest = 0;
  for (int i = 0; i < count; ++i) largest = maxima[i] > largest ? maxima[i] : largest;
  for (int i = 0; i < count; ++i) {
    if (maxima[i] > 0 && !can_share_scale(maxima[i], largest)) return;
  }
  for (int i = 0; i < count; ++i) maxima[i] = largest;
}

/// The MXFP8 code of a scale, or 255, which is NaN, if it has none.
CUBIND_HOST_DEVICE int code_of_scale(float value) {
  const int code = mxfp8::bits_of(value) >> 23 & 0xFF;
  return mxfp8::bits_of(mxfp8::scale_value(code)) == mxfp8::bits_of(value) ? code : 255;
}

/// The larger of two MXFP8 codes, for a block that holds both. NaN goes into the elements instead.
CUBIND_HOST_DEVICE int joint_code(int largest, int code) {
  return code == 255 ? largest : mxfp8::larger(largest, code);
}

/// What the elements of an MXFP8 block are multiplied by when it joins one whose code is `joint`.
CUBIND_HOST_DEVICE float shift_factor(int code, int joint) {
  return mxfp8::scale_value(code == 255 ? 255 : mxfp8::larger(127 + code - joint, 1));
}

}  // namespace cubind::fp8
