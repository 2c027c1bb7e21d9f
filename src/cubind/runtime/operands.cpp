#include "cubind/runtime/operands.h"

#include <algorithm>

#include "cubind/base/error.h"

namespace cubind {

size_t count_of(const Plan& plan, Buffer::Role role) { return std::ranges::count(plan.buffers(), role, &Buffer::role); }

void check_operand_count(const Plan& plan, size_t count) {
  const size_t input_count = count_of(plan, Buffer::Role::kInput);
  const size_t output_count = count_of(plan, Buffer::Role::kOutput);
  if (count != input_count + output_count) {
    throw InvalidArgument(plan.name(), " has ", plan.buffers().size(), " buffers (", input_count, " inputs, ",
                          output_count, " outputs, then scratch, which may be left out), but got ", count);
  }
}

std::vector<Spec> specs_for(const Plan& plan, Buffer::Role role, int sm_count, std::span<const Tensor> inputs,
                            std::span<const int64_t> traced) {
  if (const size_t count = count_of(plan, Buffer::Role::kInput); inputs.size() != count) {
    throw InvalidArgument(plan.name(), " takes ", count, " inputs, but got ", inputs.size());
  }
  std::vector<std::span<const int64_t>> shapes;
  for (const Tensor& input : inputs) {
    const Buffer& buffer = plan.buffer(static_cast<int>(shapes.size()));
    if (input.shape.size() != buffer.shape.size()) {
      throw InvalidArgument(plan.name(), ": ", buffer.name, " is ", input.spec(), ", but this Plan is for ", buffer);
    }
    shapes.push_back(input.shape);
  }
  const Bindings bindings{.shapes = shapes, .sm_count = sm_count, .traced = traced};
  plan.guards().check(bindings);
  std::vector<Spec> specs;
  for (const Buffer& buffer : plan.buffers()) {
    if (buffer.role != role) continue;
    Spec& spec = specs.emplace_back(Spec{.dtype = buffer.dtype});
    for (const Expr& dim : buffer.shape) spec.shape.emplace_back(dim.evaluate(bindings));
  }
  return specs;
}

}  // namespace cubind
