// Reads the tokens, numbers and operands of PTX.
#pragma once

#include "cubind/emulator/syntax.h"
#include "cubind/jit/ptx_tokens.h"

namespace cubind::emulator {

inline constexpr int kMaxNesting = 64;

class TermReader {
 public:
  TermReader(const Syntax& module, std::string_view part) : module_(module), tokens_(part), token_(tokens_.next()) {}

  /// Empty at the end.
  [[nodiscard]] std::string_view peek() const { return token_; }
  std::string_view next();
  bool take(std::string_view token);
  void expect(std::string_view token);
  /// Goes past the next `token`.
  void skip_through(std::string_view token);
  /// After an opening brace, goes past the one that closes it, and gives what lies between them.
  std::string_view skip_braces();
  [[noreturn]] void fail(std::string_view expected) const;

  std::string_view name();
  /// A modifier without its dot, such as "shared::cta".
  std::string_view modifier();
  /// A number of 0 to 2^40.
  int64_t size();
  /// In a call, parentheses make a list.
  Term operand(bool is_in_call = false, int depth = 0);
  /// Adds every value in braces, however they nest.
  void initializer(std::vector<Term>& values, int depth = 0);

 private:
  std::vector<Term> operands_until(std::string_view closer, int depth);
  Term sum(int depth);
  Term product(int depth);
  Term factor(int depth);
  Term number();

  const Syntax& module_;
  PtxTokens tokens_;
  std::string_view token_;
};

}  // namespace cubind::emulator
