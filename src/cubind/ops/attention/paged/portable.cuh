// The kernel that the build compiles: stream-K for one type of pages and one padded dim, with options read at run time.
#pragma once

#include "cubind/ops/attention/paged/stream_k.cuh"

namespace cubind::attention::paged {

struct Portable {
  using Element = ELEMENT;
  static constexpr Tiling kTiling = portable_tiling(DIM, ELEMENT_BYTES);
  static constexpr Overlap kOverlap = Overlap::kNever;
  static constexpr bool kWideFetch = DIM * ELEMENT_BYTES > 128;
  static constexpr bool kEvictsFirst = false;
};

extern "C" __global__ void __launch_bounds__(Block<Portable>::kThreads, 1)
    portable_stream_k(const __grid_constant__ Params params, Partials partials) {
  attend_to_range<Portable>(params, partials);
}

}  // namespace cubind::attention::paged
