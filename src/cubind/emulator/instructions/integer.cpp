// Integer arithmetic.
#include "cubind/emulator/decoder.h"

namespace cubind::emulator {
namespace {

__extension__ using Wide = __int128;

Wide widen(uint64_t value, Type type) {
  const uint64_t extended = type.extend(value);
  return type.is_signed() ? Wide{static_cast<int64_t>(extended)} : Wide{extended};
}

uint64_t saturate_s32(Wide value) { return static_cast<uint64_t>(std::clamp<Wide>(value, INT32_MIN, INT32_MAX)); }

/// The bits of a product from `shift` up.
uint64_t product_from(uint64_t left, uint64_t right, Type type, int shift) {
  __extension__ using Unsigned = unsigned __int128;
  return static_cast<uint64_t>(static_cast<Unsigned>(widen(left, type)) * static_cast<Unsigned>(widen(right, type)) >>
                               shift);
}

/// For the instructions that take or give the carry flag. `sum` gets the operands and the flag.
template <class Sum>
Action with_carry(Decoder& decoder, Type type, bool takes, bool gives, Sum sum) {
  const Row target = decoder.target(0);
  const std::array rows = {decoder.source(1), decoder.source(2), decoder.source_or(3, 0)};
  return [=](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      const int carry = takes && has_lane(warp.carries, lane) ? 1 : 0;
      const Wide whole = sum(warp[rows[0]][lane], warp[rows[1]][lane], warp[rows[2]][lane], carry);
      warp[target][lane] = static_cast<uint64_t>(whole);
      if (gives) warp.carries = (warp.carries & ~only_lane(lane)) | (whole >> type.bits != 0 ? only_lane(lane) : 0);
    }
  };
}

template <int kSign, bool kTakesCarry>
Action add_integers(Decoder& decoder) {
  const Type type = decoder.type();
  const bool gives_carry = decoder.take("cc");
  if (kTakesCarry || gives_carry) {
    // The hardware subtracts by adding the complement, so the flag is set where there was no borrow.
    return with_carry(decoder, type, kTakesCarry, gives_carry, [=](uint64_t a, uint64_t b, uint64_t, int carry) {
      return Wide{a & low_bits(type.bits)} + ((kSign > 0 ? b : ~b) & low_bits(type.bits)) +
             (kSign < 0 && !kTakesCarry ? 1 : carry);
    });
  }
  if (decoder.take("sat")) {
    return lanewise<2>(decoder, type,
                       [](uint64_t a, uint64_t b) { return saturate_s32(widen(a, kS32) + kSign * widen(b, kS32)); });
  }
  const auto sum = [](uint64_t a, uint64_t b) { return kSign > 0 ? a + b : a - b; };
  return type.count == 1 ? lanewise<2>(decoder, type, sum) : lanewise<2>(decoder, type, for_each_half(type, sum));
}

/// mul and mad, and their forms for 24 bits and for carries.
template <int kBits = 0, bool kTakesCarry = false>
Action multiply_integers(Decoder& decoder) {
  const int part = decoder.take_one({"lo", "wide", "hi"});
  const Type type = decoder.type();
  decoder.require(part >= 0 && type.count == 1);
  const Type factor{type.kind, kBits == 0 ? type.bits : kBits};
  const int shift = part < 2 ? 0 : (kBits == 0 ? type.bits : 16);
  const bool gives_carry = decoder.take("cc");
  if (kTakesCarry || gives_carry) {
    return with_carry(decoder, type, kTakesCarry, gives_carry, [=](uint64_t a, uint64_t b, uint64_t c, int carry) {
      return Wide{product_from(a, b, factor, shift) & low_bits(type.bits)} + (c & low_bits(type.bits)) + carry;
    });
  }
  const auto with = [&](auto function) {
    return lanewise(function, decoder.target(0), decoder.source(1), decoder.source(2), decoder.source_or(3, 0));
  };
  if (shift == 0)
    return with([=](uint64_t a, uint64_t b, uint64_t c) { return factor.extend(a) * factor.extend(b) + c; });
  const bool saturates = decoder.take("sat");
  return with([=](uint64_t a, uint64_t b, uint64_t c) {
    const uint64_t high = product_from(a, b, factor, shift);
    return saturates ? saturate_s32(widen(high, kS32) + widen(c, kS32)) : high + c;
  });
}

template <bool kRemainder>
Action divide_integers(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<2>(decoder, type, [=](uint64_t a, uint64_t b) {
    // PTX leaves the result open. This is the card's.
    if (type.extend(b) == 0) return ~uint64_t{0};
    return static_cast<uint64_t>(kRemainder ? widen(a, type) % widen(b, type) : widen(a, type) / widen(b, type));
  });
}

template <bool kLarger>
Action choose_integer(Decoder& decoder) {
  const bool is_relu = decoder.take("relu");
  const Type type = decoder.type();
  return lanewise<2>(decoder, type, for_each_half(type, [=](uint64_t a, uint64_t b) -> uint64_t {
                       const uint64_t chosen = type.less(a, b) == kLarger ? b : a;
                       return is_relu && type.less(chosen, 0) ? 0 : chosen;
                     }));
}

Action negate_integer(Decoder& decoder) {
  return lanewise<1>(decoder, decoder.type(), [](uint64_t a) { return 0 - a; });
}

Action integer_magnitude(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<1>(decoder, type, [=](uint64_t a) { return type.less(a, 0) ? 0 - a : a; });
}

Action add_distance(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<3>(decoder, type,
                     [=](uint64_t a, uint64_t b, uint64_t c) { return c + (type.less(a, b) ? b - a : a - b); });
}

/// The one video instruction that CUDA's intrinsics still use.
Action find_byte_distances(Decoder& decoder) {
  const bool adds = decoder.take("add");
  decoder.type();
  const Type left{decoder.type().kind, 8};
  const Type right{decoder.type().kind, 8};
  return lanewise<3>(decoder, kB32, [=](uint64_t a, uint64_t b, uint64_t c) {
    uint64_t result = adds ? c : 0;
    for (int shift = 0; shift < 32; shift += 8) {
      const uint64_t distance = std::abs(static_cast<int64_t>(left.extend(a >> shift) - right.extend(b >> shift)));
      result += adds ? distance : (distance & 0xFF) << shift;
    }
    return result;
  });
}

/// dp4a and dp2a.
template <int kTerms>
Action add_dot_product(Decoder& decoder) {
  const int first = decoder.take_one({"lo", "hi"}) == 1 ? 2 : 0;
  const Type left{decoder.type().kind, 32 / kTerms};
  const Type right{decoder.type().kind, 8};
  return lanewise<3>(decoder, kB32, [=](uint64_t a, uint64_t b, uint64_t sum) {
    for (int term = 0; term < kTerms; ++term)
      sum += left.extend(a >> term * left.bits) * right.extend(b >> (first + term) * 8);
    return sum;
  });
}

}  // namespace

Opcodes integer_opcodes() {
  return {
      {"abs", integer_magnitude},           {"add", add_integers<1, false>},
      {"addc", add_integers<1, true>},      {"div", divide_integers<false>},
      {"dp2a", add_dot_product<2>},         {"dp4a", add_dot_product<4>},
      {"mad", multiply_integers<>},         {"mad24", multiply_integers<24>},
      {"madc", multiply_integers<0, true>}, {"max", choose_integer<true>},
      {"min", choose_integer<false>},       {"mul", multiply_integers<>},
      {"mul24", multiply_integers<24>},     {"neg", negate_integer},
      {"rem", divide_integers<true>},       {"sad", add_distance},
      {"sub", add_integers<-1, false>},     {"subc", add_integers<-1, true>},
      {"vabsdiff4", find_byte_distances},
  };
}

}  // namespace cubind::emulator
