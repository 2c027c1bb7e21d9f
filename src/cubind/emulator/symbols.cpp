#include "cubind/emulator/symbols.h"

#include <charconv>

#include "cubind/base/error.h"
#include "cubind/plan/plan.h"

namespace cubind::emulator {
namespace {

constexpr uint32_t kMaxRows = 1 << 18;

/// Each scope has two tables of registers. The second has the upper halves of b128, which a shifted term names.
int table_for(const Variable& variable, const Term& term) { return 2 * variable.scope + (term.shift != 0 ? 1 : 0); }

}  // namespace

Row Layout::new_row() {
  if (program.rows == kMaxRows)
    throw Unsupported("the emulator takes kernels of up to ", kMaxRows, " registers of PTX");
  return Row{program.rows++};
}

Row Layout::preset(uint64_t value, Special special) {
  const auto [found, is_new] = presets.try_emplace({special, value});
  if (is_new) program.presets.push_back({found->second = new_row(), special, value});
  return found->second;
}

Symbols::Symbols(Layout& layout, size_t function, const Body& body)
    : layout_(layout),
      routine_(layout.program.routines[function]),
      body_(body),
      scopes_(body.outer_scopes.size()),
      registers_(2 * body.outer_scopes.size()) {
  Program& program = layout.program;
  const Definition& definition = program.module->syntax.functions[function];
  routine_.entry = program.code.size();
  const auto place = [&](const Variable& variable) {
    const int64_t offset = frame_offsets_[&variable] = align_up(routine_.frame_bytes, variable.alignment);
    routine_.frame_bytes = offset + variable.bytes;
    routine_.frame_alignment = std::max(routine_.frame_alignment, variable.alignment);
    return Extent{offset, variable.bytes};
  };
  int64_t argument_bytes = 0;
  for (const Variable& parameter : definition.parameters) {
    scopes_[0][parameter.name] = &parameter;
    if (!definition.is_kernel) {
      routine_.parameters.push_back(place(parameter));
      continue;
    }
    const int64_t offset = argument_offsets_[&parameter] = align_up(argument_bytes, parameter.alignment);
    program.arguments.push_back({offset, parameter.bytes});
    argument_bytes = offset + parameter.bytes;
    if (argument_bytes > kMaxArgumentBytes) throw InvalidArgument(program.name, " has too many bytes of parameters");
  }
  for (const Variable& result : definition.results) {
    scopes_[0][result.name] = &result;
    routine_.results.push_back(place(result));
  }
  for (const Variable& variable : body.variables) {
    scopes_[variable.scope][variable.name] = &variable;
    if (variable.space == Space::kLocal || variable.space == Space::kParam) place(variable);
  }
}

const Variable* Symbols::find(std::string_view name, int scope) const {
  const std::string_view stem = name.substr(0, name.find_last_not_of("0123456789") + 1);
  int64_t number = INT64_MAX;
  std::from_chars(name.data() + stem.size(), name.data() + name.size(), number);
  for (; scope >= 0; scope = body_.outer_scopes[scope]) {
    const auto& names = scopes_[scope];
    if (const auto exact = names.find(name); exact != names.end()) return exact->second;
    if (const auto range = names.find(stem); range != names.end() && number < range->second->numbered) {
      return range->second;
    }
  }
  const LoadedModule& module = *layout_.program.module;
  const auto found = module.variables.find(name);
  return found == module.variables.end() ? nullptr : &module.syntax.variables[found->second];
}

Space Symbols::space_of(const Variable& variable) const {
  return frame_offsets_.contains(&variable) ? Space::kLocal : variable.space;
}

Row Symbols::register_row(int scope, std::string_view name) {
  const auto [found, is_new] = registers_[scope].try_emplace(name);
  if (is_new) found->second = layout_.new_row();
  return found->second;
}

Row Symbols::address_row(const Variable& variable, const Term& term) {
  if (const auto found = frame_offsets_.find(&variable); found != frame_offsets_.end()) {
    const uint64_t offset = found->second + term.bits;
    const auto known = std::ranges::find(routine_.frame_addresses, offset, &std::pair<Row, uint64_t>::second);
    if (known != routine_.frame_addresses.end()) return known->first;
    return routine_.frame_addresses.emplace_back(layout_.new_row(), offset).first;
  }
  if (const auto found = argument_offsets_.find(&variable); found != argument_offsets_.end()) {
    return layout_.preset(base_of(kArgumentWindow) + found->second + term.bits);
  }
  if (const auto found = layout_.shared_offsets.find(&variable); found != layout_.shared_offsets.end()) {
    return layout_.preset(found->second + term.bits, shared_base);
  }
  const auto address = layout_.program.module->address_of(variable.name);
  if (!address) throw Unsupported("the emulator takes global variables only outside functions, unlike ", variable.name);
  return layout_.preset(*address + term.bits);
}

Row Symbols::value(const Term& term, Type type, int scope) {
  if (term.kind == Term::Kind::kList || term.kind == Term::Kind::kAddress) {
    throw InvalidArgument("expected a register or a number");
  }
  if (term.kind != Term::Kind::kName) return layout_.preset(bits_of(term, type));
  if (const Variable* variable = find(term.name, scope)) {
    if (variable->space != Space::kRegister) return address_row(*variable, term);
    if (term.bits != 0) throw Unsupported("the emulator does not add offsets to registers");
    return register_row(table_for(*variable, term), term.name);
  }
  if (const auto function = layout_.program.module->address_of(term.name)) return layout_.preset(*function);
  if (const Special special = special_register(term.name)) return layout_.preset(0, special);
  throw Unsupported("the emulator does not know ", term.name);
}

Row Symbols::target(const Term& term, int scope) {
  if (term.name == "_") return register_row(0, term.name);
  const Variable* variable = term.kind == Term::Kind::kName ? find(term.name, scope) : nullptr;
  if (variable == nullptr || variable->space != Space::kRegister) throw InvalidArgument("expected a register to write");
  return register_row(table_for(*variable, term), term.name);
}

const Label& Symbols::label(const Term& term, int scope) const {
  for (; scope >= 0; scope = body_.outer_scopes[scope]) {
    if (const auto found = body_.labels.find({scope, term.name}); found != body_.labels.end()) return found->second;
  }
  throw InvalidArgument("there is no label ", term.name);
}

}  // namespace cubind::emulator
