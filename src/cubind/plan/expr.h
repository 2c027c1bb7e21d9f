// Integers that may depend on sizes that are known only at launch.
#pragma once

#include <concepts>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>

#include "cubind/base/archive.h"

namespace cubind {

inline constexpr int kMaxExprDepth = 64;
inline constexpr int kMaxExprNodes = 4096;

/// What the unknowns of an expression stand for.
struct Bindings {
  std::span<const std::span<const int64_t>> shapes;  ///< By buffer.
  int64_t sm_count = 0;
  std::span<const int64_t> traced;  ///< From Trace::replay.
};

class Trace;

/// A 64-bit integer expression. Constants fold. Division and remainder round down, as in Python. Overflow and
/// division by zero throw InvalidArgument.
class Expr {
 public:
  /// The values are stored in serialized Plans: only append.
  enum class Kind : uint8_t {
    kConstant,
    kDim,
    kSmCount,
    kAdd,
    kSubtract,
    kMultiply,
    kDivide,
    kRemainder,
    kCeilDivide,
    kMin,
    kMax,
    kEqual,
    kLess,
    kTraced,  ///< See plan/trace.h. It is never stored.
  };

  Expr() = default;
  template <std::integral Integer>
  Expr(Integer value) : value_(static_cast<int64_t>(value)) {}  // NOLINT(google-explicit-constructor)

  /// The size of one axis of an input.
  static Expr dim(int buffer, int axis);
  static Expr sm_count();
  static Expr binary(Kind kind, const Expr& left, const Expr& right);

  [[nodiscard]] Kind kind() const;
  /// The value, if it is known already.
  [[nodiscard]] std::optional<int64_t> known() const;
  /// These three tell less than `known`, and so let a traced Plan serve more sizes.
  [[nodiscard]] bool is_known() const;
  [[nodiscard]] bool is(int64_t value) const;
  [[nodiscard]] Expr known_or(const Expr& otherwise) const { return is_known() ? *this : otherwise; }
  [[nodiscard]] int64_t evaluate(const Bindings& bindings) const;
  /// True if both are written alike, and so are equal whatever the sizes.
  [[nodiscard]] bool same_as(const Expr& other) const;
  /// The operands of a binary kind. Those of kDim are its buffer and axis.
  [[nodiscard]] const Expr& left() const;
  [[nodiscard]] const Expr& right() const;

  void write(ArchiveWriter& archive) const;
  static Expr read(ArchiveReader& archive, int depth = 0);

 private:
  friend class Condition;
  friend class Trace;
  struct Node;
  static Expr make(Kind kind, const Expr& left, const Expr& right);
  static Expr traced(std::shared_ptr<Trace> trace, int term, int64_t value);
  static int64_t apply(Kind kind, int64_t left, int64_t right);
  /// Null unless it is a size of a Trace that is open.
  [[nodiscard]] Trace* open_trace() const;
  [[nodiscard]] int term() const { return static_cast<int>(left().value_); }
  /// A constant in place of a traced size that is pinned already.
  [[nodiscard]] Expr settled() const;
  [[nodiscard]] bool is_truth_value() const;

  int64_t value_ = 0;                 ///< Of a constant, or of a traced size while it was traced.
  std::shared_ptr<const Node> node_;  ///< Null for a constant.
};

Expr operator+(const Expr& left, const Expr& right);
Expr operator-(const Expr& left, const Expr& right);
Expr operator*(const Expr& left, const Expr& right);
Expr operator/(const Expr& left, const Expr& right);
Expr operator%(const Expr& left, const Expr& right);
Expr ceil_div(const Expr& left, const Expr& right);
Expr round_up(const Expr& value, const Expr& multiple);
Expr min(const Expr& left, const Expr& right);
Expr max(const Expr& left, const Expr& right);
std::ostream& operator<<(std::ostream& stream, const Expr& expr);

/// A comparison of expressions. It does not convert to bool, so that nobody branches on an unknown size by accident.
class Condition {
 public:
  /// Any value but 0 is true.
  explicit Condition(const Expr& value);

  /// 1 or 0.
  [[nodiscard]] const Expr& value() const { return value_; }
  [[nodiscard]] bool surely() const { return value_.known() == 1; }
  [[nodiscard]] bool surely_not() const { return value_.known() == 0; }

 private:
  Expr value_;
};

Condition operator==(const Expr& left, const Expr& right);
Condition operator!=(const Expr& left, const Expr& right);
Condition operator<(const Expr& left, const Expr& right);
Condition operator<=(const Expr& left, const Expr& right);
Condition operator>(const Expr& left, const Expr& right);
Condition operator>=(const Expr& left, const Expr& right);
Condition operator&(const Condition& left, const Condition& right);
Condition operator|(const Condition& left, const Condition& right);
Condition operator!(const Condition& condition);
Expr select(const Condition& condition, const Expr& if_true, const Expr& if_false);

}  // namespace cubind
