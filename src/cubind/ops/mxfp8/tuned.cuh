// The kernels that are compiled at run time, for one CUBIND_WIDE type, CUBIND_TILING and CUBIND_OPTIONS.
#pragma once

#include "cubind/ops/mxfp8/dequantize.cuh"
#include "cubind/ops/mxfp8/quantize.cuh"

namespace cubind::mxfp8 {

using TunedTile = Tile<packed::Type::CUBIND_WIDE, Tiling{CUBIND_TILING}>;

// They are templates so that only the one that is asked for gets compiled.
template <class Tile = TunedTile>
__global__ void __launch_bounds__(Tile::kThreads) quantize(const __grid_constant__ QuantizeParams params) {
  quantize_tile<Tile>(params, Options{CUBIND_OPTIONS});
}

template <class Tile = TunedTile>
__global__ void __launch_bounds__(Tile::kThreads) dequantize(const __grid_constant__ DequantizeParams params) {
  dequantize_tile<Tile>(params, Options{CUBIND_OPTIONS});
}

}  // namespace cubind::mxfp8
