#include "cubind/plan/expr.h"

#include <algorithm>
#include <array>

#include "cubind/base/error.h"
#include "cubind/plan/trace.h"

namespace cubind {

using Kind = Expr::Kind;

struct Expr::Node {
  Kind kind;
  Expr left;
  Expr right;
  int depth;
  int nodes;                     ///< Counted as a tree, which is how it is evaluated and stored.
  std::shared_ptr<Trace> trace;  ///< For kTraced, whose operands are its term and whether that is a truth value.
};

namespace {

std::string_view symbol_of(Kind kind) {
  constexpr std::array<std::string_view, 13> kSymbols = {"",  "",         "",    "+",   "-",  "*", "//",
                                                         "%", "ceil_div", "min", "max", "==", "<"};
  return kSymbols.at(static_cast<size_t>(kind));
}

int64_t divide(Kind kind, int64_t left, int64_t right) {
  if (right == 0) throw InvalidArgument("division by zero in ", left, " ", symbol_of(kind), " 0");
  if (left == INT64_MIN && right == -1)
    throw InvalidArgument("the size ", left, " ", symbol_of(kind), " -1 overflows 64 bits");
  const int64_t quotient = left / right;
  const int64_t remainder = left % right;
  const bool rounded_up = remainder != 0 && (remainder < 0) != (right < 0);
  if (kind == Kind::kRemainder) return rounded_up ? remainder + right : remainder;
  if (kind == Kind::kDivide) return rounded_up ? quotient - 1 : quotient;
  return remainder != 0 && !rounded_up ? quotient + 1 : quotient;
}

/// Unlike `known`, it pins nothing.
std::optional<int64_t> constant_of(const Expr& expr) {
  return expr.kind() == Kind::kConstant ? expr.known() : std::nullopt;
}

/// Like `same_as`, but it pins nothing.
bool written_alike(const Expr& left, const Expr& right) {
  if (left.kind() != right.kind()) return false;
  if (left.kind() == Kind::kConstant) return left.known() == right.known();
  return &left.left() == &right.left() ||
         (written_alike(left.left(), right.left()) && written_alike(left.right(), right.right()));
}

/// True if the expression is a multiple of `divisor` whatever the sizes, as rows * 128 is of 32.
bool is_multiple(const Expr& expr, int64_t divisor) {
  if (const auto value = constant_of(expr)) return *value % divisor == 0;
  if (expr.kind() == Kind::kMultiply) return is_multiple(expr.left(), divisor) || is_multiple(expr.right(), divisor);
  return divisor == 1;
}

std::optional<Expr> simplify(Kind kind, const Expr& left, const Expr& right) {
  const auto first = constant_of(left);
  const auto second = constant_of(right);
  switch (kind) {
    case Kind::kAdd:
      if (first == 0) return right;
      [[fallthrough]];
    case Kind::kSubtract:
      if (second == 0) return left;
      break;
    case Kind::kMultiply:
      if (first == 0 || second == 0) return 0;
      if (first == 1) return right;
      [[fallthrough]];
    case Kind::kDivide:
    case Kind::kCeilDivide:
      if (second == 1) return left;
      break;
    case Kind::kRemainder:
      if (second && *second > 0 && is_multiple(left, *second)) return 0;
      break;
    case Kind::kEqual:
    case Kind::kLess:
      if (written_alike(left, right)) return kind == Kind::kEqual ? 1 : 0;
      break;
    default:
      if (written_alike(left, right)) return left;
  }
  return std::nullopt;
}

}  // namespace

int64_t Expr::apply(Kind kind, int64_t left, int64_t right) {
  int64_t result = 0;
  bool overflow = false;
  switch (kind) {
    case Kind::kAdd: overflow = __builtin_add_overflow(left, right, &result); break;
    case Kind::kSubtract: overflow = __builtin_sub_overflow(left, right, &result); break;
    case Kind::kMultiply: overflow = __builtin_mul_overflow(left, right, &result); break;
    case Kind::kMin: return std::min(left, right);
    case Kind::kMax: return std::max(left, right);
    case Kind::kEqual: return left == right ? 1 : 0;
    case Kind::kLess: return left < right ? 1 : 0;
    default: return divide(kind, left, right);
  }
  if (overflow) throw InvalidArgument("the size ", left, " ", symbol_of(kind), " ", right, " overflows 64 bits");
  return result;
}

bool Expr::is_truth_value() const {
  if (kind() == Kind::kTraced) return right().value_ != 0;
  if (kind() == Kind::kMin || kind() == Kind::kMax) return left().is_truth_value() && right().is_truth_value();
  return kind() == Kind::kEqual || kind() == Kind::kLess || known() == 0 || known() == 1;
}

Expr Expr::make(Kind kind, const Expr& left, const Expr& right) {
  Node node{.kind = kind, .left = left, .right = right, .depth = 1, .nodes = 1};
  for (const Expr* operand : {&left, &right}) {
    node.depth = std::max(node.depth, operand->node_ ? operand->node_->depth + 1 : 1);
    node.nodes += operand->node_ ? operand->node_->nodes : 1;
  }
  if (node.depth > kMaxExprDepth || node.nodes > kMaxExprNodes) {
    throw InvalidArgument("a size expression may be ", kMaxExprDepth, " levels deep and have ", kMaxExprNodes,
                          " terms; this one has ", node.depth, " and ", node.nodes);
  }
  Expr expr;
  expr.node_ = std::make_shared<const Node>(std::move(node));
  return expr;
}

Expr Expr::traced(std::shared_ptr<Trace> trace, int term, int64_t value) {
  Expr expr(value);
  const bool is_truth = trace->terms_[term].is_truth_value;
  expr.node_ = std::make_shared<const Node>(
      Node{.kind = Kind::kTraced, .left = term, .right = is_truth, .depth = 1, .nodes = 1, .trace = std::move(trace)});
  return expr;
}

Trace* Expr::open_trace() const {
  return node_ && node_->trace && node_->trace->is_open_ ? node_->trace.get() : nullptr;
}

Expr Expr::settled() const {
  Trace* trace = open_trace();
  return trace != nullptr && trace->is_pinned(term()) ? Expr(value_) : *this;
}

Expr Expr::dim(int buffer, int axis) { return make(Kind::kDim, buffer, axis); }

Expr Expr::sm_count() { return make(Kind::kSmCount, 0, 0); }

Expr Expr::binary(Kind kind, const Expr& left, const Expr& right) {
  if (kind < Kind::kAdd || kind > Kind::kLess) throw InvalidArgument("Expr::binary takes a kind that has two operands");
  if (!left.node_ && !right.node_) return apply(kind, left.value_, right.value_);
  // Beside an unknown size, a traced 0 must simplify the result as a plain one would.
  const auto beside = [](const Expr& size, const Expr& other) {
    const bool vanishes = size.is_known() && !other.is_known() && size.is(0);
    return vanishes ? Expr(0) : size.settled();
  };
  const Expr first = beside(left, right);
  const Expr second = beside(right, left);
  if (!first.node_ && !second.node_) return apply(kind, first.value_, second.value_);
  if (auto simpler = simplify(kind, first, second)) return *simpler;
  if (!first.is_known() || !second.is_known()) return make(kind, first, second);
  return (first.node_ ? first : second).open_trace()->combine(kind, first, second);
}

Kind Expr::kind() const { return node_ ? node_->kind : Kind::kConstant; }

std::optional<int64_t> Expr::known() const { return is_known() ? std::optional(evaluate({})) : std::nullopt; }

bool Expr::is_known() const { return !node_ || open_trace() != nullptr; }

bool Expr::is(int64_t value) const { return is_known() && (*this == value).surely(); }

const Expr& Expr::left() const { return node_ ? node_->left : *this; }

const Expr& Expr::right() const { return node_ ? node_->right : *this; }

int64_t Expr::evaluate(const Bindings& bindings) const {
  if (!node_) return value_;
  if (node_->kind == Kind::kTraced) {
    if (Trace* trace = open_trace()) {
      trace->pin(term());
      return value_;
    }
    if (term() >= std::ssize(bindings.traced)) throw Error("the traced size ", *this, " has no value here");
    return bindings.traced[term()];
  }
  if (node_->kind == Kind::kSmCount) return bindings.sm_count;
  if (node_->kind != Kind::kDim) return apply(node_->kind, left().evaluate(bindings), right().evaluate(bindings));
  const auto buffer = static_cast<size_t>(left().value_);
  const auto axis = static_cast<size_t>(right().value_);
  if (buffer >= bindings.shapes.size() || axis >= bindings.shapes[buffer].size()) {
    throw InvalidArgument("a size refers to ", *this, ", which does not exist");
  }
  return bindings.shapes[buffer][axis];
}

bool Expr::same_as(const Expr& other) const {
  if (node_ == other.node_) return value_ == other.value_;
  if (is_known() && other.is_known()) return (*this == other).surely();
  return kind() == other.kind() && left().same_as(other.left()) && right().same_as(other.right());
}

void Expr::write(ArchiveWriter& archive) const {
  if (kind() == Kind::kTraced) throw Error("a traced Plan cannot be stored");
  archive.choice(kind());
  if (!node_) {
    archive.integer(value_);
  } else if (kind() == Kind::kDim) {
    archive.integer(left().value_);
    archive.integer(right().value_);
  } else if (kind() != Kind::kSmCount) {
    left().write(archive);
    right().write(archive);
  }
}

Expr Expr::read(ArchiveReader& archive, int depth) {
  if (depth > kMaxExprDepth) archive.refuse("an expression is nested too deeply");
  const Kind kind = archive.choice(Kind::kLess);
  if (kind == Kind::kConstant) return archive.integer();
  if (kind == Kind::kSmCount) return sm_count();
  const Expr left = kind == Kind::kDim ? archive.integer(0, INT32_MAX) : read(archive, depth + 1);
  const Expr right = kind == Kind::kDim ? archive.integer(0, INT32_MAX) : read(archive, depth + 1);
  return make(kind, left, right);
}

Expr operator+(const Expr& left, const Expr& right) { return Expr::binary(Kind::kAdd, left, right); }
Expr operator-(const Expr& left, const Expr& right) { return Expr::binary(Kind::kSubtract, left, right); }
Expr operator*(const Expr& left, const Expr& right) { return Expr::binary(Kind::kMultiply, left, right); }
Expr operator/(const Expr& left, const Expr& right) { return Expr::binary(Kind::kDivide, left, right); }
Expr operator%(const Expr& left, const Expr& right) { return Expr::binary(Kind::kRemainder, left, right); }
Expr ceil_div(const Expr& left, const Expr& right) { return Expr::binary(Kind::kCeilDivide, left, right); }
Expr round_up(const Expr& value, const Expr& multiple) { return ceil_div(value, multiple) * multiple; }
Expr min(const Expr& left, const Expr& right) { return Expr::binary(Kind::kMin, left, right); }
Expr max(const Expr& left, const Expr& right) { return Expr::binary(Kind::kMax, left, right); }

std::ostream& operator<<(std::ostream& stream, const Expr& expr) {
  switch (expr.kind()) {
    case Kind::kConstant: return stream << expr.evaluate({});
    case Kind::kDim: return stream << "input" << expr.left() << ".shape[" << expr.right() << "]";
    case Kind::kSmCount: return stream << "sm_count";
    case Kind::kTraced: return stream << Trace::kMark << expr.left() << "}";
    case Kind::kCeilDivide:
    case Kind::kMin:
    case Kind::kMax: return stream << symbol_of(expr.kind()) << "(" << expr.left() << ", " << expr.right() << ")";
    default: return stream << "(" << expr.left() << " " << symbol_of(expr.kind()) << " " << expr.right() << ")";
  }
}

Condition::Condition(const Expr& value) : value_(value.is_truth_value() ? value : (value != 0).value()) {}

Condition operator==(const Expr& left, const Expr& right) { return Condition(Expr::binary(Kind::kEqual, left, right)); }
Condition operator!=(const Expr& left, const Expr& right) { return !(left == right); }
Condition operator<(const Expr& left, const Expr& right) { return Condition(Expr::binary(Kind::kLess, left, right)); }
Condition operator<=(const Expr& left, const Expr& right) { return !(right < left); }
Condition operator>(const Expr& left, const Expr& right) { return right < left; }
Condition operator>=(const Expr& left, const Expr& right) { return !(left < right); }
Condition operator!(const Condition& condition) { return condition.value() == 0; }

Condition operator&(const Condition& left, const Condition& right) {
  const auto first = constant_of(left.value());
  const auto second = constant_of(right.value());
  if (first == 1 || second == 0) return right;
  if (second == 1 || first == 0) return left;
  if (left.value().is_known() != right.value().is_known()) {
    return left.value().is_known() ? Condition(left.surely()) & right : left & Condition(right.surely());
  }
  return Condition(min(left.value(), right.value()));
}

Condition operator|(const Condition& left, const Condition& right) {
  const auto first = constant_of(left.value());
  const auto second = constant_of(right.value());
  if (first == 1 || second == 0) return left;
  if (second == 1 || first == 0) return right;
  if (left.value().is_known() != right.value().is_known()) {
    return left.value().is_known() ? Condition(left.surely()) | right : left | Condition(right.surely());
  }
  return Condition(max(left.value(), right.value()));
}

Expr select(const Condition& condition, const Expr& if_true, const Expr& if_false) {
  return condition.value() * if_true + (!condition).value() * if_false;
}

}  // namespace cubind
