#include "cubind/emulator/term_reader.h"

#include <charconv>

#include "cubind/base/error.h"

namespace cubind::emulator {
namespace {

bool starts_with_digit(std::string_view token) { return !token.empty() && token[0] >= '0' && token[0] <= '9'; }

const char* end_of(std::string_view text) { return text.data() + text.size(); }

}  // namespace

int64_t Syntax::line_of(std::string_view part) const { return std::count(text.data(), part.data(), '\n') + 1; }

std::string_view TermReader::next() {
  if (token_.empty()) fail("more");
  return std::exchange(token_, tokens_.next());
}

bool TermReader::take(std::string_view token) {
  if (token_ != token) return false;
  next();
  return true;
}

void TermReader::expect(std::string_view token) {
  if (!take(token)) fail(concat("\"", token, "\""));
}

void TermReader::skip_through(std::string_view token) {
  while (!take(token)) next();
}

std::string_view TermReader::skip_braces() {
  const char* start = token_.data();
  for (int64_t depth = 1;;) {
    const std::string_view token = next();
    if (token == "{") ++depth;
    if (token == "}" && --depth == 0) return {start, token.data()};
  }
}

void TermReader::fail(std::string_view expected) const {
  throw InvalidArgument("line ", module_.line_of(token_), " of this PTX is damaged: expected ", expected,
                        ", but found ", token_.empty() ? "the end" : concat("\"", token_.substr(0, 80), "\""));
}

std::string_view TermReader::name() {
  const char first = token_.empty() ? ' ' : token_[0];
  if (std::isalpha(static_cast<unsigned char>(first)) == 0 && first != '_' && first != '$' && first != '%') {
    fail("a name");
  }
  return next();
}

std::string_view TermReader::modifier() {
  std::string_view word = next().substr(1);
  while (take(":")) {
    expect(":");
    word = {word.data(), end_of(next())};
  }
  return word;
}

int64_t TermReader::size() {
  const Term term = number();
  if (term.kind != Term::Kind::kInteger || term.bits > uint64_t{1} << 40) fail("a size before this");
  return static_cast<int64_t>(term.bits);
}

Term TermReader::number() {
  if (!starts_with_digit(token_)) fail("a number");
  std::string_view digits = token_;
  Term term;
  int base = digits[0] == '0' ? 8 : 10;
  const int prefix = digits.size() > 2 && base == 8 ? std::tolower(static_cast<unsigned char>(digits[1])) : 0;
  if (prefix == 'x' || prefix == 'f' || prefix == 'd' || prefix == 'b') {
    base = prefix == 'b' ? 2 : 16;
    if (prefix == 'f') term.kind = Term::Kind::kFloat32;
    if (prefix == 'd') term.kind = Term::Kind::kFloat64;
    digits.remove_prefix(2);
  } else {
    // A decimal fraction is several tokens.
    double value = 0;
    const char* end = std::from_chars(digits.data(), end_of(module_.text), value).ptr;
    if (std::string_view(digits.data(), end).find_first_of(".eE") != std::string_view::npos) {
      while (!token_.empty() && token_.data() < end) next();
      return {.kind = Term::Kind::kFloat64, .bits = std::bit_cast<uint64_t>(value)};
    }
  }
  if (digits.ends_with('U')) digits.remove_suffix(1);
  const auto [end, error] = std::from_chars(digits.data(), end_of(digits), term.bits, base);
  if (end != end_of(digits) || error != std::errc()) fail("a number of at most 64 bits");
  next();
  return term;
}

Term TermReader::factor(int depth) {
  if (depth > kMaxNesting) fail("less nesting");
  if (take("(")) {
    Term inner = sum(depth + 1);
    expect(")");
    return inner;
  }
  if (token_ == "-" || token_ == "~" || token_ == "!" || token_ == "+") {
    const char sign = next()[0];
    Term term = factor(depth + 1);
    if (term.kind == Term::Kind::kName) {
      if (sign != '!') fail("a number after the sign before this");
      term.is_negated = true;
    } else if (sign == '-' && term.kind != Term::Kind::kInteger) {
      term.bits ^= uint64_t{1} << (term.kind == Term::Kind::kFloat32 ? 31 : 63);
    } else if (sign != '+') {
      term.bits = sign == '!' ? static_cast<uint64_t>(term.bits == 0) : ~term.bits + (sign == '-' ? 1 : 0);
    }
    return term;
  }
  if (starts_with_digit(token_)) return number();
  std::string_view word = name();
  if (word == "WARP_SZ") return {.bits = 32};
  if (word == "generic" && token_ == "(") return factor(depth + 1);
  if (token_.starts_with('.') && token_.data() == end_of(word)) word = {word.data(), end_of(next())};
  return {.kind = Term::Kind::kName, .name = word};
}

Term TermReader::product(int depth) {
  Term term = factor(depth);
  while (term.kind == Term::Kind::kInteger && take("*")) {
    const Term other = factor(depth);
    if (other.kind != Term::Kind::kInteger) fail("an integer before this");
    term.bits *= other.bits;
  }
  return term;
}

Term TermReader::sum(int depth) {
  Term term = product(depth);
  while (token_ == "+" || token_ == "-") {
    const Term other = product(depth);
    if (other.kind != Term::Kind::kInteger) fail("an integer before this");
    term.bits += other.bits;
  }
  return term;
}

std::vector<Term> TermReader::operands_until(std::string_view closer, int depth) {
  std::vector<Term> terms;
  while (!take(closer)) {
    if (!terms.empty()) expect(",");
    terms.push_back(operand(false, depth + 1));
  }
  return terms;
}

Term TermReader::operand(bool is_in_call, int depth) {
  if (depth > kMaxNesting) fail("less nesting");
  if (take("[")) return {.kind = Term::Kind::kAddress, .parts = operands_until("]", depth)};
  if (take("{")) return {.kind = Term::Kind::kList, .parts = operands_until("}", depth)};
  if (is_in_call && take("(")) return {.kind = Term::Kind::kList, .parts = operands_until(")", depth)};
  Term term = sum(depth);
  if (take("|")) return {.kind = Term::Kind::kList, .parts = {term, sum(depth)}};
  return term;
}

void TermReader::initializer(std::vector<Term>& values, int depth) {
  if (depth > kMaxNesting) fail("less nesting");
  if (take("{")) {
    while (!take("}")) {
      initializer(values, depth + 1);
      take(",");
    }
    return;
  }
  Term value = sum(depth);
  if (token_ == "(") {
    const auto shift = static_cast<uint8_t>(std::countr_zero(value.bits) % 64);
    value = factor(depth);
    value.shift = shift;
  }
  values.push_back(std::move(value));
}

}  // namespace cubind::emulator
