#include "cubind/emulator/decoder.h"

#include <algorithm>
#include <cfenv>

#include "cubind/base/error.h"

namespace cubind::emulator {
namespace {

using OpcodeTable = std::map<std::string_view, Action (*)(Decoder&)>;

const OpcodeTable* table_of(std::initializer_list<Opcodes> groups) {
  auto* table = new OpcodeTable;
  for (const Opcodes& group : groups) {
    for (const Opcode& opcode : group) table->emplace(opcode.name, opcode.decode);
  }
  return table;
}

bool names_float(std::string_view word) { return find_type(word).value_or(kB32).is_float(); }

}  // namespace

void decode(const Statement& statement, Symbols& symbols, Instruction& instruction) {
  static const OpcodeTable* floating = table_of({floating_opcodes()});
  static const OpcodeTable* others =
      table_of({atomic_opcodes(), barrier_opcodes(), bit_opcodes(), comparison_opcodes(), control_opcodes(),
                conversion_opcodes(), copy_opcodes(), integer_opcodes(), lane_opcodes(), mbarrier_opcodes(),
                memory_opcodes(), mma_opcodes(), tensor_map_opcodes(), wgmma_opcodes()});
  Decoder decoder(statement, symbols, instruction);
  std::vector<std::string_view>& words = decoder.words_;
  const OpcodeTable& table =
      floating->contains(words[0]) && std::ranges::any_of(words, names_float) ? *floating : *others;
  constexpr size_t kLongestName = 5;
  Action (*chosen)(Decoder&) = nullptr;
  size_t chosen_length = 0;
  std::string name;
  for (size_t length = 1; length <= std::min(words.size(), kLongestName); ++length, name += '.') {
    const auto found = table.find(name += words[length - 1]);
    if (found != table.end()) std::tie(chosen, chosen_length) = std::pair(found->second, length);
  }
  decoder.require(chosen != nullptr);
  words.erase(words.begin(), words.begin() + chosen_length);
  if (statement.guard) instruction.guard = decoder.predicate(*statement.guard);
  instruction.run = chosen(decoder);
  decoder.require(words.empty());
}

void Decoder::refuse() const {
  throw Unsupported("the emulator does not know the instruction ", join(statement_.words, "."));
}

bool Decoder::take(std::string_view word) { return take_one({word}) == 0; }

int Decoder::take_one(std::initializer_list<std::string_view> words) {
  const auto found = std::ranges::find_first_of(words_, words);
  if (found == words_.end()) return -1;
  const auto position = static_cast<int>(std::ranges::find(words, *found) - words.begin());
  words_.erase(found);
  return position;
}

std::string_view Decoder::take_prefixed(std::string_view prefix) {
  const auto found = std::ranges::find_if(words_, [&](std::string_view word) { return word.starts_with(prefix); });
  if (found == words_.end()) return {};
  const std::string_view word = *found;
  words_.erase(found);
  return word;
}

void Decoder::ignore(std::initializer_list<std::string_view> prefixes) {
  for (const std::string_view prefix : prefixes) {
    std::erase_if(words_, [&](std::string_view word) { return word.starts_with(prefix); });
  }
}

Type Decoder::type() {
  for (auto word = words_.begin(); word != words_.end(); ++word) {
    if (const auto type = find_type(*word)) return words_.erase(word), *type;
  }
  refuse();
}

int64_t Decoder::types_left() const {
  return std::ranges::count_if(words_, [](std::string_view word) { return find_type(word).has_value(); });
}

Space Decoder::space() {
  using enum Space;
  constexpr std::array kSpaces = {kGeneric, kGlobal, kConst, kLocal, kParam, kParam, kParam, kShared, kShared, kShared};
  return kSpaces.at(1 + take_one({"global", "const", "local", "param", "param::entry", "param::func", "shared",
                                  "shared::cta", "shared::cluster"}));
}

std::optional<Rounding> Decoder::rounding() {
  const int position = take_one({"rn", "rz", "rm", "rp", "rna"});
  if (position < 0) return std::nullopt;
  return static_cast<Rounding>(position);
}

int Decoder::vector() { return 1 << (1 + take_one({"v2", "v4", "v8"})); }

const Term& Decoder::term(size_t operand) const {
  if (operand >= count()) throw InvalidArgument("an operand is missing");
  return statement_.operands[operand];
}

std::span<const Term> Decoder::parts(size_t operand) const {
  const Term& whole = term(operand);
  return whole.kind == Term::Kind::kList ? std::span(whole.parts) : std::span(&whole, 1);
}

std::span<const Term> Decoder::exactly(size_t operand, size_t count) const {
  const auto terms = parts(operand);
  if (terms.size() != count) throw InvalidArgument("operand ", operand + 1, " must have ", count, " elements");
  return terms;
}

Row Decoder::source(const Term& term, Type type) {
  require(!term.is_negated);
  return instruction.reads.emplace_back(symbols_.value(term, type, statement_.scope));
}

Row Decoder::source_or(size_t operand, uint64_t otherwise) {
  return operand < count() ? source(operand) : symbols_.layout().preset(otherwise);
}

std::vector<Row> Decoder::sources(size_t operand, size_t count, Type type) {
  std::vector<Row> rows;
  for (const Term& part : exactly(operand, count)) rows.push_back(source(part, type));
  return rows;
}

Row Decoder::target(const Term& term) {
  return instruction.writes.emplace_back(symbols_.target(term, statement_.scope));
}

std::vector<Row> Decoder::targets(size_t operand, size_t count) {
  std::vector<Row> rows;
  for (const Term& part : exactly(operand, count)) rows.push_back(target(part));
  return rows;
}

std::pair<Row, Row> Decoder::target_pair(size_t operand) {
  if (parts(operand).size() == 1) return {target(operand), target({.kind = Term::Kind::kName, .name = "_"})};
  const std::vector<Row> rows = targets(operand, 2);
  return {rows[0], rows[1]};
}

Predicate Decoder::predicate(const Term& term) {
  return {symbols_.value(term, kB32, statement_.scope), term.is_negated};
}

Address Decoder::address(size_t operand, Space space) {
  const Term& whole = term(operand);
  if (whole.kind != Term::Kind::kAddress || whole.parts.empty()) throw InvalidArgument("expected an address");
  Term base = whole.parts.front();
  const uint64_t offset = std::exchange(base.bits, 0);
  const Variable* named = variable(base);
  if (named != nullptr && named->space != Space::kRegister) space = symbols_.space_of(*named);
  return {space, source(base), offset};
}

int64_t Decoder::constant(size_t operand) const {
  if (term(operand).kind != Term::Kind::kInteger) throw InvalidArgument("operand ", operand + 1, " must be a number");
  return static_cast<int64_t>(term(operand).bits);
}

std::vector<uint32_t> Decoder::labels(size_t operand) const {
  const Label& label = symbols_.label(term(operand), statement_.scope);
  if (label.targets.empty()) return {symbols_.address_of(label)};
  std::vector<uint32_t> addresses;
  for (const Term& each : label.targets)
    addresses.push_back(symbols_.address_of(symbols_.label(each, statement_.scope)));
  return addresses;
}

Action no_effect(Decoder& decoder) {
  decoder.ignore({""});
  return [](Warp& /*warp*/) {};
}

Action with_rounding(Rounding rounding, Action action) {
  if (rounding == Rounding::kNearest) return action;
  const int mode =
      rounding == Rounding::kZero ? FE_TOWARDZERO : (rounding == Rounding::kDown ? FE_DOWNWARD : FE_UPWARD);
  return [mode, action = std::move(action)](Warp& warp) {
    std::fesetround(mode);
    action(warp);
    std::fesetround(FE_TONEAREST);
  };
}

}  // namespace cubind::emulator
