// The kernels that NVRTC compiles for one call. Templates let it compile just the one that gpu.cpp names.
#pragma once

#include "cubind/ops/attention/paged/split_kv.cuh"
#include "cubind/ops/attention/paged/stream_k.cuh"

namespace cubind::attention::paged {

using generated::Config;

struct Tuned {
  using Element = decltype(element_of<Params::is_bf16>());
  static constexpr Tiling kTiling = generated::Tiling::as<Tiling>();
  static constexpr Overlap kOverlap = Overlap{Config::overlap};
  static constexpr bool kWideFetch = Config::wide_fetch;
  static constexpr bool kEvictsFirst = Config::evicts_first;
};

static_assert(sizeof(SplitSmem<Tuned>) <= Config::smem_bytes && sizeof(StreamKSmem<Tuned>) <= Config::smem_bytes,
              "the Plan reserves less");

template <class Kernel = Tuned>
__global__ void __launch_bounds__(Block<Kernel>::kThreads, 1)
    attend_split(const __grid_constant__ Params params, int splits) {
  attend_in_cluster<Kernel>(params, splits);
}

template <class Kernel = Tuned>
__global__ void __launch_bounds__(Block<Kernel>::kThreads, 1)
    attend_stream_k(const __grid_constant__ Params params, Partials partials) {
  attend_to_range<Kernel>(params, partials);
}

}  // namespace cubind::attention::paged
