// Logic, shifts and bit fields.
#include "cubind/emulator/decoder.h"

namespace cubind::emulator {
namespace {

template <class Operation>
Action combine_bits(Decoder& decoder) {
  return lanewise<2>(decoder, decoder.type(), Operation());
}

/// The function gets the value with zeros above its type, and the type's width.
template <auto kFunction>
Action map_bits(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<1>(decoder, type,
                     [=](uint64_t a) -> uint64_t { return kFunction(a & low_bits(type.bits), type.bits); });
}

uint64_t complement(uint64_t value, int /*width*/) { return ~value; }
uint64_t is_zero(uint64_t value, int /*width*/) { return value == 0 ? 1 : 0; }
uint64_t count_ones(uint64_t value, int /*width*/) { return std::popcount(value); }
uint64_t count_leading_zeros(uint64_t value, int width) { return width - std::bit_width(value); }
uint64_t reverse_bits(uint64_t value, int width) {
  uint64_t reversed = 0;
  for (int bit = 0; bit < width; ++bit) reversed = reversed << 1 | (value >> bit & 1);
  return reversed;
}

Action look_up_bits(Decoder& decoder) {
  decoder.type();
  return lanewise<4>(decoder, kB32, [](uint64_t a, uint64_t b, uint64_t c, uint64_t table) {
    uint64_t result = 0;
    for (int row = 0; row < 8; ++row) {
      if ((table >> row & 1) != 0)
        result |= ((row & 4) != 0 ? a : ~a) & ((row & 2) != 0 ? b : ~b) & ((row & 1) != 0 ? c : ~c);
    }
    return result;
  });
}

Action shift_left(Decoder& decoder) {
  return lanewise<2>(decoder, decoder.type(), [](uint64_t a, uint32_t count) { return count < 64 ? a << count : 0; });
}

Action shift_right(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<2>(decoder, type, [=](uint64_t a, uint32_t count) -> uint64_t {
    if (type.is_signed()) return static_cast<int64_t>(type.extend(a)) >> std::min(count, 63U);
    return count < 64 ? type.extend(a) >> count : 0;
  });
}

/// Counts of 32 and more either wrap or clamp.
auto count_limiter(Decoder& decoder) {
  const int mode = decoder.take_one({"wrap", "clamp"});
  decoder.require(mode >= 0);
  return [=](uint32_t count) { return mode == 0 ? count % 32 : std::min(count, 32U); };
}

Action funnel_shift(Decoder& decoder) {
  const bool is_left = decoder.take_one({"l", "r"}) == 0;
  return lanewise<3>(decoder, decoder.type(),
                     [=, limit = count_limiter(decoder)](uint32_t low, uint64_t high, uint32_t count) {
                       return (high << 32 | low) >> (is_left ? 32 - limit(count) : limit(count));
                     });
}

Action extend_field(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<2>(decoder, type, [=, limit = count_limiter(decoder)](uint64_t a, uint32_t width) {
    return limit(width) == 0 ? 0 : Type{type.kind, static_cast<int>(limit(width))}.extend(a);
  });
}

Action make_bit_mask(Decoder& decoder) {
  return lanewise<2>(decoder, decoder.type(), [limit = count_limiter(decoder)](uint32_t start, uint32_t width) {
    return low_bits(limit(width)) << limit(start);
  });
}

Action extract_field(Decoder& decoder) {
  const Type type = decoder.type();
  return lanewise<3>(decoder, type, [=](uint64_t a, uint8_t start, uint8_t width) -> uint64_t {
    if (width == 0 || (start >= type.bits && !type.is_signed())) return 0;
    const int from = std::min<int>(start, type.bits - 1);
    return Type{type.kind, std::min<int>(width, type.bits - from)}.extend(a >> from);
  });
}

Action insert_field(Decoder& decoder) {
  return lanewise<4>(decoder, decoder.type(), [](uint64_t field, uint64_t into, uint8_t start, uint8_t width) {
    return start >= 64 ? into : (into & ~(low_bits(width) << start)) | (field & low_bits(width)) << start;
  });
}

Action find_highest_bit(Decoder& decoder) {
  const bool gives_shift = decoder.take("shiftamt");
  const Type type = decoder.type();
  return lanewise<1>(decoder, type, [=](uint64_t a) -> uint64_t {
    const auto width = static_cast<int>(std::bit_width(type.extend(type.less(a, 0) ? ~a : a)));
    return width > 0 && gives_shift ? type.bits - width : width - 1;
  });
}

Action find_nth_bit(Decoder& decoder) {
  return lanewise<3>(decoder, decoder.type(), [](uint32_t mask, uint32_t position, uint32_t nth) -> uint32_t {
    const int64_t offset = static_cast<int32_t>(nth);
    for (int64_t left = std::abs(offset); position < 32; position += offset > 0 ? 1 : -1) {
      if ((mask >> position & 1) != 0 && --left <= 0) return position;
      if (offset == 0) break;
    }
    return UINT32_MAX;
  });
}

Action permute_bytes(Decoder& decoder) {
  // For each mode, the selectors that the two low bits of the operand stand for.
  static constexpr std::array<std::array<uint16_t, 4>, 6> kModes = {{{0x3210, 0x4321, 0x5432, 0x6543},
                                                                     {0x5670, 0x6701, 0x7012, 0x0123},
                                                                     {0x0000, 0x1111, 0x2222, 0x3333},
                                                                     {0x3210, 0x3211, 0x3222, 0x3333},
                                                                     {0x0000, 0x1110, 0x2210, 0x3210},
                                                                     {0x1010, 0x3232, 0x1010, 0x3232}}};
  const int mode = decoder.take_one({"f4e", "b4e", "rc8", "ecl", "ecr", "rc16"});
  return lanewise<3>(decoder, decoder.type(), [=](uint32_t low, uint64_t high, uint32_t selectors) {
    if (mode >= 0) selectors = kModes[mode][selectors % 4];
    uint64_t result = 0;
    for (int at = 0; at < 4; ++at, selectors >>= 4) {
      const uint64_t byte = (high << 32 | low) >> selectors % 8 * 8 & 0xFF;
      result |= ((selectors & 8) != 0 ? (byte >> 7) * 0xFF : byte) << at * 8;
    }
    return result;
  });
}

}  // namespace

Opcodes bit_opcodes() {
  return {
      {"and", combine_bits<std::bit_and<uint64_t>>},
      {"bfe", extract_field},
      {"bfi", insert_field},
      {"bfind", find_highest_bit},
      {"bmsk", make_bit_mask},
      {"brev", map_bits<reverse_bits>},
      {"clz", map_bits<count_leading_zeros>},
      {"cnot", map_bits<is_zero>},
      {"fns", find_nth_bit},
      {"lop3", look_up_bits},
      {"not", map_bits<complement>},
      {"or", combine_bits<std::bit_or<uint64_t>>},
      {"popc", map_bits<count_ones>},
      {"prmt", permute_bytes},
      {"shf", funnel_shift},
      {"shl", shift_left},
      {"shr", shift_right},
      {"szext", extend_field},
      {"xor", combine_bits<std::bit_xor<uint64_t>>},
  };
}

}  // namespace cubind::emulator
