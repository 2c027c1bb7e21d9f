#include "cubind/ops/attention/sparse/function/program_printer.h"

#include <algorithm>
#include <array>
#include <bit>
#include <set>

#include "cubind/base/text.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {
namespace {

using ir::Id;
using ir::Kind;
using ir::Label;
using ir::Type;

/// By label.
constexpr std::array kValueStructs = {"OfHead", "OfQuery", "OfKey", "OfDiagonal"};
constexpr std::array kValueNames = {"head", "query", "key", "diagonal"};

constexpr int kAdditionCost = 16;
/// Each shared value takes up to six registers.
constexpr size_t kMostSharedValues = 4;

std::string literal(const ir::Node& node) {
  if (node.type == Type::kBool) return node.bits != 0 ? "true" : "false";
  const std::string bits = concat("static_cast<int>(", static_cast<uint32_t>(node.bits), "u)");
  return node.type == Type::kInt ? bits : concat("__int_as_float(", bits, ")");
}

bool has_approximation(Kind kind) {
  using enum Kind;
  return std::set{kExp, kExp2, kLog, kLog2, kTanh, kSigmoid, kDiv}.contains(kind);
}

/// That of a constant divisor, or nothing.
std::optional<int> power_of_two(const ir::Node& node) {
  const auto bits = static_cast<uint32_t>(node.bits);
  if (node.kind != Kind::kConstant || node.bits <= 0 || !std::has_single_bit(bits)) return std::nullopt;
  return std::countr_zero(bits);
}

/// A bound on the absolute value of an integer node.
int64_t magnitude(const ir::Program& program, Id id, int depth = 0) {
  constexpr int64_t kAny = int64_t{1} << 31;
  const ir::Node& node = program[id];
  if (node.kind == Kind::kConstant) return std::abs(int64_t{node.bits});
  if (node.kind <= Kind::kDiagonal) return kMaxLength;
  if (node.operands.size() != 2 || depth == 4) return kAny;
  const auto of = [&](int operand) { return magnitude(program, node.operands[operand], depth + 1); };
  if (node.kind == Kind::kAdd || node.kind == Kind::kSub) return std::min(of(0) + of(1), kAny);
  if (node.kind == Kind::kFloorDiv && program[node.operands[1]].kind == Kind::kConstant) {
    return of(0) / std::max<int64_t>(of(1), 1) + 1;
  }
  return node.kind == Kind::kMod ? of(1) : kAny;
}

}  // namespace

std::string_view ProgramPrinter::stored_type(Id load) const {
  switch (functions_.arrays[program_[load].array].dtype) {
    case DType::kBfloat16: return "Bf16";
    case DType::kFloat16: return "Fp16";
    case DType::kFloat32: return "float";
    case DType::kInt8: return "signed char";
    case DType::kInt16: return "short";
    case DType::kInt32: return "int";
    case DType::kInt64: return "long long";
    default: return "unsigned char";
  }
}

std::vector<Id> ProgramPrinter::needed_by(const std::vector<Id>& roots) const {
  std::set<Id> needed(roots.begin(), roots.end());
  for (Id id = program_.size() - 1; id >= 0; --id) {
    if (id != staged_ && needed.contains(id)) needed.insert(program_[id].operands.begin(), program_[id].operands.end());
  }
  std::erase_if(needed, [&](Id id) { return program_[id].kind == Kind::kConstant; });
  return {needed.begin(), needed.end()};
}

std::string ProgramPrinter::name(Id id, Scope scope) const {
  const ir::Node& node = program_[id];
  if (node.kind == Kind::kConstant) return literal(node);
  if (!scope || *scope == node.label()) return concat("v", id);
  return concat(kValueNames.at(static_cast<size_t>(node.label())), ".v", id);
}

std::string ProgramPrinter::offset(const ir::Node& load, size_t axes, Scope scope) const {
  std::string sum = "0";
  for (size_t axis = 0; axis < axes; ++axis) {
    // Unsigned, they need no sign extension.
    const std::string index = concat("uint32_t(", name(load.operands[axis], scope), ")");
    sum = axis == 0 ? concat("uint64_t{", index, "}")
                    : concat("(", sum, " * uint32_t(in.size(", load.array, ", ", axis, ")) + ", index, ")");
  }
  return sum;
}

std::string ProgramPrinter::arithmetic(const ir::Node& node, Scope scope) const {
  std::vector<std::string> operands;
  for (const Id operand : node.operands) operands.push_back(name(operand, scope));
  const ir::Node& last = program_[node.operands.back()];
  const bool is_rounded = (node.on & ir::kOnScore) != 0;
  if (node.kind == Kind::kFloorDiv && power_of_two(last)) return concat(operands[0], " >> ", *power_of_two(last));
  if (node.kind == Kind::kMod && power_of_two(last)) return concat(operands[0], " & ", last.bits - 1);
  const ir::Node& first = program_[node.operands[0]];
  const bool bounds_integer = (node.kind == Kind::kLt || node.kind == Kind::kLe) && last.type == Type::kInt;
  if (bounds_integer && first.kind == Kind::kAbs && last.kind == Kind::kConstant && last.bits > 0 &&
      magnitude(program_, first.operands[0]) <= INT32_MAX) {
    return concat("is_within(", name(first.operands[0], scope), ", ", last.bits - (node.kind == Kind::kLt ? 1 : 0),
                  ")");
  }
  if (node.kind == Kind::kMul && node.type == Type::kFloat) {
    if (first.kind == Kind::kScore && last.label() == Label::kHead) {
      return concat("score * (in.score_factor() * ", operands[1], ")");
    }
    // This is never fused with a sum, so an index or a mask that is made of floats is the same as on the CPU.
    if (!is_rounded) return concat("__fmul_rn(", join(operands, ", "), ")");
  }
  return concat(is_rounded && has_approximation(node.kind) ? "approximate::" : "ir::", ir::name_of(node.kind), "_(",
                join(operands, ", "), ")");
}

std::string ProgramPrinter::expression(Id id, Scope scope) const {
  const ir::Node& node = program_[id];
  if (id == staged_) return "staged";
  switch (node.kind) {
    case Kind::kScore: return "score * in.score_factor()";
    case Kind::kBatch: return "in.batch()";
    case Kind::kHead: return "in.head";
    case Kind::kQuery:
    case Kind::kKey:
    case Kind::kDiagonal: return "at";
    case Kind::kIndex:
      return concat("ir::index_(", name(node.operands[0], scope), ", in.size(", node.array, ", ", node.axis, "))");
    case Kind::kLoad:
      return concat("in.load<", stored_type(id), ">(", node.array, ", ", offset(node, node.operands.size(), scope),
                    ")");
    default: return arithmetic(node, scope);
  }
}

std::string ProgramPrinter::statements(const std::vector<Id>& nodes, Scope scope) const {
  std::string text;
  for (const Id id : nodes) {
    if (scope && *scope != program_[id].label()) continue;
    text += concat("      const ", ir::name_of(program_[id].type), " v", id, " = ", expression(id, scope), ";\n");
  }
  return text;
}

int ProgramPrinter::cost(const std::vector<Id>& nodes, Label label) const {
  using enum Kind;
  int sum = 0;
  for (const Id id : nodes) {
    const ir::Node& node = program_[id];
    if (node.label() != label || node.kind <= kDiagonal) continue;
    if (node.kind == kFloorDiv || node.kind == kMod) {
      const ir::Node& divisor = program_[node.operands[1]];
      sum += power_of_two(divisor) ? 1 : (divisor.kind == kConstant ? 8 : 30);
    } else if (node.kind == kIndex || node.kind == kLoad ||
               ((node.on & ir::kOnScore) != 0 && has_approximation(node.kind))) {
      sum += 3;
    } else if (node.kind == kSin || node.kind == kCos || node.kind == kPow) {
      sum += 100;
    } else {
      sum += has_approximation(node.kind) || node.kind == kErf || node.kind == kSqrt ? 20 : 1;
    }
  }
  return sum;
}

bool ProgramPrinter::is_shared(Label label, const std::vector<Id>& nodes, size_t fields) const {
  return label != Label::kHead && fields <= kMostSharedValues &&
         cost(nodes, label) > (has_slow_shuffles_ ? 5 : 2) * static_cast<int>(fields);
}

std::optional<std::string> ProgramPrinter::growth(Id id, int depth) const {
  const ir::Node& node = program_[id];
  if (node.kind == Kind::kQuery || node.kind == Kind::kKey || node.kind == Kind::kDiagonal) return "1.0f";
  if (node.operands.empty() || depth == 8) return std::nullopt;
  const Id first = node.operands.front();
  const Id last = node.operands.back();
  const bool first_moves = program_[first].label() != Label::kHead;
  if (first_moves && first != last && program_[last].label() != Label::kHead) return std::nullopt;
  std::optional<std::string> inner = growth(first_moves ? first : last, depth + 1);
  if (!inner) return std::nullopt;
  if (node.kind == Kind::kToFloat) return inner;
  if (node.kind == Kind::kNeg) return concat("-(", *inner, ")");
  if (first == last) return std::nullopt;
  if (node.kind == Kind::kAdd || node.kind == Kind::kSub) {
    return node.kind == Kind::kSub && !first_moves ? concat("-(", *inner, ")") : inner;
  }
  // A product of integers may wrap.
  const bool scales =
      node.type == Type::kFloat && (node.kind == Kind::kMul || (node.kind == Kind::kDiv && first_moves));
  if (!scales) return std::nullopt;
  return concat("(", *inner, node.kind == Kind::kMul ? " * " : " / ", name(first_moves ? last : first, node.label()),
                ")");
}

std::string ProgramPrinter::values(Label label, const std::vector<Id>& nodes, const std::vector<Id>& fields,
                                   bool is_linear) const {
  const std::string type = kValueStructs.at(static_cast<size_t>(label));
  std::string members;
  std::vector<std::string> own, of_lane, ahead;
  for (const Id id : fields) {
    members += concat("    ", ir::name_of(program_[id].type), " v", id, ";\n");
    own.push_back(concat("v", id));
    of_lane.push_back(concat("attention::of_lane(v", id, ", lane)"));
    ahead.push_back(is_linear ? concat("fmaf(", growth(id).value_or(""), ", count, v", id, ")") : own.back());
  }
  return concat("  struct ", type, " {\n", members,
                "    static constexpr bool is_shared = ", !is_linear && is_shared(label, nodes, fields.size()),
                ", is_linear = ", is_linear, ";\n    static __device__ __forceinline__ ", type, " at(const Reader& in",
                label == Label::kHead ? "" : ", const OfHead& head, int at", ") {\n", statements(nodes, label),
                "      return {", join(own, ", "), "};\n    }\n    __device__ __forceinline__ ", type,
                " of_lane(int lane) const { return {", join(of_lane, ", "), "}; }\n",
                is_linear
                    ? concat("    __device__ __forceinline__ ", type,
                             " ahead(const OfHead& head, float count) const { return {", join(ahead, ", "), "}; }\n")
                    : "",
                "  };\n");
}

ProgramPrinter::Members ProgramPrinter::program(const std::vector<Result>& results) const {
  std::vector<Id> roots;
  std::string assignments;
  for (const auto& [field, id] : results) {
    roots.push_back(id);
    assignments += concat("      out.", field, " = ", name(id, Label::kElement), ";\n");
  }
  return program(roots, assignments, false);
}

ProgramPrinter::Members ProgramPrinter::scatter(std::span<const Functions::Term> terms) const {
  std::vector<Id> roots;
  std::string additions;
  for (const auto& [load, slope] : terms) {
    const ir::Node& node = program_[load];
    roots.push_back(slope);
    roots.insert(roots.end(), node.operands.begin(), node.operands.end());
    additions += concat("      add_float_if(staged != 0, in.sum(", node.array, ", ",
                        offset(node, node.operands.size(), Label::kElement), "), staged * ",
                        name(slope, Label::kElement), ");\n");
  }
  Members members = program(roots, additions, true);
  members.cost += kAdditionCost * static_cast<int>(terms.size());
  return members;
}

ProgramPrinter::Members ProgramPrinter::program(const std::vector<Id>& roots, const std::string& ending,
                                                bool ending_reads_staged) const {
  const std::vector<Id> nodes = needed_by(roots);
  std::set<Id> exported(roots.begin(), roots.end());
  std::set<Id> exact;  // Read where the last bit may decide an index or a comparison.
  for (const Id id : nodes) {
    for (const Id operand : program_[id].operands) {
      if (id == staged_ || program_[operand].label() == program_[id].label()) continue;
      exported.insert(operand);
      if ((program_[id].on & ir::kOnScore) == 0) exact.insert(operand);
    }
  }
  std::string text;
  int cost_of_score = cost(nodes, Label::kElement);
  for (const Label label : {Label::kHead, Label::kRow, Label::kColumn, Label::kDiagonal}) {
    std::vector<Id> fields;
    std::ranges::copy_if(nodes, std::back_inserter(fields),
                         [&](Id id) { return program_[id].label() == label && exported.contains(id); });
    if (fields.empty()) continue;
    const bool is_linear = label != Label::kHead && std::ranges::all_of(fields, [&](Id id) {
                             return program_[id].type == Type::kFloat && !exact.contains(id) && growth(id);
                           });
    text += values(label, nodes, fields, is_linear);
    if (label != Label::kHead) cost_of_score += cost(nodes, label) / (is_shared(label, nodes, fields.size()) ? 8 : 2);
  }
  text += concat(
      "  static constexpr bool reads_staged = ", ending_reads_staged || std::ranges::binary_search(nodes, staged_),
      ";\n",
      "  template <class Staged, class Out>\n"
      "  static __device__ __forceinline__ void of_pair(const Reader& in, const OfHead& head,\n"
      "      const OfQuery& query, const OfKey& key, const OfDiagonal& diagonal, float score, Staged staged,\n"
      "      Out& out) {\n",
      statements(nodes, Label::kElement), ending, "  }\n");
  return {text, cost_of_score};
}

std::string ProgramPrinter::return_address(Id load) const {
  const ir::Node& node = program_[load];
  return concat(statements(needed_by(node.operands), std::nullopt), "      return in.sum(", node.array, ", ",
                offset(node, node.operands.size(), std::nullopt), ");\n");
}

std::string ProgramPrinter::return_matrix(Id load) const {
  const ir::Node& node = program_[load];
  const std::vector<Id> outer(node.operands.begin(), node.operands.end() - 2);
  std::string matrices = "1";
  for (size_t axis = 0; axis < outer.size(); ++axis) matrices += concat(" * in.size(", node.array, ", ", axis, ")");
  return concat(statements(needed_by(outer), std::nullopt), "      return in.entry_of(", node.array, ") * ", matrices,
                " + ", offset(node, outer.size(), std::nullopt), ";\n");
}

}  // namespace cubind::attention
