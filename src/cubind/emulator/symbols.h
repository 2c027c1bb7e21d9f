// What the names in a function mean, and the rows that hold their values.
#pragma once

#include <unordered_map>

#include "cubind/emulator/program.h"

namespace cubind::emulator {

/// What the functions of one program share.
struct Layout {
  Program& program;
  std::map<const Variable*, int64_t> shared_offsets;
  std::map<std::pair<Special, uint64_t>, Row> presets;

  Row new_row();
  Row preset(uint64_t value, Special special = nullptr);
};

/// A lookup that fails throws InvalidArgument.
class Symbols {
 public:
  /// Lays out the function's frame. Its instructions start at the end of the program's code.
  Symbols(Layout& layout, size_t function, const Body& body);

  [[nodiscard]] Layout& layout() const { return layout_; }
  /// Null if no register or variable has that name.
  [[nodiscard]] const Variable* find(std::string_view name, int scope) const;
  /// The space that a variable's address is in. A function's parameters are in local memory.
  [[nodiscard]] Space space_of(const Variable& variable) const;

  /// The row of a register, a constant or an address.
  Row value(const Term& term, Type type, int scope);
  /// That of a register alone. "_" has one that nothing reads.
  Row target(const Term& term, int scope);
  [[nodiscard]] const Label& label(const Term& term, int scope) const;
  [[nodiscard]] uint32_t address_of(const Label& label) const { return routine_.entry + label.statement; }

 private:
  Row address_row(const Variable& variable, const Term& term);
  Row register_row(int scope, std::string_view name);

  Layout& layout_;
  Routine& routine_;
  const Body& body_;
  std::vector<std::map<std::string_view, const Variable*>> scopes_;
  std::vector<std::unordered_map<std::string_view, Row>> registers_;
  std::map<const Variable*, int64_t> frame_offsets_;
  std::map<const Variable*, int64_t> argument_offsets_;
};

}  // namespace cubind::emulator
