// What a Plan asks of its tensors, wherever it runs.
#pragma once

#include "cubind/plan/plan.h"

namespace cubind {

size_t count_of(const Plan& plan, Buffer::Role role);

/// Throws InvalidArgument unless that is the number of its inputs and outputs.
void check_operand_count(const Plan& plan, size_t count);

/// The buffers of one role, with the sizes that they have for these inputs.
std::vector<Spec> specs_for(const Plan& plan, Buffer::Role role, int sm_count, std::span<const Tensor> inputs,
                            std::span<const int64_t> traced = {});

}  // namespace cubind
