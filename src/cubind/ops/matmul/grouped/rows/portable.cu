// The kernels that the build compiles. Those of the routing serve the tuned backend too.
#include "cubind/device/latency.cuh"
#include "cubind/ops/matmul/grouped/rows/routing.cuh"
#include "cubind/ops/matmul/grouped/rows/sums.cuh"
#include "cubind/ops/matmul/grouped/rows/tiles.cuh"

namespace cubind::grouped {

extern "C" __global__ void lay_out_groups(const __grid_constant__ LayoutParams params) {
  device::join_chain_of_kernels();
  lay_out_group(params);
}

extern "C" __global__ void __launch_bounds__(kChunkPairs) rank_pairs(const __grid_constant__ RoutingParams params) {
  device::join_chain_of_kernels();
  rank_in_chunk(params);
}

extern "C" __global__ void scan_chunks(const __grid_constant__ RoutingParams params) {
  device::join_chain_of_kernels();
  scan_over_chunks(params);
}

extern "C" __global__ void place_pairs(const __grid_constant__ RoutingParams params) {
  device::join_chain_of_kernels();
  place_in_groups(params);
}

extern "C" __global__ void sum_dp(const __grid_constant__ WeightGradientParams params) {
  device::join_chain_of_kernels();
  sum_weight_gradient(params);
}

#define CUBIND_TILE_KERNEL(prefix, name, type, source)                                                      \
  extern "C" __global__ void prefix##name(const __grid_constant__ TileParams params, TileOptions options) { \
    device::join_chain_of_kernels();                                                                        \
    make_tile<packed::Type::type, Source::source, 1>(params, options);                                      \
  }

#define CUBIND_ROW_KERNELS(name, type)                                                                   \
  CUBIND_TILE_KERNEL(rows_, name, type, kRows)                                                           \
  CUBIND_TILE_KERNEL(gate_, name, type, kGate)                                                           \
  CUBIND_TILE_KERNEL(gate_gradient_, name, type, kGateGradient)                                          \
  extern "C" __global__ void sum_##name(const __grid_constant__ SumParams params, TileOptions options) { \
    device::join_chain_of_kernels();                                                                     \
    sum_pairs<packed::Type::type>(params, options.aligned);                                              \
  }

CUBIND_ROW_KERNELS(bfloat16, kBf16)
CUBIND_ROW_KERNELS(float16, kFp16)

}  // namespace cubind::grouped
