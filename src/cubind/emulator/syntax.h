// PTX as it is written. Every view is into the module's text.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cubind/emulator/types.h"

namespace cubind::emulator {

enum class Space : uint8_t { kGeneric, kGlobal, kConst, kParam, kShared, kLocal, kRegister };

/// An operand, or one value of an initializer.
struct Term {
  enum class Kind : uint8_t {
    kName,  ///< With `bits` as an offset.
    kInteger,
    kFloat32,
    kFloat64,
    kList,     ///< {a, b}, (a, b) or a|b.
    kAddress,  ///< [a + 4] or [map, {x, y}].
  };

  Kind kind = Kind::kInteger;
  bool is_negated = false;
  uint8_t shift = 0;  ///< An initializer may take one byte of an address.
  std::string_view name;
  uint64_t bits = 0;
  std::vector<Term> parts;
};

struct Variable {
  std::string_view name;
  Space space = Space::kGlobal;
  Type type;
  int64_t bytes = 0;  ///< 0 for an array of unknown size.
  int64_t alignment = 1;
  int64_t numbered = 0;  ///< 4 for %r<4>, which declares %r0 to %r3.
  int scope = 0;
  std::vector<Term> initial;
};

/// A line of a source file, and the line that it was inlined at.
struct SourceLine {
  int64_t file = 0;
  int64_t line = 0;
  int caller = -1;
};

struct Statement {
  std::string_view text;
  int scope = 0;
  int line = -1;  ///< In Body::lines.
  std::optional<Term> guard;
  std::vector<std::string_view> words;  ///< The opcode and its modifiers, without their dots.
  std::vector<Term> operands;
};

struct Label {
  size_t statement = 0;
  std::vector<Term> targets;  ///< Of a table for brx.
};

/// Scope 0 is the whole function, and each pair of braces is another.
struct Body {
  std::vector<int> outer_scopes = {-1};
  std::vector<Variable> variables;
  std::map<std::pair<int, std::string_view>, Label> labels;
  std::vector<Statement> statements;
  std::vector<SourceLine> lines;
};

struct Definition {
  std::string_view name;
  bool is_kernel = false;
  std::vector<Variable> results;
  std::vector<Variable> parameters;
  std::string_view body;  ///< Between its braces. It has no data if the function is only declared.
};

struct Syntax {
  std::string_view text;
  std::vector<Variable> variables;
  std::vector<Definition> functions;
  std::map<int64_t, std::string> files;

  /// The line of the text on which this part of it starts.
  [[nodiscard]] int64_t line_of(std::string_view part) const;
};

/// Both throw InvalidArgument for damaged text. A body is parsed only once a kernel needs it.
Syntax parse_module(std::string_view text);
Body parse_body(const Syntax& module, const Definition& function);

}  // namespace cubind::emulator
