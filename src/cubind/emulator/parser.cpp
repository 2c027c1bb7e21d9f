// Reads the declarations and statements of PTX.
#include <array>

#include "cubind/base/error.h"
#include "cubind/emulator/term_reader.h"

namespace cubind::emulator {
namespace {

constexpr int64_t kMaxVariableBytes = int64_t{1} << 30;

std::optional<Space> space_named(std::string_view directive) {
  constexpr std::array<std::string_view, 6> kNames = {".global", ".const", ".param", ".shared", ".local", ".reg"};
  const auto* found = std::ranges::find(kNames, directive);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Space>(found - kNames.begin() + 1);
}

/// What precedes the names in a declaration.
Variable read_variable_type(TermReader& reader) {
  const auto space = space_named(reader.peek());
  if (!space) reader.fail("a declaration");
  reader.next();
  Variable variable{.space = *space};
  int64_t elements = 1;
  bool is_about_target = false;
  while (reader.peek().starts_with('.')) {
    const std::string_view word = reader.modifier();
    if (word == "align") {
      const int64_t alignment = reader.size();
      if (!std::has_single_bit<uint64_t>(alignment) || alignment > 1 << 16) reader.fail("an alignment before this");
      if (!is_about_target) variable.alignment = alignment;
    } else if (word == "attribute") {
      reader.skip_through(")");
    } else if (word == "v2" || word == "v4") {
      elements = word[1] - '0';
    } else if (const auto type = find_type(word)) {
      variable.type = *type;
      variable.bytes = type->bytes() * elements;
    } else if (word == "b128") {
      variable.bytes = 16;
    } else if (word == "ptr") {
      is_about_target = true;
    } else if (!is_about_target) {
      throw Unsupported("the emulator does not know variables that are .", word);
    }
  }
  if (variable.bytes == 0) reader.fail("a type");
  variable.alignment = std::max(variable.alignment, variable.bytes);
  return variable;
}

Variable read_variable(TermReader& reader, Variable variable) {
  variable.name = reader.name();
  if (reader.take("<")) {
    variable.numbered = reader.size();
    reader.expect(">");
  }
  while (reader.take("[")) {
    const int64_t count = reader.peek() == "]" ? 0 : reader.size();
    variable.bytes *= std::min(count, kMaxVariableBytes + 1);
    if (variable.bytes > kMaxVariableBytes) {
      throw Unsupported("the emulator takes variables of up to ", kMaxVariableBytes, " bytes, but not ", variable.name);
    }
    reader.expect("]");
  }
  if (reader.take("=")) reader.initializer(variable.initial);
  variable.bytes = std::max<int64_t>(variable.bytes, std::ssize(variable.initial) * variable.type.bytes());
  return variable;
}

void read_declaration(TermReader& reader, int scope, std::vector<Variable>& variables) {
  Variable type = read_variable_type(reader);
  type.scope = scope;
  do {
    variables.push_back(read_variable(reader, type));
  } while (reader.take(","));
  reader.expect(";");
}

std::vector<Variable> read_parameters(TermReader& reader) {
  std::vector<Variable> parameters;
  if (!reader.take("(")) return parameters;
  while (!reader.take(")")) {
    if (!parameters.empty()) reader.expect(",");
    if (reader.peek() == ".reg") throw Unsupported("the emulator does not know parameters that are .reg");
    if (reader.peek() != ".param") reader.fail("a parameter");
    parameters.push_back(read_variable(reader, read_variable_type(reader)));
  }
  return parameters;
}

Definition read_function(TermReader& reader) {
  Definition function{.is_kernel = reader.next() == ".entry"};
  function.results = read_parameters(reader);
  function.name = reader.name();
  function.parameters = read_parameters(reader);
  // Launch bounds and the like are checked when a launch is planned.
  while (!reader.take(";")) {
    if (reader.take(".pragma")) {
      reader.skip_through(";");
    } else if (reader.next() == "{") {
      function.body = reader.skip_braces();
      break;
    }
  }
  return function;
}

void read_file_name(TermReader& reader, Syntax& module) {
  const int64_t number = reader.size();
  if (reader.peek().size() < 2 || !reader.peek().starts_with('"')) reader.fail("a file name");
  const std::string_view quoted = reader.next();
  module.files[number] = quoted.substr(1, quoted.size() - 2);
  while (reader.take(",")) reader.size();
}

class BodyParser {
 public:
  BodyParser(const Syntax& module, std::string_view text) : reader_(module, text) {}

  Body parse() && {
    int depth = 0;
    while (!reader_.peek().empty()) {
      if (reader_.take("{")) {
        if (++depth > kMaxNesting) reader_.fail("less nesting");
        body_.outer_scopes.push_back(std::exchange(scope_, static_cast<int>(body_.outer_scopes.size())));
      } else if (depth > 0 && reader_.take("}")) {
        --depth;
        scope_ = body_.outer_scopes[scope_];
      } else if (reader_.take(".loc")) {
        read_location();
      } else if (reader_.take(".pragma")) {
        reader_.skip_through(";");
      } else if (reader_.peek().starts_with('.')) {
        read_declaration(reader_, scope_, body_.variables);
      } else if (!reader_.take(";")) {
        read_statement();
      }
    }
    return std::move(body_);
  }

 private:
  using Position = std::array<int64_t, 3>;

  Position read_position() { return {reader_.size(), reader_.size(), reader_.size()}; }

  /// A call's own location comes before that of the code which was inlined there.
  void read_location() {
    const Position position = read_position();
    SourceLine line{.file = position[0], .line = position[1]};
    if (reader_.take(",")) {
      reader_.skip_through("inlined_at");
      const Position call = read_position();
      if (!latest_.contains(call)) add_line(call, {.file = call[0], .line = call[1]});
      line.caller = latest_[call];
    }
    add_line(position, line);
  }

  void add_line(const Position& position, const SourceLine& line) {
    latest_[position] = static_cast<int>(body_.lines.size());
    body_.lines.push_back(line);
  }

  void read_label(std::string_view name) {
    Label& label = body_.labels[{scope_, name}];
    label.statement = body_.statements.size();
    if (reader_.take(".callprototype") || reader_.take(".calltargets")) return reader_.skip_through(";");
    if (!reader_.take(".branchtargets")) return;
    do {
      label.targets.push_back(reader_.operand());
    } while (reader_.take(","));
  }

  void read_statement() {
    const char* start = reader_.peek().data();
    Statement statement{.scope = scope_, .line = static_cast<int>(body_.lines.size()) - 1};
    if (reader_.take("@")) {
      const bool is_negated = reader_.take("!");
      statement.guard = Term{.kind = Term::Kind::kName, .is_negated = is_negated, .name = reader_.name()};
    }
    const std::string_view opcode = reader_.name();
    if (reader_.take(":")) return read_label(opcode);
    statement.words = {opcode};
    while (reader_.peek().starts_with('.')) statement.words.push_back(reader_.modifier());
    while (reader_.peek() != ";") {
      if (!statement.operands.empty()) reader_.expect(",");
      statement.operands.push_back(reader_.operand(opcode == "call"));
    }
    statement.text = {start, reader_.next().data()};
    body_.statements.push_back(std::move(statement));
  }

  TermReader reader_;
  Body body_;
  int scope_ = 0;
  std::map<Position, int> latest_;
};

}  // namespace

Syntax parse_module(std::string_view text) {
  Syntax module{.text = text};
  TermReader reader(module, text);
  while (!reader.peek().empty()) {
    if (reader.take(".visible") || reader.take(".extern") || reader.take(".weak") || reader.take(".common")) continue;
    if (reader.take(".version")) {
      reader.operand();
    } else if (reader.take(".target")) {
      do {
        reader.name();
      } while (reader.take(","));
    } else if (reader.take(".address_size")) {
      reader.expect("64");
    } else if (reader.take(".file")) {
      read_file_name(reader, module);
    } else if (reader.take(".section")) {
      reader.skip_through("{");
      reader.skip_braces();
    } else if (reader.take(".pragma") || reader.take(".alias")) {
      reader.skip_through(";");
    } else if (reader.peek() == ".entry" || reader.peek() == ".func") {
      module.functions.push_back(read_function(reader));
    } else {
      read_declaration(reader, 0, module.variables);
    }
  }
  return module;
}

Body parse_body(const Syntax& module, const Definition& function) { return BodyParser(module, function.body).parse(); }

}  // namespace cubind::emulator
