// The small kernels that run before and after the main ones, each one pass over the tokens.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/rowwise.cuh"
#include "cubind/ops/attention/sparse/sm90/dq_sums.cuh"

namespace cubind::attention {

__global__ void __launch_bounds__(256)
    prepare_rows(const __grid_constant__ Params params, const RowStatistics statistics, float4* dq_sums) {
  make_statistics(params, statistics, dq_sums);
  // It runs beside the kernels that sort the mask, and the main kernel waits for this one alone.
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

/// Scales the sums of dq and rounds them. One warpgroup for each square.
__global__ void __launch_bounds__(2 * kDim)
    round_dq(const __grid_constant__ Params params, const RowStatistics statistics, float* dq_sums, Element* dq) {
  let_next_kernel_start();
  // The last heads are those that L2 still holds.
  const uint32_t tile = gridDim.x - 1 - blockIdx.x;
  const Rows rows(params, statistics, tile);
  const int panel = threadIdx.x / 128;
  const float4* from = warp_part_of_square(dq_sums, int64_t{tile} * kFragmentRows, panel);
  float values[kSquareValues] = {};
#pragma unroll
  for (int i = 0; i < kSquareValues / 4; ++i) add_four(values, i, __ldcs(from + 32 * i + lane_index()));
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = rows.first + fragment_row() + 8 * half;
    Element* row = dq + params.q_strides.offset(rows.batch, rows.head, token) + panel * kPanelColumns;
    store_row(token < params.q_len ? row : nullptr, values, half, params.rule.scale,
              params.dim - panel * kPanelColumns);
  }
}

}  // namespace cubind::attention
