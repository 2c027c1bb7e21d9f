// The kernel of write_pages, for both backends. A thread has one run of elements.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/write_pages/write.cuh"

namespace cubind::attention::write {

extern "C" __global__ void __launch_bounds__(kThreads)
    write_pages(const __grid_constant__ Params params, unsigned runs) {
  device::join_chain_of_kernels();
  const unsigned run = blockIdx.x * kThreads + threadIdx.x;
  if (run >= runs) return;
  const bool is_even = params.dim % kRunElements == 0;
  const unsigned row_runs = is_even ? params.dim / kRunElements : params.dim;
  const unsigned row = run / row_runs;
  if (is_even) {
    write_run<kRunElements>(params, row / params.kv_heads, row % params.kv_heads, run % row_runs * kRunElements);
  } else {
    write_run<1>(params, row / params.kv_heads, row % params.kv_heads, run % row_runs);
  }
}

}  // namespace cubind::attention::write
