// What the instructions on floating-point numbers share.
#pragma once

#include <cmath>

#include "cubind/emulator/decoder.h"

namespace cubind::emulator {

/// The modifiers that apply to a result.
struct Clamp {
  explicit Clamp(Decoder& decoder) : saturates(decoder.take("sat")), is_relu(decoder.take("relu")) {}

  template <class Number>
  Number operator()(Number value) const {
    if (saturates) return value > 0 ? std::min<Number>(value, 1) : 0;
    return is_relu && value <= 0 ? 0 : value;
  }

  bool saturates;
  bool is_relu;
};

inline double value_of(uint64_t bits, Type type, bool flushes) {
  return value_of(flushes ? flush_subnormal(bits, type) : bits, type);
}

/// The larger or the smaller one. A number wins over a NaN, and -0 is less than 0.
template <class Number>
Number extreme_of(Number left, Number right, bool is_larger) {
  if (std::isnan(left) || std::isnan(right)) return std::isnan(left) ? right : left;
  const bool is_less = left < right || (left == right && std::signbit(left));
  return is_less == is_larger ? right : left;
}

}  // namespace cubind::emulator
