// Zeroes the counter of a queue that has no schedule. Unlike a fill, it lets the main kernel start early.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"

namespace cubind::attention {

__global__ void start_queue(const Queue queue) {
  join_chain_of_kernels();
  *queue.taken = 0;
}

}  // namespace cubind::attention
