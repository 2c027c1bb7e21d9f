// The backends of mxfp8.matmul. Its inputs are a_data, a_scales, b_data and b_scales, and its output is c.
#pragma once

#include "cubind/ops/matmul/shared/problem.h"

namespace cubind::mxfp8 {

Product matmul_problem(const Call& call);

std::vector<GpuBackend> matmul_backends();
std::vector<Knob> matmul_knobs();

}  // namespace cubind::mxfp8
