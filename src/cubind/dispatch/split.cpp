#include "cubind/dispatch/split.h"

#include <algorithm>

namespace cubind {
namespace {

struct NamedShape {
  Shape shape;
  std::vector<std::string> axes;  ///< A leading dimension's name is "#" and its place among those of the call.
  bool may_be_shared;             ///< An input, or a gradient in fp32, to which each part then adds.
};

std::string leading_name(size_t place) { return "#" + std::to_string(place); }

NamedShape named_shape(const Call& call, const Sizes& sizes, const OperandRule& rule, const Spec& spec, bool is_input) {
  std::vector<std::string> axes = axes_at_rank(rule, spec.rank() - call.mapped_rank);
  const int leading = spec.rank() - static_cast<int>(axes.size());
  for (int axis = leading; axis-- > 0;) {
    axes.insert(axes.begin(), leading_name(axis < call.mapped_rank ? axis : axis + sizes.leading().size() - leading));
  }
  return {spec.shape, std::move(axes), is_input || (!rule.gradient_of.empty() && spec.dtype == DType::kFloat32)};
}

std::optional<Split> split_along(const std::vector<std::string>& axes, const Expr& parts,
                                 const std::vector<NamedShape>& operands, bool may_sum) {
  if ((parts <= 1).surely()) return std::nullopt;
  Split split{.parts = parts};
  for (const NamedShape& operand : operands) {
    const auto axis = std::ranges::find_first_of(operand.axes, axes) - operand.axes.begin();
    if (axis == std::ssize(operand.axes) || operand.shape[axis].known() == 1) {
      if (!operand.may_be_shared && !may_sum) return std::nullopt;
      split.axes.push_back(kShared);
    } else if (const Expr& size = operand.shape[axis]; size.same_as(parts) || (size % parts == 0).surely()) {
      split.axes.push_back(static_cast<int>(axis));
    } else {
      return std::nullopt;
    }
  }
  return split;
}

}  // namespace

std::vector<Split> derive_splits(const Call& call, const OperandRules& operands, const Sizes& sizes,
                                 const std::vector<Independent>& declared, bool may_sum) {
  std::vector<NamedShape> shapes;
  shapes.reserve(call.inputs.size() + operands.outputs.size());
  for (const auto& [name, spec] : call.inputs) {
    shapes.push_back(
        named_shape(call, sizes, *std::ranges::find(operands.inputs, name, &OperandRule::name), spec, true));
  }
  for (const OperandRule& rule : operands.outputs) {
    shapes.push_back(named_shape(call, sizes, rule, sizes.spec_of(rule, call), false));
  }
  std::vector<Split> splits;
  const auto add = [&](const std::vector<std::string>& axes, const Expr& parts) {
    if (auto split = split_along(axes, parts, shapes, may_sum)) splits.push_back(std::move(*split));
  };
  for (size_t axis = 0; axis < sizes.leading().size(); ++axis) add({leading_name(axis)}, sizes.leading()[axis]);
  for (const auto& [axes, unit] : declared) {
    if (const Expr& size = sizes[axes.at(0)]; (size % unit == 0).surely()) add(axes, size / unit);
  }
  return splits;
}

}  // namespace cubind
