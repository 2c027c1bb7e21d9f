#include "cubind/base/emulation.h"

#include <charconv>
#include <limits>

#include "cubind/base/error.h"

namespace cubind {
namespace {

int64_t integer_field(std::string_view name, std::string_view text, int64_t lowest,
                      int64_t highest = std::numeric_limits<int64_t>::max()) {
  int64_t value = 0;
  const auto [end, failure] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (failure != std::errc() || end != text.data() + text.size() || value < lowest || value > highest) {
    throw InvalidArgument(name, " is \"", text, "\"; pass an integer from ", lowest, " to ", highest);
  }
  return value;
}

void set_field(Emulation& emulation, std::string_view field) {
  const size_t sign = field.find('=');
  const std::string_view name = trim(field.substr(0, sign));
  const std::string_view value = sign == field.npos ? "" : trim(field.substr(sign + 1));
  if (name == "seed") {
    emulation.seed = integer_field(name, value, 0);
  } else if (name == "max_instructions") {
    emulation.max_instructions = integer_field(name, value, 1, 2'000'000'000);
  } else if (name == "sm_count") {
    // Frameworks size scratch for no more than this.
    emulation.sm_count = static_cast<int>(integer_field(name, value, 1, emulation.gpu().sm_count));
  } else if (name == "check_races") {
    if (value != "on" && value != "off") throw InvalidArgument("check_races is \"", value, "\"; pass on or off");
    emulation.check_races = value == "on";
  } else {
    throw InvalidArgument("\"", name, "\" is unknown; the choices are seed, check_races, max_instructions, sm_count");
  }
}

}  // namespace

std::optional<Emulation> Emulation::parse(std::string_view text) {
  std::istringstream fields(normalize_choice(text));
  std::string field;
  if (fields.str() == "off") return std::nullopt;
  std::getline(fields, field, ',');
  Emulation emulation{.arch = Arch::of_card(Arch::parse(field).sm)};
  while (std::getline(fields, field, ',')) set_field(emulation, field);
  return emulation;
}

std::string Emulation::text() const {
  return concat(arch.name(), ",seed=", seed, ",check_races=", check_races ? "on" : "off",
                ",max_instructions=", max_instructions, sm_count ? concat(",sm_count=", *sm_count) : "");
}

DeviceInfo Emulation::gpu() const {
  Arch emulated = Arch::of_card(arch.sm);
  emulated.is_emulated = true;
  return DeviceInfo::typical(emulated);
}

}  // namespace cubind
