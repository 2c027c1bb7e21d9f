// What the declarations of MXFP8's casts and of blockwise fp8's have in common: the inputs and the prologues.
#pragma once

#include "cubind/ops/cast/problem.h"

namespace cubind::mxfp8 {

std::vector<DType> wide_dtypes();
void add_prologue_attributes(Cast cast, std::vector<AttributeRule>& rules);
/// `rows` names the axes before the last.
std::vector<OperandRule> cast_inputs(Cast cast, const Call& call, const std::string& rows);
void add_prologue_outputs(const Call& call, const std::string& rows, std::vector<OperandRule>& outputs);
/// Also sets the axis n.
Problem check_inputs(Cast cast, const Call& call, Sizes& sizes, Guards& guards);
std::vector<Independent> cast_factors(Cast cast, const Call& call);

}  // namespace cubind::mxfp8
