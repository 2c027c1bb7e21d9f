// Floating-point arithmetic. An instruction that the card approximates is computed to the host's accuracy.
#include "cubind/emulator/instructions/floating.h"

namespace cubind::emulator {
namespace {

/// `function` takes floats for f32, and doubles for every other type. A double has enough bits that rounding its
/// result again to 16 gives the right sum or product.
template <size_t kSources, class Function>
Action arithmetic(Decoder& decoder, Type type, Function function) {
  const Rounding rounding = decoder.rounding().value_or(Rounding::kNearest);
  const bool flushes = decoder.take("ftz");
  const Clamp clamp(decoder);
  decoder.require(type.is_float() && rounding != Rounding::kNearestAway);
  if (type == kF32) {
    return with_rounding(rounding, lanewise<kSources>(decoder, type, [=](auto... bits) -> uint64_t {
                           const float result =
                               clamp(function(as_float(flushes ? flush_subnormal(bits, kF32) : bits)...));
                           const auto result_bits = std::isnan(result) ? INT32_MAX : std::bit_cast<uint32_t>(result);
                           return flushes ? flush_subnormal(result_bits, kF32) : result_bits;
                         }));
  }
  const auto compute = [=](auto... bits) {
    const double result = clamp(function(value_of(bits, type, flushes)...));
    // A result is flushed if it would be subnormal with one more bit, even though it rounds to a normal number.
    const bool is_tiny = flushes && (round_to(type, 2 * result) & low_bits(type.bits - 1)) >> type.mantissa_bits < 2;
    return round_to(type, is_tiny ? 0 * result : result);
  };
  return with_rounding(rounding, lanewise<kSources>(decoder, type, for_each_half(type, compute)));
}

template <class Operation>
Action binary_arithmetic(Decoder& decoder) {
  return arithmetic<2>(decoder, decoder.type(), Operation());
}

template <auto kFunction>
Action unary_arithmetic(Decoder& decoder) {
  decoder.take("approx");
  return arithmetic<1>(decoder, decoder.type(), kFunction);
}

Action fused_multiply_add(Decoder& decoder) {
  const Type type = decoder.type();
  return arithmetic<3>(decoder, type, [is_narrow = type.bits < 32](auto a, auto b, auto c) -> decltype(a) {
    const auto sum = std::fma(a, b, c);
    if (!is_narrow || !std::isfinite(sum)) return sum;
    // A tiny addend still breaks a tie, so an inexact sum is made odd before it is rounded again.
    const double product = a * b;
    const double lost = std::abs(product) >= std::abs(c) ? c - (sum - product) : product - (sum - c);
    const bool is_odd = std::bit_cast<uint64_t>(double{sum}) % 2 == 1;
    return lost == 0 || is_odd ? sum : std::nextafter(double{sum}, lost > 0 ? HUGE_VAL : -HUGE_VAL);
  });
}

Action divide_floats(Decoder& decoder) {
  const bool by_reciprocal = decoder.take_one({"approx", "full"}) == 0;
  return arithmetic<2>(decoder, decoder.type(), [=](auto a, auto b) {
    return by_reciprocal && std::abs(b) > 0x1p126F ? a * std::copysign(0.0F, b) : a / b;
  });
}

template <bool kLarger>
Action choose_float(Decoder& decoder) {
  const bool keeps_nan = decoder.take("NaN");
  const bool xors_signs = decoder.take("xorsign");
  decoder.require(decoder.take("abs") == xors_signs);
  return arithmetic<2>(decoder, decoder.type(), [=](auto a, auto b) -> decltype(a) {
    if (keeps_nan && std::isunordered(a, b)) return NAN;
    if (!xors_signs) return extreme_of(a, b, kLarger);
    const auto magnitude = extreme_of(std::abs(a), std::abs(b), kLarger);
    return std::signbit(a) != std::signbit(b) ? -magnitude : magnitude;
  });
}

Action copy_sign(Decoder& decoder) {
  const Type type = decoder.type();
  const uint64_t sign = uint64_t{1} << (type.bits - 1);
  return lanewise<2>(decoder, type, [=](uint64_t a, uint64_t b) { return (a & sign) | (b & ~sign); });
}

constexpr auto kAbs = [](auto x) { return std::abs(x); };
constexpr auto kCos = [](auto x) { return std::cos(x); };
constexpr auto kEx2 = [](auto x) { return std::exp2(x); };
constexpr auto kLg2 = [](auto x) { return std::log2(x); };
constexpr auto kNeg = [](auto x) { return -x; };
constexpr auto kRcp = [](auto x) { return 1 / x; };
constexpr auto kRsqrt = [](auto x) { return static_cast<decltype(x)>(1 / std::sqrt(double{x})); };
constexpr auto kSin = [](auto x) { return std::sin(x); };
constexpr auto kSqrt = [](auto x) { return std::sqrt(x); };
constexpr auto kTanh = [](auto x) { return std::tanh(x); };

}  // namespace

Opcodes floating_opcodes() {
  return {
      {"abs", unary_arithmetic<kAbs>},
      {"add", binary_arithmetic<std::plus<>>},
      {"copysign", copy_sign},
      {"cos", unary_arithmetic<kCos>},
      {"div", divide_floats},
      {"ex2", unary_arithmetic<kEx2>},
      {"fma", fused_multiply_add},
      {"lg2", unary_arithmetic<kLg2>},
      {"mad", fused_multiply_add},
      {"max", choose_float<true>},
      {"min", choose_float<false>},
      {"mul", binary_arithmetic<std::multiplies<>>},
      {"neg", unary_arithmetic<kNeg>},
      {"rcp", unary_arithmetic<kRcp>},
      {"rsqrt", unary_arithmetic<kRsqrt>},
      {"sin", unary_arithmetic<kSin>},
      {"sqrt", unary_arithmetic<kSqrt>},
      {"sub", binary_arithmetic<std::minus<>>},
      {"tanh", unary_arithmetic<kTanh>},
  };
}

}  // namespace cubind::emulator
