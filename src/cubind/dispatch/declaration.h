// What a library op declares of its attributes and operands, and the checks that follow from that.
#pragma once

#include <limits>

#include "cubind/dispatch/call.h"
#include "cubind/plan/guards.h"

namespace cubind {

/// Any attribute may be left out.
struct AttributeRule {
  enum class Kind : uint8_t { kFlag, kInteger, kReal, kChoice, kFlagOrChoice };

  std::string name;
  Kind kind = Kind::kFlag;
  std::vector<std::string> choices;  ///< The first is the default.
  double lowest = -std::numeric_limits<double>::infinity();
  double highest = std::numeric_limits<double>::infinity();
  std::string expected;  ///< Follows "pass " in the error for a number out of range.

  static AttributeRule flag(std::string name) { return {std::move(name)}; }
  static AttributeRule choice(std::string name, std::vector<std::string> choices, Kind kind = Kind::kChoice) {
    return {std::move(name), kind, std::move(choices)};
  }
  static AttributeRule integer(std::string name, double lowest, double highest, std::string expected) {
    return {std::move(name), Kind::kInteger, {}, lowest, highest, std::move(expected)};
  }
  static AttributeRule real(std::string name, double lowest, double highest, std::string expected) {
    return {std::move(name), Kind::kReal, {}, lowest, highest, std::move(expected)};
  }
};

struct OperandRule {
  std::string name;
  /// As in "... m? n". A name stands for one size wherever it occurs, and a number for itself. `...` stands for any
  /// leading dimensions, whose entries do not depend on each other. An axis with `?` may be missing: in an input if the
  /// rank is too low for it, and in an output if it has no size.
  std::string axes;
  std::vector<DType> dtypes;  ///< An input has any of them, and an output the first.
  std::string dtype_of;       ///< Or else both have the type of this input.
  bool optional = false;
  std::string hint;  ///< The way out of a wrong size.

  /// For an input that the GPU backends read by Call::strides_of. Those of an eager framework's view are taken if its
  /// last axis is dense, and its rows start and end on multiples of 16 bytes. A planner that cannot follow them throws
  /// InvalidArgument, and then gets a copy.
  bool takes_strides = false;

  // The rest is for outputs.
  std::string order_of;     ///< An input with strides, in whose order this has its axes in memory.
  std::string gradient_of;  ///< An input of the forward op. The gradient is summed over the axes that this input lacks.
  std::string scales;       ///< For fp8 data, the output that holds the scales of its blocks.
  bool is_exact = false;    ///< Every config gives the same bytes.
  bool sums_fp8 = false;    ///< Its terms are results of the op in fp8, which may round to either side.

  /// Without `...` and `?`.
  [[nodiscard]] std::vector<std::string> axis_names() const;
};

struct OperandRules {
  std::vector<OperandRule> inputs;
  std::vector<OperandRule> outputs;
};

/// The sizes of a call's named axes.
class Sizes {
 public:
  /// Checks the inputs against their rules. With `broadcasts`, a leading dimension may be 1 or, under `...`, missing.
  Sizes(const Call& call, const std::vector<OperandRule>& inputs, bool broadcasts, Guards& guards);

  /// The dimensions that vmap has added, and then those under `...`.
  [[nodiscard]] const Shape& leading() const { return leading_; }
  [[nodiscard]] bool has(std::string_view axis) const { return sizes_.contains(axis); }
  [[nodiscard]] const Expr& operator[](std::string_view axis) const;
  /// For an axis that no input has.
  void set(std::string axis, const Expr& size) { sizes_.emplace(std::move(axis), size); }

  [[nodiscard]] Spec spec_of(const OperandRule& output, const Call& call) const;

 private:
  void bind(const Call& call, const OperandRule& rule, const Spec& spec, Guards& guards);

  Shape leading_;
  int mapped_rank_;
  std::map<std::string, Expr, std::less<>> sizes_;
  std::map<std::string, std::string, std::less<>> sources_;  ///< By axis, the input that gave its size.
};

/// The names of an operand's axes after the leading ones, given its rank without vmap's dimensions.
std::vector<std::string> axes_at_rank(const OperandRule& rule, int rank);

/// Throws InvalidArgument for an attribute that has no rule, or breaks it.
void check_attributes(const Call& call, const std::vector<AttributeRule>& rules);

}  // namespace cubind
