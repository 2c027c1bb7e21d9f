// The grouped products on Hopper's main loop.
#pragma once

#include "cubind/ops/matmul/grouped/products.h"
#include "cubind/ops/matmul/shared/gemm/plan.h"

namespace cubind::grouped {

gemm::Problem loop_problem(const Product& product);

}  // namespace cubind::grouped
