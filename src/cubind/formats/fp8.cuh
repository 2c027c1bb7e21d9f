// The fp8 conversion instructions of sm_89 and later.
#pragma once

#include "cubind/formats/encoding.cuh"

namespace cubind::mxfp8::fp8 {

inline constexpr bool kHasInstructions = __CUDA_ARCH__ >= 890;

/// Four values, the first in the low byte. Rounds to nearest even and saturates; NaN gives 0x7F.
template <Format kFormat>
__device__ __forceinline__ unsigned from_floats(const float* values) {
  unsigned short pairs[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if constexpr (kFormat == Format::kE5m2) {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    } else {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pairs[i]) : "f"(values[2 * i + 1]), "f"(values[2 * i]));
    }
  }
  unsigned word;
  asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(pairs[0]), "h"(pairs[1]));
  return word;
}

/// Two values as packed fp16, which is exact.
template <Format kFormat>
__device__ __forceinline__ unsigned to_fp16_pair(unsigned short pair) {
  unsigned word;
  if constexpr (kFormat == Format::kE5m2) {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(word) : "h"(pair));
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
  }
  return word;
}

__device__ __forceinline__ unsigned to_fp16_pair(unsigned short pair, Format format) {
  return format != Format::kE4m3 ? to_fp16_pair<Format::kE5m2>(pair) : to_fp16_pair<Format::kE4m3>(pair);
}

}  // namespace cubind::mxfp8::fp8

namespace cubind::mxfp8 {

/// Four scaled values, the first in the low byte, on any card.
__device__ __forceinline__ unsigned encode_word(const float (&scaled)[4], Format format) {
  if constexpr (fp8::kHasInstructions) {
    return format != Format::kE4m3 ? fp8::from_floats<Format::kE5m2>(scaled) : fp8::from_floats<Format::kE4m3>(scaled);
  } else {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) word |= unsigned(encode(scaled[i], format)) << 8 * i;
    return word;
  }
}

}  // namespace cubind::mxfp8
