// Comparisons and selections.
#include "cubind/emulator/instructions/floating.h"

namespace cubind::emulator {
namespace {

/// The test of set and setp, with the predicate that it is combined with.
class Comparison {
 public:
  Comparison(Decoder& decoder, Type type) : type_(type), flushes_(decoder.take("ftz")) {
    // A bit for each outcome that passes: less, equal, greater and unordered.
    constexpr auto kPassing = std::to_array<uint8_t>({2, 5, 1, 3, 4, 6, 1, 3, 4, 6, 10, 13, 9, 11, 12, 14, 7, 8});
    const int test = decoder.take_one({"eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ", "neu", "ltu",
                                       "leu", "gtu", "geu", "num", "nan"});
    decoder.require(test >= 0);
    passing_ = kPassing.at(test);
    combination_ = decoder.take_one({"and", "or", "xor"});
    left_ = decoder.source(1, type);
    right_ = decoder.source(2, type);
    if (combination_ >= 0) other_ = decoder.predicate(decoder.term(3));
  }

  [[nodiscard]] bool test(Warp& warp, int lane, int half) const {
    const uint64_t a = warp[left_][lane] >> half * type_.bits;
    const uint64_t b = warp[right_][lane] >> half * type_.bits;
    if (!type_.is_float()) return passes(type_.less(a, b), type_.extend(a ^ b) == 0, false);
    const double x = value_of(a, type_, flushes_);
    const double y = value_of(b, type_, flushes_);
    return passes(x < y, x == y, std::isunordered(x, y));
  }

  [[nodiscard]] bool combine(Warp& warp, int lane, bool result) const {
    if (combination_ < 0) return result;
    const bool other = ((warp[other_.row][lane] & 1) != 0) != other_.is_negated;
    return std::array{result && other, result || other, result != other}[combination_];
  }

 private:
  [[nodiscard]] bool passes(bool is_less, bool is_equal, bool is_unordered) const {
    return (passing_ & (is_less ? 1 : (is_equal ? 2 : (is_unordered ? 8 : 4)))) != 0;
  }

  Type type_;
  bool flushes_;
  uint8_t passing_;
  int combination_;
  Row left_;
  Row right_;
  Predicate other_;
};

Action set_predicate(Decoder& decoder) {
  const Type type = decoder.type();
  const bool has_second = decoder.parts(0).size() == 2;
  return [=, comparison = Comparison(decoder, type), targets = decoder.target_pair(0)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      const bool result = comparison.test(warp, lane, 0);
      const bool first = comparison.combine(warp, lane, result);
      if (has_second) {
        warp[targets.second][lane] =
            comparison.combine(warp, lane, type.count == 2 ? comparison.test(warp, lane, 1) : !result);
      }
      warp[targets.first][lane] = first;
    }
  };
}

Action set_number(Decoder& decoder) {
  const Type result = decoder.type();
  const Type type = decoder.type();
  const uint64_t truth = result.is_float() ? round_to(result, 1) : low_bits(result.bits / type.count);
  return [=, comparison = Comparison(decoder, type), target = decoder.target(0)](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      uint64_t bits = 0;
      for (int half = 0; half < type.count; ++half) {
        if (comparison.combine(warp, lane, comparison.test(warp, lane, half))) bits |= truth << half * 16;
      }
      warp[target][lane] = bits;
    }
  };
}

Action select_by_predicate(Decoder& decoder) {
  const Type type = decoder.type();
  const Predicate predicate = decoder.predicate(decoder.term(3));
  const auto choose = [=](uint64_t a, uint64_t b, uint64_t c) {
    return ((c & 1) != 0) != predicate.is_negated ? a : b;
  };
  return lanewise(choose, decoder.target(0), decoder.source(1, type), decoder.source(2, type), predicate.row);
}

Action select_by_sign(Decoder& decoder) {
  const Type type = decoder.type();
  const Type tested = decoder.type();
  const bool flushes = decoder.take("ftz");
  const auto choose = [=](uint64_t a, uint64_t b, uint64_t c) { return value_of(c, tested, flushes) >= 0 ? a : b; };
  return lanewise(choose, decoder.target(0), decoder.source(1, type), decoder.source(2, type),
                  decoder.source(3, tested));
}

Action test_class(Decoder& decoder) {
  const int test = decoder.take_one({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  const Type type = decoder.type();
  decoder.require(test >= 0 && type.is_float());
  return lanewise<1>(decoder, type, [=](uint64_t bits) {
    const double x = value_of(bits, type);
    const bool is_subnormal = x != 0 && value_of(bits, type, true) == 0;
    return std::array{std::isfinite(x), std::isinf(x), !std::isnan(x), std::isnan(x), std::isfinite(x) && !is_subnormal,
                      is_subnormal}[test];
  });
}

}  // namespace

Opcodes comparison_opcodes() {
  return {
      {"selp", select_by_predicate}, {"set", set_number},   {"setp", set_predicate},
      {"slct", select_by_sign},      {"testp", test_class},
  };
}

}  // namespace cubind::emulator
