// The kernels that copy an operand which the main loop cannot read well where it lies.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/device/math.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/ops/matmul/shared/gemm/params.cuh"

namespace cubind::gemm {

using namespace cubind::device;

/// Starts each row at a multiple of kStepBytes. A thread writes 16 bytes. Those after a row's end are never read.
template <class Config>
__global__ void __launch_bounds__(kPaddingThreads) pad_rows(const __grid_constant__ PaddingParams params) {
  join_chain_of_kernels();
  const unsigned across = (params.row_bytes + kStepBytes - 1) / kStepBytes * (kStepBytes / 16);
  const Index vector = Index{blockIdx.x} * kPaddingThreads + threadIdx.x;
  const Index row = vector / across;
  const Index first = (vector - row * across) * 16;
  if (row >= params.rows || first >= params.row_bytes) return;
  const Index at = row * params.row_bytes + first;
  const Index size = params.rows * params.row_bytes;
  const int skip = vector_io::misalignment(params.from + at, 16);
  const auto* aligned = reinterpret_cast<const vector_io::Words<4>*>(params.from + at - skip);
  reinterpret_cast<vector_io::Words<4>*>(params.to)[vector] =
      at >= skip && at - skip + 32 <= size ? vector_io::straddle(aligned[0], aligned[1], skip)
                                           : vector_io::load_bytes<4>(params.from + at, min(size - at, Index{16}));
}

/// From [matrices, lines, blocks] to [matrices, blocks, lines].
template <class Config>
__global__ void __launch_bounds__(kTransposedSide * 8)
    transpose_scales(const float* from, float* to, int lines, int blocks) {
  constexpr int kSide = kTransposedSide;
  __shared__ float square[kSide][kSide + 1];
  join_chain_of_kernels();
  const unsigned across = ceil_div(blocks, kSide);
  const unsigned down = ceil_div(lines, kSide);
  const int first_block = blockIdx.x % across * kSide;
  const int first_line = blockIdx.x / across % down * kSide;
  const int start = blockIdx.x / across / down * lines * blocks;
  const int lane = lane_index();
#pragma unroll
  for (int i = 0; i < kSide / 8; ++i) {
    const int line = threadIdx.x / 32 + 8 * i;
    const bool exists = first_line + line < lines && first_block + lane < blocks;
    square[line][lane] = exists ? from[start + (first_line + line) * blocks + first_block + lane] : 0;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kSide / 8; ++i) {
    const int block = threadIdx.x / 32 + 8 * i;
    if (first_block + block >= blocks || first_line + lane >= lines) continue;
    to[start + (first_block + block) * lines + first_line + lane] = square[lane][block];
  }
}

}  // namespace cubind::gemm
