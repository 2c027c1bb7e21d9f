// What the portable grouped products take, for the host and the device alike.
#pragma once

#include "cubind/ops/matmul/shared/params.cuh"

namespace cubind::grouped {

/// A group is an entry of the product's batch. It has some of a's rows, or some of the terms.
struct PortableParams {
  mxfp8::MatmulParams matmul;
  const int* starts;
  const int* block_starts;
  int groups;
  int tiles_down;  ///< A bound, for groups of rows and the leftover rows together. 0 for groups of terms.
  bool zero_leftover;
};

}  // namespace cubind::grouped
