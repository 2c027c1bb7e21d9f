// A table by strings of bytes, in which a lookup copies nothing.
#pragma once

#include <string>
#include <unordered_map>

namespace cubind::python {

struct BytesHash : std::hash<std::string_view> {
  using is_transparent = void;  // NOLINT(readability-identifier-naming)
};

template <class Value>
using BytesMap = std::unordered_map<std::string, Value, BytesHash, std::equal_to<>>;

}  // namespace cubind::python
