// Turns a statement into an Action. Each file of instructions/ has a table of opcodes, whose functions read the
// modifiers and operands from a Decoder.
#pragma once

#include <span>

#include "cubind/emulator/symbols.h"
#include "cubind/emulator/warp.h"

namespace cubind::emulator {

struct Address {
  Space space = Space::kGeneric;
  Row base{};
  uint64_t offset = 0;

  [[nodiscard]] uint64_t in(Warp& warp, int lane) const { return warp[base][lane] + offset; }
};

/// A modifier that nothing takes makes the instruction unknown. Operands are numbered from 0.
class Decoder {
 public:
  Decoder(const Statement& statement, Symbols& symbols, Instruction& instruction)
      : instruction(instruction), statement_(statement), symbols_(symbols), words_(statement.words) {}

  bool take(std::string_view word);
  /// The position in `words` of the first modifier that is one of them, or -1.
  int take_one(std::initializer_list<std::string_view> words);
  /// Takes the first modifier that starts so, and gives it whole. Empty if there is none.
  std::string_view take_prefixed(std::string_view prefix);
  /// The same for all of them.
  void ignore(std::initializer_list<std::string_view> prefixes);
  /// These take the first one that is left.
  Type type();
  Space space();
  std::optional<Rounding> rounding();
  [[nodiscard]] int64_t types_left() const;
  /// The length in .v2, .v4 or .v8, or else 1.
  int vector();
  [[noreturn]] void refuse() const;
  void require(bool is_known) const {
    if (!is_known) refuse();
  }

  [[nodiscard]] size_t count() const { return statement_.operands.size(); }
  [[nodiscard]] const Term& term(size_t operand) const;
  /// The parts of a list, or else the operand itself.
  [[nodiscard]] std::span<const Term> parts(size_t operand) const;
  [[nodiscard]] const Variable* variable(const Term& term) const { return symbols_.find(term.name, statement_.scope); }
  [[nodiscard]] const LoadedModule& module() const { return *symbols_.layout().program.module; }

  Row source(const Term& term, Type type = kB32);
  Row source(size_t operand, Type type = kB32) { return source(only(operand), type); }
  /// `otherwise` stands in for an operand that is left out.
  Row source_or(size_t operand, uint64_t otherwise);
  std::vector<Row> sources(size_t operand, size_t count, Type type = kB32);
  Row target(const Term& term);
  Row target(size_t operand) { return target(only(operand)); }
  std::vector<Row> targets(size_t operand, size_t count);
  /// For "d|p", where p may be left out.
  std::pair<Row, Row> target_pair(size_t operand);
  Predicate predicate(const Term& term);
  Address address(size_t operand, Space space);
  [[nodiscard]] int64_t constant(size_t operand) const;
  /// The address of a label, or those in the table that it names.
  [[nodiscard]] std::vector<uint32_t> labels(size_t operand) const;

  Instruction& instruction;

 private:
  friend void decode(const Statement& statement, Symbols& symbols, Instruction& instruction);
  [[nodiscard]] std::span<const Term> exactly(size_t operand, size_t count) const;
  [[nodiscard]] const Term& only(size_t operand) const { return exactly(operand, 1).front(); }

  const Statement& statement_;
  Symbols& symbols_;
  std::vector<std::string_view> words_;
};

struct Opcode {
  std::string_view name;  ///< Its first words, such as "cp.async.bulk". The longest that fits is taken.
  Action (*decode)(Decoder&);
};

using Opcodes = std::vector<Opcode>;

/// These serve a statement with a floating-point type, before the others.
Opcodes floating_opcodes();

Opcodes atomic_opcodes();
Opcodes barrier_opcodes();
Opcodes bit_opcodes();
Opcodes comparison_opcodes();
Opcodes control_opcodes();
Opcodes conversion_opcodes();
Opcodes copy_opcodes();
Opcodes integer_opcodes();
Opcodes lane_opcodes();
Opcodes mbarrier_opcodes();
Opcodes memory_opcodes();
Opcodes mma_opcodes();
Opcodes tensor_map_opcodes();
Opcodes wgmma_opcodes();

void decode(const Statement& statement, Symbols& symbols, Instruction& instruction);

/// For hints, which change no result.
Action no_effect(Decoder& decoder);

/// target = function(sources...) in each active lane.
template <class Function, class... Rows>
Action lanewise(Function function, Row target, Rows... sources) {
  return [=](Warp& warp) {
    const auto compute = [function, lanes = warp.active](uint64_t* results, const auto*... values) {
      for (const int lane : Lanes(lanes)) results[lane] = function(values[lane]...);
    };
    compute(warp[target], warp[sources]...);
  };
}

/// The same for an instruction whose operands are its target and kSources values of one type.
template <size_t kSources, class Function>
Action lanewise(Decoder& decoder, Type type, Function function) {
  decoder.require(decoder.count() == kSources + 1);
  return [&]<size_t... kAt>(std::index_sequence<kAt...>) {
    return lanewise(function, decoder.target(0), decoder.source(kAt + 1, type)...);
  }(std::make_index_sequence<kSources>());
}

/// Applies a function of elements to each half of a packed type.
template <class Function>
auto for_each_half(Type type, Function function) {
  return [=](auto... values) -> uint64_t {
    if (type.count == 1) return function(values...);
    return (function(values...) & low_bits(type.bits)) | function(values >> type.bits...) << type.bits;
  };
}

/// Runs an action with the host's arithmetic in a rounding mode.
Action with_rounding(Rounding rounding, Action action);

}  // namespace cubind::emulator
