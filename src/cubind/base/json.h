// Just enough JSON (RFC 8259) for the files that people may read and edit.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace cubind {

struct Json {
  enum class Kind : uint8_t { kLiteral, kNumber, kString, kArray, kObject };

  Kind kind = Kind::kLiteral;
  int line = 1;
  std::string name;  ///< Of a member of an object.
  std::string text;  ///< A string's value; a number or a literal as it is written.
  std::vector<Json> items;

  /// Null if there is no such member.
  [[nodiscard]] const Json* find(std::string_view member) const;
};

/// Takes any encoding and line ends that a source may have. Throws InvalidArgument, with the line.
Json parse_json(std::string_view text);

std::string quote_json(std::string_view text);

}  // namespace cubind
