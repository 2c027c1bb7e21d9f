// The emulator's TMA descriptor. The card's is opaque, so only its size is the same.
#pragma once

#include <array>

#include "cubind/emulator/types.h"

namespace cubind::emulator {

inline constexpr int kMaxTensorRank = 5;

/// Dimensions go innermost first.
struct Descriptor {
  uint64_t base;
  std::array<uint64_t, kMaxTensorRank - 1> strides_bytes;
  std::array<uint32_t, kMaxTensorRank> shape;
  std::array<uint32_t, kMaxTensorRank> box;
  uint32_t last_axis;
  uint32_t element;  ///< In kDescriptorTypes.
  uint32_t swizzle;  ///< 0 for none, or 1, 2 and 3 for 32, 64 and 128 bytes.
  uint32_t fills_nan;
};

/// In the order of tensormap.replace.
inline constexpr auto kDescriptorTypes =
    std::to_array<std::string_view>({"u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f32", "f64", "bf16"});

/// TMA and wgmma permute the 16-byte pieces of each `span_bytes` by the address's bits from the seventh.
constexpr uint64_t swizzled(uint64_t address, uint64_t span_bytes, uint64_t first_row = 0) {
  return address ^ ((address / 128 - first_row) * 16 & (span_bytes - 16));
}

}  // namespace cubind::emulator
