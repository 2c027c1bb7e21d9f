// Small string operations for messages and settings.
#pragma once

#include <sstream>
#include <string>
#include <string_view>

namespace cubind {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

template <class Range>
std::string join(const Range& items, std::string_view separator = ", ") {
  std::string text;
  bool first = true;
  for (const auto& item : items) {
    text += concat(first ? "" : separator, item);
    first = false;
  }
  return text;
}

std::string_view trim(std::string_view text);

/// Without the spaces and quotes that people leave around a setting.
std::string_view unquote(std::string_view text);

/// Unquoted, in lower case.
std::string normalize_choice(std::string_view text);

/// Drops a UTF-8 byte order mark, decodes UTF-16 that has one, and turns CRLF and CR into LF.
std::string normalize_source(std::string_view text);

}  // namespace cubind
