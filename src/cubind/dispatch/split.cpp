#include "cubind/dispatch/split.h"

namespace cubind {
namespace {

std::optional<int> axis_of(const NamedSplit& split, const Operand& operand, bool is_input) {
  const auto found = split.axes.find(operand.name);
  if (found == split.axes.end()) return std::nullopt;
  const int axis = found->second;
  if (axis == kShared) return is_input ? std::optional(kShared) : std::nullopt;
  const Expr& size = operand.spec.dim(axis);
  if (is_input && size.known() == 1) return kShared;
  const bool divides = size.same_as(split.parts) || (size % split.parts == 0).surely();
  return divides ? std::optional(axis) : std::nullopt;
}

}  // namespace

std::vector<Split> resolve_splits(const std::vector<NamedSplit>& declared, const std::vector<Operand>& inputs,
                                  const std::vector<Operand>& outputs) {
  std::vector<Split> splits;
  for (const NamedSplit& named : declared) {
    if ((named.parts <= 1).surely()) continue;
    Split split{.parts = named.parts};
    for (const auto* operands : {&inputs, &outputs}) {
      for (const Operand& operand : *operands) {
        if (const auto axis = axis_of(named, operand, operands == &inputs)) split.axes.push_back(*axis);
      }
    }
    if (split.axes.size() == inputs.size() + outputs.size()) splits.push_back(std::move(split));
  }
  return splits;
}

NamedSplit batch_split(int axis, const std::vector<Operand>& inputs, const std::vector<Operand>& outputs) {
  NamedSplit split{.parts = outputs.at(0).spec.dim(axis)};
  for (const auto* operands : {&inputs, &outputs}) {
    for (const Operand& operand : *operands) split.axes[operand.name] = axis;
  }
  return split;
}

}  // namespace cubind
