// Reverse-mode differentiation of a Program.
#pragma once

#include "cubind/ops/attention/shared/function/program.h"

namespace cubind::attention::ir {

/// Adds the derivative of `result` by each of `sources`, which are float leaves or loads. It is kNone where it is 0.
std::vector<Id> differentiate(Program& program, Id result, std::span<const Id> sources);

}  // namespace cubind::attention::ir
