#include "cubind/ops/attention/shared/function/program.h"

#include <algorithm>
#include <array>
#include <bit>

#include "cubind/base/error.h"
#include "cubind/ops/attention/shared/function/interpreter.h"

namespace cubind::attention::ir {
namespace {

using enum Kind;

constexpr auto kNames = std::to_array<std::string_view>(
    {"constant", "score",  "batch",   "head",       "query",      "key",     "diagonal", "index", "load",
     "exp",      "exp2",   "log",     "log2",       "tanh",       "sigmoid", "erf",      "sqrt",  "sin",
     "cos",      "floor",  "round",   "round_bf16", "round_fp16", "detach",  "div",      "pow",   "neg",
     "abs",      "add",    "sub",     "mul",        "min",        "max",     "lt",       "le",    "floor_div",
     "mod",      "shl",    "shr",     "ushr",       "not",        "and",     "or",       "xor",   "eq",
     "ne",       "to_int", "to_long", "to_float",   "select"});
static_assert(kNames.size() == static_cast<size_t>(kSelect) + 1);

bool is_conversion(Kind kind) { return kind >= kToInt && kind <= kToFloat; }

size_t arity_of(Kind kind) {
  if (kind == kSelect) return 3;
  return kind <= kDetach || kind == kNeg || kind == kAbs || kind == kNot || is_conversion(kind) ? 1 : 2;
}

bool takes(Kind kind, Type type) {
  if (kind <= kLoad) return false;
  if (kind <= kPow) return type == Type::kFloat;
  if (kind <= kLe) return type != Type::kBool;
  if (kind <= kUshr) return type == Type::kInt || type == Type::kLong;
  return kind > kXor || type != Type::kFloat;
}

Type result_of(Kind kind, Type operands) {
  if (kind == kLt || kind == kLe || kind == kEq || kind == kNe) return Type::kBool;
  if (kind == kToInt) return Type::kInt;
  if (kind == kToLong) return Type::kLong;
  return kind == kToFloat ? Type::kFloat : operands;
}

}  // namespace

Label Node::label() const {
  switch (on & ~(kOnBatch | kOnHead)) {
    case 0: return Label::kHead;
    case kOnQuery: return Label::kRow;
    case kOnKey: return Label::kColumn;
    case kOnDiagonal: return Label::kDiagonal;
    default: return Label::kElement;
  }
}

std::string_view name_of(Kind kind) { return kNames.at(static_cast<size_t>(kind)); }

std::optional<Kind> kind_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  return found == kNames.end() ? std::nullopt : std::optional(static_cast<Kind>(found - kNames.begin()));
}

std::string_view name_of(Type type) { return std::array{"bool", "int", "float", "long"}.at(static_cast<size_t>(type)); }

Id Program::add(Node node) {
  for (const Id operand : node.operands) node.on |= nodes_[operand].on;
  const auto [place, is_new] = ids_.try_emplace(node, size());
  if (is_new) nodes_.push_back(std::move(node));
  return place->second;
}

Id Program::leaf(Kind kind) {
  constexpr std::array<uint8_t, 7> kDependences = {0, kOnScore, kOnBatch, kOnHead, kOnQuery, kOnKey, kOnDiagonal};
  return add({.kind = kind,
              .type = kind == kScore ? Type::kFloat : Type::kInt,
              .on = kDependences.at(static_cast<size_t>(kind))});
}

Id Program::constant(Type type, int32_t bits) {
  if (type == Type::kLong) throw InvalidArgument("a constant is of type long");
  return add({.type = type, .bits = type == Type::kBool ? to_int_(bits != 0) : bits});
}

Id Program::real(float value) { return constant(Type::kFloat, std::bit_cast<int32_t>(value)); }

bool Program::is_real(Id id, float value) const {
  const Node& node = nodes_[id];
  return node.kind == kConstant && node.type == Type::kFloat && std::bit_cast<float>(node.bits) == value;
}

Id Program::apply(Kind kind, std::vector<Id> operands) {
  if (operands.size() != arity_of(kind)) throw InvalidArgument(name_of(kind), " has ", operands.size(), " operands");
  const Type type = nodes_[operands.back()].type;
  for (size_t at = 0; at < operands.size(); ++at) {
    const Type own = nodes_[operands[at]].type;
    if (takes(kind, type) && own == (kind == kSelect && at == 0 ? Type::kBool : type)) continue;
    throw InvalidArgument("operand ", at, " of ", name_of(kind), " cannot be of type ", name_of(own));
  }
  const Node node{.kind = kind, .type = result_of(kind, type), .operands = std::move(operands)};
  if (const Id simpler = simplified(node); simpler != kNone) return simpler;
  if (const Id diagonal = with_diagonal(node); diagonal != kNone) return diagonal;
  const Id id = add(node);
  if (node.type == Type::kInt) affine(id);  // Found now, a long chain needs no deep recursion later.
  return id;
}

Id Program::load(int array, Type type, std::span<const Id> indices) {
  Node node{.kind = kLoad, .type = type, .array = array};
  for (const Id index : indices) {
    if (nodes_[index].type != Type::kInt) throw InvalidArgument("an index is of type ", name_of(nodes_[index].type));
    const int axis = static_cast<int>(node.operands.size());
    node.operands.push_back(add({.kind = kIndex, .operands = {index}, .array = array, .axis = axis}));
  }
  return add(std::move(node));
}

Id Program::simplified(const Node& node) {
  const auto is_constant = [&](Id id) { return nodes_[id].kind == kConstant; };
  const Id first = node.operands.front();
  const Id last = node.operands.back();
  const Type type = nodes_[last].type;
  if (is_conversion(node.kind) && type == node.type) return first;
  if (node.kind == kSelect && is_constant(first)) return nodes_[first].bits != 0 ? node.operands[1] : last;
  if (node.kind == kSelect && node.operands[1] == last) return last;
  if (node.type != Type::kLong && std::ranges::all_of(node.operands, is_constant)) {
    const Bits x = nodes_[first].bits;
    const Bits y = nodes_[last].bits;
    Bits result = 0;
    compute(node.kind, type, {&x, &y}, {&result, 1});
    return constant(node.type, static_cast<int32_t>(result));
  }
  const auto equals = [&](Id id, int value) {
    return type == Type::kFloat ? is_real(id, to_float_(value)) : is_constant(id) && nodes_[id].bits == value;
  };
  const bool neutral_is_1 = node.kind == kMul || (node.kind == kAnd && type == Type::kBool);
  if (neutral_is_1 || node.kind == kAdd || node.kind == kOr) {
    if (equals(first, to_int_(neutral_is_1))) return last;
    if (equals(last, to_int_(neutral_is_1))) return first;
  }
  return node.kind == kSub && equals(last, 0) ? first : kNone;
}

/// Its `rest` is kNone for a node that has no such form.
Program::Affine Program::affine(Id id) {
  if (const auto known = affine_.find(id); known != affine_.end()) return known->second;
  const Node node = nodes_[id];
  Affine form;
  if (node.label() == Label::kHead) {
    form.rest = id;
  } else if (node.kind == kQuery || node.kind == kKey || node.kind == kDiagonal) {
    form = {to_int_(node.kind != kKey), node.kind == kDiagonal ? -1 : to_int_(node.kind == kKey), integer(0)};
  } else if (node.kind == kNeg || node.kind == kAdd || node.kind == kSub || node.kind == kMul) {
    form = combined(node);
  }
  return affine_[id] = form;
}

Program::Affine Program::combined(const Node& node) {
  Affine left = affine(node.operands.front());
  Affine right = affine(node.operands.back());
  if (left.rest == kNone || right.rest == kNone) return {};
  if (node.kind == kNeg) return {neg_(left.queries), neg_(left.keys), apply(kNeg, {left.rest})};
  if (node.kind != kMul) {
    const int sign = node.kind == kAdd ? 1 : -1;
    return {add_(left.queries, mul_(sign, right.queries)), add_(left.keys, mul_(sign, right.keys)),
            apply(node.kind, {left.rest, right.rest})};
  }
  if (nodes_[node.operands[0]].kind == kConstant) {
    std::swap(left, right);
  } else if (nodes_[node.operands[1]].kind != kConstant) {
    return {};
  }
  const int factor = nodes_[right.rest].bits;
  return {mul_(left.queries, factor), mul_(left.keys, factor), apply(kMul, {left.rest, right.rest})};
}

Id Program::with_diagonal(const Node& node) {
  if (node.type != Type::kInt || (node.kind != kAdd && node.kind != kSub)) return kNone;
  const Node sum{.on = static_cast<uint8_t>(nodes_[node.operands[0]].on | nodes_[node.operands[1]].on)};
  if (sum.label() != Label::kElement) return kNone;
  const Affine form = combined(node);
  if (form.rest == kNone || add_(form.queries, form.keys) != 0) return kNone;
  if (form.queries == 0) return form.rest;
  if (form.queries == -1) return apply(kSub, {form.rest, leaf(kDiagonal)});
  return apply(kAdd, {apply(kMul, {leaf(kDiagonal), integer(form.queries)}), form.rest});
}

std::vector<Id> Program::needed_by(std::span<const Id> roots) const {
  std::vector<bool> is_needed(nodes_.size());
  for (const Id root : roots) {
    if (root != kNone) is_needed[root] = true;
  }
  std::vector<Id> needed;
  for (Id id = size() - 1; id >= 0; --id) {
    if (!is_needed[id]) continue;
    needed.push_back(id);
    for (const Id operand : nodes_[id].operands) is_needed[operand] = true;
  }
  std::ranges::reverse(needed);
  return needed;
}

}  // namespace cubind::attention::ir
