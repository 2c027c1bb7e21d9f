// The main loop of the products on the CPU.
#pragma once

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

BatchMap batch_map_of(const BatchedInput& input);

/// Sums each tile of the result, and then runs `epilogue` on it, in parallel.
void sum_on_cpu(const Product& problem, const HostTensors& tensors,
                const std::function<void(const CpuTile&, CpuSums&)>& epilogue);
/// Rounds the sums into the tensor c.
void multiply_on_cpu(const Product& problem, const HostTensors& tensors);

}  // namespace cubind::mxfp8
