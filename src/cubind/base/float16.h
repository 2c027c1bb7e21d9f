// Conversions between fp32 and the 16-bit types on the host. They round to nearest even, keep denormals and have
// no branches that stop a loop from being vectorized.
#pragma once

#include <bit>
#include <cstdint>

namespace cubind {

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  return static_cast<uint16_t>((bits & 0x7FFFFFFF) > 0x7F800000 ? bits >> 16 | 0x40 : rounded);
}

inline float fp16_to_float(uint16_t bits) {
  const uint32_t magnitude = uint32_t{bits & 0x7FFFU} << 13;
  const auto denormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude + (113U << 23)) - 0x1p-14F);
  const uint32_t normal = magnitude + (magnitude >= (31U << 23) ? 224U << 23 : 112U << 23);
  // With `?:` the compiler would move the subtraction into a branch, and then not vectorize it.
  const uint32_t is_denormal = 0U - static_cast<uint32_t>(magnitude < (1U << 23));
  return std::bit_cast<float>((denormal & is_denormal) | (normal & ~is_denormal) | uint32_t{bits & 0x8000U} << 16);
}

inline uint16_t float_to_fp16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & 0x7FFFFFFF;
  // Adding 0.5 makes the adder round to a multiple of 2^-24, which is the spacing of fp16's denormals.
  const uint32_t denormal = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - (126U << 23);
  const uint32_t normal = (magnitude - (112U << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;
  const uint32_t huge = magnitude > 0x7F800000 ? 0x7E00 : 0x7C00;
  const uint32_t finite = magnitude < (113U << 23) ? denormal : normal;
  return static_cast<uint16_t>((magnitude >= (143U << 23) ? huge : finite) | (bits >> 16 & 0x8000));
}

}  // namespace cubind
