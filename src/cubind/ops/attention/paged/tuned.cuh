// The kernels that NVRTC compiles for one call. gpu.cpp sets the macros. Templates let it compile just the one it
// names.
#pragma once

#include "cubind/ops/attention/paged/dealt.cuh"
#include "cubind/ops/attention/paged/split.cuh"

namespace cubind::attention::paged {

struct Tuned {
  using Element = CUBIND_ELEMENT;
  static constexpr Tiling kTiling = {CUBIND_TILING};
  static constexpr Overlap kOverlap = Overlap{CUBIND_OVERLAP};
  static constexpr bool kWideFetch = CUBIND_WIDE_FETCH;
};

static_assert(sizeof(SplitSmem<Tuned>) <= CUBIND_SMEM_BYTES && sizeof(DealtSmem<Tuned>) <= CUBIND_SMEM_BYTES,
              "the Plan reserves less");

template <class Kernel = Tuned>
__global__ void __launch_bounds__(Block<Kernel>::kThreads, 1)
    attend_split(const __grid_constant__ Params params, int splits) {
  attend_in_cluster<Kernel>(params, {CUBIND_FEATURES}, splits);
}

template <class Kernel = Tuned>
__global__ void __launch_bounds__(Block<Kernel>::kThreads, 1)
    attend_dealt(const __grid_constant__ Params params, Pieces pieces) {
  attend_to_stretch<Kernel>(params, {CUBIND_FEATURES}, pieces);
}

template <class Kernel = Tuned>
__global__ void __launch_bounds__(kMergeThreads) merge_dealt(const __grid_constant__ Params params, Pieces pieces) {
  merge_pieces<Kernel>(params, {CUBIND_FEATURES}, pieces);
}

}  // namespace cubind::attention::paged
