// Moves, and conversions of numbers and addresses.
#include "cubind/emulator/access.h"
#include "cubind/emulator/instructions/floating.h"

namespace cubind::emulator {
namespace {

Action move_value(Decoder& decoder) {
  const Type type = decoder.type();
  const std::string_view name = decoder.term(1).name;
  if (name == "%clock" || name == "%clock64" || name == "%globaltimer" || name == "%globaltimer_lo") {
    return [target = decoder.target(0)](Warp& warp) {
      for (const int lane : Lanes(warp.active)) warp[target][lane] = warp.now();
    };
  }
  const std::vector<Row> targets = decoder.targets(0, decoder.parts(0).size());
  const std::vector<Row> sources = decoder.sources(1, decoder.parts(1).size(), type);
  const size_t parts = targets.size() * sources.size();
  decoder.require(parts >= 1 && parts <= 4 && (targets.size() == 1 || sources.size() == 1));
  decoder.instruction.is_move = parts == 1;
  if (parts == 1) return lanewise(std::identity(), targets[0], sources[0]);
  return [=, width = type.bits / parts](Warp& warp) {
    for (const int lane : Lanes(warp.active)) {
      uint64_t whole = 0;
      for (size_t at = 0; at < sources.size(); ++at) {
        whole |= (warp[sources[at]][lane] & low_bits(type.bits / sources.size())) << at * width;
      }
      for (size_t at = 0; at < targets.size(); ++at) warp[targets[at]][lane] = whole >> at * width;
    }
  };
}

uint64_t highest_of(Type type) { return low_bits(type.bits - (type.is_signed() ? 1 : 0)); }
uint64_t lowest_of(Type type) { return type.is_signed() ? ~highest_of(type) : 0; }

uint64_t saturate_integer(uint64_t value, Type from, Type to) {
  if (!from.less(value, 0)) return std::min(from.extend(value), highest_of(to));
  return to.is_signed() ? std::max(from.extend(value), lowest_of(to)) : 0;
}

double round_to_integer(double value, int mode) {
  if (mode == 0) return std::nearbyint(value);
  if (mode == 1) return std::trunc(value);
  return mode == 2 ? std::floor(value) : std::ceil(value);
}

uint64_t float_to_integer(double whole, Type from, Type to) {
  if (std::isnan(whole)) return from.bits == 64 || to.bits == 64 ? to.extend(uint64_t{1} << (to.bits - 1)) : 0;
  if (whole >= static_cast<double>(highest_of(to))) return highest_of(to);
  if (whole <= value_of(lowest_of(to), to)) return lowest_of(to);
  return to.is_signed() ? static_cast<int64_t>(whole) : static_cast<uint64_t>(whole);
}

Action convert_integer(Decoder& decoder, Type to, Type from) {
  if (!to.is_float()) {
    if (decoder.take("sat"))
      return lanewise<1>(decoder, from, [=](uint64_t a) { return saturate_integer(a, from, to); });
    return lanewise<1>(decoder, from, [=](uint64_t a) { return to.extend(from.extend(a)); });
  }
  const Rounding rounding = decoder.rounding().value_or(Rounding::kNearest);
  decoder.take("ftz");
  return with_rounding(
      rounding, lanewise<1>(decoder, from, [=, clamp = Clamp(decoder)](uint64_t a) -> uint64_t {
        const auto convert = [&](auto whole) {
          return to.bits == 32 ? static_cast<float>(whole) : static_cast<double>(whole);
        };
        const uint64_t bits = from.extend(a);
        return round_to(to, clamp(from.is_signed() ? convert(static_cast<int64_t>(bits)) : convert(bits)), rounding);
      }));
}

Action convert_number(Decoder& decoder) {
  const Type to = decoder.type();
  const Type from = decoder.type();
  if (!from.is_float()) return convert_integer(decoder, to, from);
  const int integer_mode = decoder.take_one({"rni", "rzi", "rmi", "rpi"});
  const bool flushes = decoder.take("ftz");
  const auto input = [=](uint64_t bits) {
    const double value = value_of(bits, from, flushes && from == kF32);
    return integer_mode < 0 ? value : round_to_integer(value, integer_mode);
  };
  const Clamp clamp(decoder);
  if (!to.is_float()) {
    decoder.require(integer_mode >= 0);
    return lanewise<1>(decoder, from, [=](uint64_t a) { return float_to_integer(input(a), from, to); });
  }
  const Rounding rounding = decoder.rounding().value_or(Rounding::kNearest);
  const bool stays_finite = decoder.take("satfinite");
  const auto convert = [=](uint64_t a) {
    const uint64_t bits = round_to(to, clamp(input(a)), rounding, stays_finite);
    return flushes && to == kF32 ? flush_subnormal(bits, to) : bits;
  };
  if (to.count == 1) return lanewise<1>(decoder, from, convert);
  const auto pack = [=](uint64_t high, uint64_t low) { return convert(high) << to.bits | convert(low); };
  if (from.count == 1) return lanewise<2>(decoder, from, pack);
  return lanewise<1>(decoder, from, [=](uint64_t pair) { return pack(pair >> from.bits, pair); });
}

Action pack_integers(Decoder& decoder) {
  const Type to = decoder.type();
  decoder.ignore({"sat", "s32", "b32"});
  decoder.require(to.bits <= 16);
  const auto pack = [=](uint64_t high, uint64_t low, uint64_t rest) {
    const auto narrow = [&](uint64_t value) { return saturate_integer(value, kS32, to) & low_bits(to.bits); };
    return (rest << to.bits | narrow(high)) << to.bits | narrow(low);
  };
  return lanewise(pack, decoder.target(0), decoder.source(1), decoder.source(2), decoder.source_or(3, 0));
}

Action convert_address(Decoder& decoder) {
  const bool is_from_generic = decoder.take("to");
  const Space space = decoder.space();
  const bool is_offset = space == Space::kShared || space == Space::kLocal;
  return lanewise<1>(decoder, decoder.type(), [=](uint64_t address) {
    if (!is_from_generic) return to_generic(space, address);
    return is_offset ? static_cast<uint32_t>(address) : address;
  });
}

Action test_space(Decoder& decoder) {
  const bool spans_cluster = decoder.take("shared::cluster");
  const Space space = spans_cluster ? Space::kShared : decoder.space();
  return [=, target = decoder.target(0), source = decoder.source(1)](Warp& warp) {
    const auto& variables = warp.cluster.grid.program.module->syntax.variables;
    for (const int lane : Lanes(warp.active)) {
      const uint64_t address = warp[source][lane];
      const uint64_t window = window_of(address);
      const bool is_own = static_cast<uint32_t>(address) >> kRankShift == static_cast<uint32_t>(warp.block.rank);
      const uint64_t variable = window - kFirstVariableWindow;
      Space found = variable < variables.size() ? variables[variable].space : Space::kGlobal;
      if (window == kSharedWindow) found = spans_cluster || is_own ? Space::kShared : Space::kGeneric;
      if (window == kLocalWindow) found = Space::kLocal;
      warp[target][lane] = found == space || (space == Space::kParam && window == kArgumentWindow);
    }
  };
}

Action map_to_block(Decoder& decoder) {
  decoder.space();
  return lanewise<2>(decoder, decoder.type(), [](uint64_t address, uint8_t rank) {
    return (address & ~(uint64_t{0xFF} << kRankShift)) | uint64_t{rank} << kRankShift;
  });
}

Action rank_of_address(Decoder& decoder) {
  decoder.space();
  return lanewise<1>(decoder, decoder.type(), [](uint32_t address) { return address >> kRankShift; });
}

}  // namespace

Opcodes conversion_opcodes() {
  return {
      {"cvt", convert_number},  {"cvt.pack", pack_integers}, {"cvta", convert_address}, {"getctarank", rank_of_address},
      {"isspacep", test_space}, {"mapa", map_to_block},      {"mov", move_value},
  };
}

}  // namespace cubind::emulator
