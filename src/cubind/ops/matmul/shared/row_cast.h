// The wide first operand of a matmul, which the op casts itself.
#pragma once

#include "cubind/ops/matmul/shared/problem.h"
#include "cubind/plan/fields.h"

namespace cubind::mxfp8 {

/// The input "a", in place of a_data and a_scales.
OperandRule wide_rule(const std::string& hint);
/// Its scales have a name and a shape, but no buffer yet.
Factor wide_factor(const Call& call, const Sizes& sizes, Scaling scaling);

/// Adds scratch for the cast of the problem's wide a, which it then points there.
Fields<RowCast> cast_into_scratch(Product& problem, Plan& plan);
/// The same, and adds the launch that casts it. On Hopper that may be programmatic.
void launch_cast(Product& problem, const DeviceInfo& gpu, Plan& plan, bool programmatic = false);

/// Writes c, whether or not a is wide.
void cast_and_multiply_on_cpu(Product problem, HostTensors tensors);

}  // namespace cubind::mxfp8
