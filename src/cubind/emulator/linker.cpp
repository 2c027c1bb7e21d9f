// Finds what a kernel can reach, lays out its shared memory, and decodes its instructions.
#include <deque>
#include <ranges>
#include <set>

#include "cubind/base/error.h"
#include "cubind/emulator/decoder.h"
#include "cubind/emulator/report.h"

namespace cubind::emulator {
namespace {

constexpr size_t kMaxInstructions = size_t{1} << 22;

struct Reached {
  std::deque<std::pair<size_t, Body>> functions;  ///< Each comes after one of its callers.
  std::vector<const Variable*> shared;
};

Reached reached_from(const LoadedModule& module, std::string_view kernel) {
  Reached reached;
  std::set<std::string_view> seen = {kernel};
  std::deque<std::string_view> waiting = {kernel};
  const auto add_names = [&](const std::vector<Term>& terms) {
    for (const Term& outer : terms) {
      const Term& term = outer.parts.empty() ? outer : outer.parts.front();
      if (module.address_of(term.name) && seen.insert(term.name).second) waiting.push_back(term.name);
    }
  };
  for (; !waiting.empty(); waiting.pop_front()) {
    if (const auto found = module.variables.find(waiting.front()); found != module.variables.end()) {
      const Variable& variable = module.syntax.variables[found->second];
      if (variable.space == Space::kShared) reached.shared.push_back(&variable);
      add_names(variable.initial);
    }
    const auto found = module.functions.find(waiting.front());
    if (found == module.functions.end()) continue;
    const Definition& function = module.syntax.functions[found->second];
    if (function.body.data() == nullptr || (function.is_kernel && function.name != kernel)) continue;
    const Body& body = reached.functions.emplace_back(found->second, parse_body(module.syntax, function)).second;
    for (const Statement& statement : body.statements) add_names(statement.operands);
    for (const Variable& variable : body.variables) {
      if (variable.space == Space::kShared) reached.shared.push_back(&variable);
    }
  }
  return reached;
}

/// Gaps catch an index that runs from one array into the next. They keep every alignment, and leave the addresses
/// within the 256 KiB that wgmma can name.
void lay_out_shared(const std::vector<const Variable*>& variables, Layout& layout) {
  constexpr int64_t kGapBytes = 1024;
  constexpr size_t kMaxGaps = 16;
  Program& program = layout.program;
  int64_t& end = program.dynamic_shared_offset;
  int64_t dynamic_alignment = 16;
  for (const Variable* variable : variables) {
    if (variable->bytes == 0) {
      dynamic_alignment = std::max(dynamic_alignment, variable->alignment);
      continue;
    }
    const int64_t offset = layout.shared_offsets[variable] = align_up(end, variable->alignment);
    program.shared.push_back({variable->name, {offset, variable->bytes}});
    end = offset + variable->bytes + (program.shared.size() <= kMaxGaps ? kGapBytes : 0);
    if (end > 1 << 20) throw InvalidArgument(program.name, " declares more shared memory than any GPU has");
  }
  end = align_up(end, dynamic_alignment);
  for (const Variable* variable : variables) layout.shared_offsets.try_emplace(variable, end);
}

void decode_function(Layout& layout, size_t function, const Body& body) {
  Program& program = layout.program;
  Routine& routine = program.routines[function];
  routine.is_linked = true;
  routine.first_row = program.rows;
  Symbols symbols(layout, function, body);
  const auto first_line = static_cast<int>(program.lines.size());
  const auto renumbered = [&](int line) { return line < 0 ? line : first_line + line; };
  for (const SourceLine& line : body.lines) program.lines.push_back({line.file, line.line, renumbered(line.caller)});
  const auto add = [&](const Statement& statement) {
    if (program.code.size() == kMaxInstructions) {
      throw Unsupported("the emulator takes kernels of up to ", kMaxInstructions, " instructions");
    }
    program.code.push_back({.text = statement.text, .line = renumbered(statement.line)});
    const auto where = [&] { return concat(", in ", program.name, source_of(program, program.code.size() - 1)); };
    try {
      decode(statement, symbols, program.code.back());
    } catch (const InvalidArgument& error) {
      throw InvalidArgument("this PTX is damaged: ", error.what(), where());
    } catch (const Unsupported& error) {
      throw Unsupported(error.what(), where());
    }
  };
  for (const Statement& statement : body.statements) add(statement);
  const std::string_view text = program.module->syntax.functions[function].body;
  add({.text = text.substr(text.size()), .words = {"ret"}});
  routine.end_row = program.rows;
}

}  // namespace

Program link(const LoadedModule& module, std::string_view symbol, std::string name) {
  const Reached reached = reached_from(module, symbol);
  if (reached.functions.empty() || module.syntax.functions[reached.functions[0].first].name != symbol ||
      !module.syntax.functions[reached.functions[0].first].is_kernel) {
    throw InvalidArgument("this PTX has no kernel ", symbol);
  }
  Program program{.name = std::move(name), .module = &module, .kernel = reached.functions[0].first};
  program.routines.resize(module.syntax.functions.size());
  Layout layout{program};
  lay_out_shared(reached.shared, layout);
  // Lanes at lower addresses run first, so those in a call catch up with those that did not make it.
  for (const auto& [function, body] : std::views::reverse(reached.functions)) decode_function(layout, function, body);
  return program;
}

}  // namespace cubind::emulator
