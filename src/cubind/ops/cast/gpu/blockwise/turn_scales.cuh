// A square tile has one scale in each of 256 sectors, and L2 is slow to write parts of sectors. So a large cast stores
// its scales block-major, and this kernel transposes them.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/cast/gpu/params.cuh"

namespace cubind::mxfp8 {

extern "C" __global__ void __launch_bounds__(kTurningThreads) turn_scales(const __grid_constant__ TurnParams params) {
  constexpr int kStep = kTurningThreads / kTurnedSide;
  __shared__ float square[kTurnedSide][kTurnedSide + 1];
  const bool is_of_rows = blockIdx.x < params.row_squares;
  const TurnedScales& side = is_of_rows ? params.rows : params.columns;
  const auto [lines, blocks] = side.grid;
  const unsigned number = blockIdx.x - (is_of_rows ? 0 : params.row_squares);
  const unsigned across = (blocks + kTurnedSide - 1) / kTurnedSide;
  const unsigned down = (lines + kTurnedSide - 1) / kTurnedSide;
  const Index start = number / across / down * lines * blocks;
  const Index first_line = Index{number / across % down} * kTurnedSide;
  const Index first_block = Index{number % across} * kTurnedSide;
  const int fast = threadIdx.x % kTurnedSide;
  device::join_chain_of_kernels();
  float values[kTurnedSide / kStep] = {};
#pragma unroll
  for (int i = 0; i < kTurnedSide / kStep; ++i) {
    const Index block = first_block + threadIdx.x / kTurnedSide + i * kStep;
    if (block < blocks && first_line + fast < lines) values[i] = side.from[start + block * lines + first_line + fast];
  }
#pragma unroll
  for (int i = 0; i < kTurnedSide / kStep; ++i) square[fast][threadIdx.x / kTurnedSide + i * kStep] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTurnedSide / kStep; ++i) {
    const int slow = threadIdx.x / kTurnedSide + i * kStep;
    if (first_line + slow < lines && first_block + fast < blocks) {
      side.to[start + (first_line + slow) * blocks + first_block + fast] = square[slow][fast];
    }
  }
}

}  // namespace cubind::mxfp8
