// The portable backend's copies of the kernels that depend on neither the type nor the dim.
#pragma once

#include "cubind/ops/attention/sparse/rowwise.cuh"
#include "cubind/ops/attention/sparse/spans.cuh"
#include "cubind/ops/attention/sparse/transpose.cuh"

namespace cubind::attention {

template __global__ void sort_entries<false>(const __grid_constant__ Params, Columns);
template __global__ void sort_entries<true>(const __grid_constant__ Params, Columns);

}  // namespace cubind::attention
