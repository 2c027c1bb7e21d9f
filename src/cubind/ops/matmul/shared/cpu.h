// The main loop of the products on the CPU.
#pragma once

#include "cubind/base/float16.h"
#include "cubind/ops/matmul/shared/problem.h"

namespace cubind::mxfp8 {

inline constexpr int kCpuTileSide = 192;
/// The spare columns keep a column of rows from crowding into a few cache sets.
inline constexpr int kCpuRowLength = kCpuTileSide + 16;
using CpuSums = float[kCpuTileSide][kCpuRowLength];

struct CpuTile {
  unsigned entry;
  Index row;
  Index column;
  int rows;
  int columns;
};

/// An element of an array of float32, bfloat16 or float16.
inline float float_at(const void* array, DType dtype, Index at) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(array)[at];
  const uint16_t bits = static_cast<const uint16_t*>(array)[at];
  return dtype == DType::kBfloat16 ? bf16_to_float(bits) : fp16_to_float(bits);
}

BatchMap batch_map_of(const BatchedInput& input);

/// Sums each tile of the result, and then runs `epilogue` on it, in parallel.
void sum_on_cpu(const Product& problem, const HostTensors& tensors,
                const std::function<void(const CpuTile&, CpuSums&)>& epilogue);
/// Rounds the sums into the tensor c.
void multiply_on_cpu(const Product& problem, const HostTensors& tensors);
/// c [m, n] = a [m, k] times the transpose of b [n, k], all dense.
void multiply_floats(const float* a, const float* b, float* c, Index m, Index n, Index k);

}  // namespace cubind::mxfp8
