// The types of PTX, and the rounding of its floating-point formats.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

#include "cubind/base/float16.h"

namespace cubind::emulator {

constexpr uint64_t low_bits(uint64_t count) { return count >= 64 ? ~uint64_t{0} : (uint64_t{1} << count) - 1; }

struct Type {
  enum class Kind : uint8_t { kBits, kUnsigned, kSigned, kFloat, kPredicate };

  Kind kind = Kind::kBits;
  int bits = 32;  ///< Of one element.
  int count = 1;  ///< 2 for a packed type, such as f16x2.
  int exponent_bits = 0;
  int mantissa_bits = 0;

  [[nodiscard]] bool is_float() const { return kind == Kind::kFloat; }
  [[nodiscard]] bool is_signed() const { return kind == Kind::kSigned; }
  [[nodiscard]] int bytes() const { return (bits * count + 7) / 8; }
  /// The bits of a register above its type's are arbitrary. This replaces them by zeros or by the sign.
  [[nodiscard]] uint64_t extend(uint64_t value) const {
    const int unused = 64 - bits;
    return is_signed() ? static_cast<int64_t>(value << unused) >> unused : value << unused >> unused;
  }
  [[nodiscard]] bool less(uint64_t left, uint64_t right) const {
    const uint64_t sign = is_signed() ? uint64_t{1} << 63 : 0;
    return (extend(left) ^ sign) < (extend(right) ^ sign);
  }
  bool operator==(const Type&) const = default;
};

inline constexpr Type kB32{};
inline constexpr Type kB64{.bits = 64};
inline constexpr Type kS32{.kind = Type::Kind::kSigned};
inline constexpr Type kF32{.kind = Type::Kind::kFloat, .exponent_bits = 8, .mantissa_bits = 23};
inline constexpr Type kF64{.kind = Type::Kind::kFloat, .bits = 64, .exponent_bits = 11, .mantissa_bits = 52};

/// By its name without the dot, such as "bf16x2".
std::optional<Type> find_type(std::string_view name);

enum class Rounding : uint8_t { kNearest, kZero, kDown, kUp, kNearestAway };

inline float as_float(uint64_t bits) { return std::bit_cast<float>(static_cast<uint32_t>(bits)); }

double fp8_value(uint8_t bits, Type type);

/// The number in the low bits, of a floating-point or an integer type.
inline double value_of(uint64_t bits, Type type) {
  if (!type.is_float()) return static_cast<double>(static_cast<int64_t>(type.extend(bits)));
  if (type.bits == 16) return type.exponent_bits == 8 ? bf16_to_float(bits) : fp16_to_float(bits);
  if (type.bits == 32) return as_float(bits & ~low_bits(23 - type.mantissa_bits));
  return type.bits == 64 ? std::bit_cast<double>(bits) : fp8_value(bits, type);
}

/// The bits of a floating-point type. A NaN becomes the GPU's, with every bit set but the sign.
uint64_t round_to(Type type, double value, Rounding rounding = Rounding::kNearest, bool saturate = false);

/// A subnormal number of a floating-point type becomes a zero of its sign.
inline uint64_t flush_subnormal(uint64_t bits, Type type) {
  const uint64_t sign = uint64_t{1} << (type.bits - 1);
  return (bits & (sign - (sign >> type.exponent_bits))) == 0 ? bits & sign : bits;
}

}  // namespace cubind::emulator
