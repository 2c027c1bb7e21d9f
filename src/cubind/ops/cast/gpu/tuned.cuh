// The kernels that are compiled at run time, for the Config, Tiling and Options that the planner generates.
#pragma once

#include "cubind/ops/cast/gpu/blockwise/quantize.cuh"
#include "cubind/ops/cast/gpu/dequantize.cuh"
#include "cubind/ops/cast/gpu/quantize.cuh"

namespace cubind::mxfp8 {

using TunedTile = Tile<packed::Type{generated::Config::wide}, generated::Tiling::as<Tiling>()>;

/// A function, since NVRTC would read a constexpr struct from global memory.
__device__ __forceinline__ Options tuned_options() { return generated::Options::as<Options>(); }

/// For the generated format, and values of kType.
template <class Tile, packed::Type kType = Tile::kWide, bool kBlockwise = generated::Config::blockwise>
struct TunedQuantizer : Quantizer<Tile, kType> {
  __device__ __forceinline__ TunedQuantizer(const Tile& tile, typename TunedQuantizer::Smem& smem)
      : Quantizer<Tile, kType>(tile, smem, tuned_options()) {}
};

template <class Tile, packed::Type kType>
struct TunedQuantizer<Tile, kType, true> : BlockwiseQuantizer<Tile, kType> {
  __device__ __forceinline__ TunedQuantizer(const Tile& tile, typename TunedQuantizer::Smem& smem)
      : BlockwiseQuantizer<Tile, kType>(tile, smem, tuned_options(), generated::Blockwise::as<Blockwise>()) {}
};

/// Holds a thread with eight vectors to 64 registers, so that enough warps have loads in flight. 0 sets no bound.
inline constexpr int kResidentBlocks =
    TunedTile::kThreadRows == 8 && !TunedTile::kStaged && TunedTile::kThreads >= 64 ? 1024 / TunedTile::kThreads : 0;

// They are templates so that only the one that is asked for gets compiled.
template <class Tile = TunedTile>
__global__ void __launch_bounds__(Tile::kThreads, kResidentBlocks)
    quantize(const __grid_constant__ QuantizeParams params) {
  if constexpr (generated::Config::blockwise) {
    quantize_blockwise_tile<Tile>(params, tuned_options(), generated::Blockwise::as<Blockwise>());
  } else {
    quantize_tile<Tile>(params, tuned_options());
  }
}

template <class Tile = TunedTile>
__global__ void __launch_bounds__(Tile::kThreads) dequantize(const __grid_constant__ DequantizeParams params) {
  if constexpr (generated::Config::blockwise) {
    dequantize_blockwise_tile<Tile>(params, tuned_options());
  } else {
    dequantize_tile<Tile>(params, tuned_options());
  }
}

}  // namespace cubind::mxfp8
