// A fuzz target for each parser. libFuzzer drives them under `make fuzz`, and tests/cpp/fuzz_test.cpp without it.
#pragma once

#include <optional>
#include <source_location>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "cubind/base/error.h"

namespace cubind::fuzz {

struct Target {
  std::string name;
  /// Inputs that `run` accepts.
  std::vector<std::string> (*seeds)();
  /// False if the parser refuses the input. Any exception is a fault.
  bool (*run)(std::string_view input);
};

/// Their inputs lack the checksum, which each adds, since no mutation would get past it.
std::vector<Target> archive_targets();
/// What compilers read and write.
std::vector<Target> code_targets();
/// PTX, which is also run.
std::vector<Target> emulator_targets();
/// What people write.
std::vector<Target> text_targets();

inline std::vector<Target> all_targets() {
  std::vector<Target> all;
  for (const auto& some : {archive_targets(), code_targets(), emulator_targets(), text_targets()}) {
    all.insert(all.end(), some.begin(), some.end());
  }
  return all;
}

inline void ensure(bool holds, std::source_location place = std::source_location::current()) {
  if (!holds) throw std::logic_error(concat("the property at ", place.file_name(), ":", place.line(), " fails"));
}

/// Nothing if the body throws InvalidArgument.
template <class Body>
auto unless_refused(const Body& body) -> std::optional<decltype(body())> {
  try {
    return body();
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

}  // namespace cubind::fuzz
