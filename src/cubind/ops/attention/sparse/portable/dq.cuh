// The portable backend's separate pass for dq. It computes the weights a second time, and in return needs no atomic
// sums: it gives the same bits on every run.
#pragma once

#include "cubind/ops/attention/sparse/portable/pairs.cuh"

namespace cubind::attention {

/// Two pairs of warps.
__global__ void __launch_bounds__(128, 2)
    portable_backward_queries(const __grid_constant__ KernelParams params, const Grid grid,
                              const RowStatistics statistics, Element* dq) {
  auto& smem = dynamic_smem<StepSmem<RowTask<kStep>>>();
  const RowTask<kStep>& task = smem.task;
  if (threadIdx.x == 0) smem.task.start(params, grid);
  __syncthreads();
  PairedWarp<RowTask<kStep>> warp(params, smem);
  Walk walk(task.steps.begin, task.steps.end);
#pragma unroll 1
  for (bool first = true;; first = false) {
    const int code = next_step(params, task, walk);
    if (code < 0) break;
    if (first) {
      warp.copy_held(query_source(params, warp.product(), task.batch, task.head));
      warp.copy_statistics(warp.product(), statistics,
                           statistics.offset(params, task.batch, task.head, task.held.begin), grid.tile_tokens);
    }
    warp.copy_step(warp.product(), task.source(warp.product(), code), task.count(code));
    warp.take_step(code, false);
    __syncthreads();
  }
  if (warp.has_sums()) warp.store(dq, params.q_strides, params.q_len);
}

}  // namespace cubind::attention
