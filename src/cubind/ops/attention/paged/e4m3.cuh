// Widens the elements of an fp8 cache, which is exact.
#pragma once

#include "cubind/device/types.cuh"
#include "cubind/formats/fp8.cuh"

namespace cubind::attention::paged {

/// The two bytes of one half of a word.
__device__ __forceinline__ unsigned to_fp16_pair(unsigned word, int half) {
  if constexpr (mxfp8::fp8::kHasInstructions) {
    return mxfp8::fp8::to_fp16_pair<mxfp8::Format::kE4m3>(word >> 16 * half);
  } else {
    // With its fields in fp16's places, a value is 2^8 times too small. Only NaN carries into the top bit.
    const unsigned bytes = __byte_perm(word, 0, half == 0 ? 0x1404 : 0x3424);
    const unsigned fields = bytes & 0x7F007F00;
    unsigned pair = (bytes & 0x80008000) | (fields | ((fields + 0x01000100) & 0x80008000)) >> 1;
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00));
    return pair;
  }
}

/// Eight bytes as eight elements.
template <class Element>
__device__ __forceinline__ uint4 widen(unsigned low, unsigned high) {
  const auto pair_of = [](unsigned word, int half) {
    const unsigned pair = to_fp16_pair(word, half);
    if constexpr (!Element::kIsBf16) return pair;
    const float2 values = device::Fp16::unpack(pair);
    return Element::pack(values.x, values.y);
  };
  return {pair_of(low, 0), pair_of(low, 1), pair_of(high, 0), pair_of(high, 1)};
}

}  // namespace cubind::attention::paged
