#include "cubind/jit/ptx_places.h"

#include <algorithm>
#include <charconv>

#include "cubind/base/text.h"
#include "cubind/jit/diagnostics.h"
#include "cubind/jit/embedded.h"
#include "cubind/jit/ptx_tokens.h"

namespace cubind {
namespace {

/// A string of PTX has no escapes.
std::string as_ptx_string(std::string name) {
  std::ranges::replace_if(name, [](unsigned char c) { return c < ' ' || c == '"' || c == '\\'; }, '?');
  return '"' + name + '"';
}

/// What a `.file` is to be called. NVRTC puts its working folder in front of a header that it was given in memory.
std::string real_name(std::string_view quoted, const Source& source) {
  if (quoted.find(kProgramName) != quoted.npos) return as_ptx_string(source.file);
  for (const EmbeddedFile& header : embedded_headers()) {
    if (quoted.ends_with("/" + std::string(header.name) + '"')) return as_ptx_string(std::string(header.name));
  }
  return std::string(quoted);
}

/// The number of the `.file` that is the source. Empty if there is none.
std::string_view number_of_source(std::string_view ptx) {
  PtxTokens tokens(ptx);
  for (std::string_view token = tokens.next(); !token.empty(); token = tokens.next()) {
    if (token != ".file") continue;
    const std::string_view number = tokens.next();
    if (tokens.next().find(kProgramName) != std::string_view::npos) return number;
  }
  return {};
}

}  // namespace

Source source_to_emulate(Source source) {
  source.defines.emplace("CUBIND_EMULATED", "1");
  return source;
}

std::shared_ptr<const Image> image_to_emulate(std::string_view ptx, const Source& source, Arch arch) {
  const std::string_view number = number_of_source(ptx);
  std::string placed;
  const char* copied = ptx.data();
  const auto replace = [&](std::string_view token, const std::string& text) {
    placed.append(copied, token.data()).append(text);
    copied = token.data() + token.size();
  };
  PtxTokens tokens(ptx);
  for (std::string_view token = tokens.next(); !token.empty(); token = tokens.next()) {
    if (token == ".file") {
      tokens.next();
      const std::string_view name = tokens.next();
      replace(name, real_name(name, source));
    }
    if ((token != ".loc" && token != "inlined_at") || tokens.next() != number) continue;
    const std::string_view digits = tokens.next();
    int64_t line = 0;
    std::from_chars(digits.data(), digits.data() + digits.size(), line);
    if (line > 0) replace(digits, std::to_string(line + source.first_line - 1));
  }
  placed.append(copied, ptx.data() + ptx.size());
  return Image::make(Image::Kind::kPtx, {.sm = arch.sm, .suffix = arch.suffix}, std::move(placed));
}

}  // namespace cubind
