// The kernels that are compiled at run time, for the Config and the Options that the planner generates.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/matmul/grouped/rows/sums.cuh"
#include "cubind/ops/matmul/grouped/rows/tiles.cuh"

namespace cubind::grouped {

// They are templates so that only the one that is asked for gets compiled.
template <class Config = generated::Config>
__global__ void __launch_bounds__(kTileThreads, Config::resident) tiles(const __grid_constant__ TileParams params) {
  device::join_chain_of_kernels();
  make_tile<packed::Type{Config::type}, Source{Config::source}, 4>(params, generated::Options::as<TileOptions>());
}

template <class Config = generated::Config>
__global__ void __launch_bounds__(kSumThreads) sums(const __grid_constant__ SumParams params) {
  device::join_chain_of_kernels();
  sum_pairs<packed::Type{Config::type}>(params, generated::Options::aligned);
}

}  // namespace cubind::grouped
