// Copies a staged array into rows that TMA can read.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"

namespace cubind::attention {

/// A warp for each row. A Word is as large as an element.
template <class Word>
__global__ void __launch_bounds__(kAlignThreads) align_rows(const AlignedRows rows) {
  const int64_t row = int64_t{blockIdx.x} * (kAlignThreads / 32) + threadIdx.x / 32;
  if (row >= rows.count) return;
  const Word* from = static_cast<const Word*>(rows.from) + row * rows.from_keys;
  Word* to = static_cast<Word*>(rows.to) + row * rows.to_keys;
  const int gap = rows.to_keys - rows.keys;
#pragma unroll 4
  for (int at = lane_index(); at < rows.to_keys; at += 32) {
    to[at] = __ldg(from + (at < rows.gap_start ? at : max(at - gap, 0)));
  }
}

}  // namespace cubind::attention
