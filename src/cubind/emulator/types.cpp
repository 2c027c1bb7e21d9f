#include "cubind/emulator/types.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace cubind::emulator {
namespace {

struct NamedType {
  std::string_view name;
  Type type;
};

using enum Type::Kind;

constexpr auto kTypes = std::to_array<NamedType>({
    {"pred", {kPredicate, 1}},
    {"b8", {kBits, 8}},
    {"b16", {kBits, 16}},
    {"b32", kB32},
    {"b64", kB64},
    {"u4", {kUnsigned, 4}},
    {"u8", {kUnsigned, 8}},
    {"u16", {kUnsigned, 16}},
    {"u32", {kUnsigned, 32}},
    {"u64", {kUnsigned, 64}},
    {"s4", {kSigned, 4}},
    {"s8", {kSigned, 8}},
    {"s16", {kSigned, 16}},
    {"s32", kS32},
    {"s64", {kSigned, 64}},
    {"e4m3", {kFloat, 8, 1, 4, 3}},
    {"e5m2", {kFloat, 8, 1, 5, 2}},
    {"f16", {kFloat, 16, 1, 5, 10}},
    {"bf16", {kFloat, 16, 1, 8, 7}},
    {"tf32", {kFloat, 32, 1, 8, 10}},
    {"f32", kF32},
    {"f64", kF64},
});

bool has_infinity(Type type) { return type.exponent_bits > 4; }

}  // namespace

std::optional<Type> find_type(std::string_view name) {
  const bool is_pair = name.ends_with("x2");
  if (is_pair) name.remove_suffix(2);
  const auto* found = std::ranges::find(kTypes, name, &NamedType::name);
  if (found == kTypes.end() || (is_pair && found->type.bits != 8 && found->type.bits != 16)) return std::nullopt;
  Type type = found->type;
  type.count = is_pair ? 2 : 1;
  return type;
}

double fp8_value(uint8_t bits, Type type) {
  if (has_infinity(type)) return fp16_to_float(bits << 8);
  if ((bits & 0x7F) == 0x7F) return NAN;
  return fp16_to_float((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256.0;
}

uint64_t round_to(Type type, double value, Rounding rounding, bool saturate) {
  const auto bits = std::bit_cast<uint64_t>(value);
  if (type.bits == 64) return bits;
  const int width = type.exponent_bits + type.mantissa_bits;
  if (std::isnan(value)) return low_bits(width) << (type.bits - 1 - width);

  const bool is_negative = std::signbit(value);
  const int exponent = static_cast<int>(bits >> 52 & 0x7FF);
  const uint64_t significand = (bits & low_bits(52)) | (exponent != 0 ? uint64_t{1} << 52 : 0);
  const int biased = exponent - 1023 + (1 << (type.exponent_bits - 1)) - 1;
  const int dropped = std::min(52 - type.mantissa_bits + std::max(0, 1 - biased), 63);
  const uint64_t kept = significand >> dropped;
  const uint64_t rest = significand & low_bits(dropped);
  const uint64_t half = uint64_t{1} << (dropped - 1);

  const bool is_nearest = rounding == Rounding::kNearest || rounding == Rounding::kNearestAway;
  const bool is_outward = rounding == (is_negative ? Rounding::kDown : Rounding::kUp);
  const bool tie_goes_up = rounding == Rounding::kNearestAway || kept % 2 == 1;
  const bool goes_up = is_nearest ? rest > half || (rest == half && tie_goes_up) : is_outward && rest != 0;
  uint64_t magnitude =
      (static_cast<uint64_t>(std::max(biased, 1) - 1) << type.mantissa_bits) + kept + (goes_up ? 1 : 0);

  const uint64_t largest = low_bits(width) - (has_infinity(type) ? uint64_t{1} << type.mantissa_bits : 1);
  if (magnitude > largest) magnitude = largest + (!saturate && (is_nearest || is_outward || std::isinf(value)) ? 1 : 0);
  return ((is_negative ? uint64_t{1} << width : 0) | magnitude) << (type.bits - 1 - width);
}

}  // namespace cubind::emulator
