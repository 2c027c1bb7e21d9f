// The kernels that take quantized arrays: the transpose of 2D blocks, and the conversions to and from MXFP8.
#pragma once

#include "cubind/ops/cast/gpu/blockwise/transposer.cuh"
#include "cubind/ops/cast/gpu/dequantize.cuh"
#include "cubind/ops/cast/gpu/maxima.cuh"

namespace cubind::mxfp8 {

template <bool kAligned, bool kSquare = true>
using ConversionTile = Tile<packed::Type::kBf16, conversion_tiling(kAligned, kSquare)>;

__device__ __forceinline__ float& float_scale(const Quantized& side, Index matrix, Index line, Index block) {
  return reinterpret_cast<float*>(side.scales)[(matrix * side.grid.lines + line) * side.grid.blocks + block];
}

template <class Tile>
__device__ __forceinline__ void transpose_tile(const ConversionParams& params) {
  __shared__ Transposer<Tile> transposer;
  const Tile tile(params.matrices);
  Words<2> rows[Tile::kThreadRows];
  tile.load(params.from.data, rows);
  if (const Index across = tile.first_column >> 7; threadIdx.x == 0) {
    float_scale(params.to, tile.matrix, across, tile.first_block) =
        float_scale(params.from, tile.matrix, tile.first_block, across);
  }
#pragma unroll
  for (int at = 0; at < Tile::kVector; ++at) {
    const auto pair = [&](int i) {
      return __byte_perm(rows[i].word[at / 4], rows[i + 1].word[at / 4], 0x40 + at % 4 * 0x11);
    };
    transposer.put(tile, 0, at, __byte_perm(pair(0), pair(2), 0x5410));
    transposer.put(tile, 4, at, __byte_perm(pair(4), pair(6), 0x5410));
  }
  __syncthreads();
  transposer.flush(tile, params.to.data);
}

/// The tiles cover the padding of the scales.
template <class Tile>
__device__ __forceinline__ void to_mxfp8_tile(const ConversionParams& params) {
  constexpr int kBlocks = Tile::kColumns / kBlock;
  const Tile tile(params.matrices);
  Byte* corner = params.to.scales + tile.matrix * params.to.grid.lines * params.to.grid.blocks;
  for (int index = threadIdx.x; index < Tile::kRows * kBlocks; index += Tile::kThreads) {
    const Index line = tile.first_row + index / kBlocks;
    const Index block = (tile.first_column >> 5) + index % kBlocks;
    if (line >= params.to.grid.lines || block >= params.to.grid.blocks) continue;
    const bool is_inside = line < tile.m && block * kBlock < tile.n;
    const Index from = params.block_2d ? tile.first_block : line;
    corner[scale_offset(params.to.grid, line, block, false, params.swizzled)] =
        is_inside ? cubind::fp8::code_of_scale(float_scale(params.from, tile.matrix, from, block / kBlocks)) : 0;
  }
}

template <class Tile>
__device__ __forceinline__ void from_mxfp8_tile(const ConversionParams& params) {
  __shared__ typename Tile::template Stage<2> stage;
  const Tile tile(params.matrices);
  const Byte* corner = params.from.scales + tile.matrix * params.from.grid.lines * params.from.grid.blocks;
  const Index block = (tile.first_column + tile.left) >> 5;
  int codes[Tile::kThreadRows] = {};
#pragma unroll
  for (int i = 0; i < Tile::kThreadRows; ++i) {
    const Index line = tile.first_row + tile.row(i);
    if (tile.holds(i)) codes[i] = __ldg(corner + scale_offset(params.from.grid, line, block, false, params.swizzled));
  }
  Words<2> rows[Tile::kThreadRows];
  tile.load(params.from.data, rows);
#pragma unroll
  for (int i = 0; i < Tile::kThreadRows; ++i) {
    int joint = cubind::fp8::joint_code(0, codes[i]);
#pragma unroll
    for (int bit = 1; bit < cubind::fp8::kBlock / Tile::kVector; bit *= 2)
      joint = max(joint, __shfl_xor_sync(~0U, joint, bit));
    if (tile.left % cubind::fp8::kBlock == 0 && tile.holds(i)) {
      float_scale(params.to, tile.matrix, tile.first_row + tile.row(i), block >> 2) = scale_value(joint);
    }
    Words<Tile::kVector> values;
#pragma unroll
    for (int at = 0; at < Tile::kVector; ++at) values.word[at] = bits_of(fp8_element(rows[i].word, at, Format::kE4m3));
    const float factor = cubind::fp8::shift_factor(codes[i], joint);
    tile.store(params.to.data, stage, i,
               encoded<packed::Type::kFp32>(values, Format::kE4m3, [&](int) { return factor; }));
  }
  if constexpr (Tile::kStaged) __syncthreads();
  tile.flush(params.to.data, stage);
}

// The tuned kernels are templates so that only the one that is asked for gets compiled.
template <bool kAligned>
__global__ void transpose(const __grid_constant__ ConversionParams params) {
  transpose_tile<ConversionTile<kAligned>>(params);
}

template <bool kAligned>
__global__ void to_mxfp8(const __grid_constant__ ConversionParams params) {
  to_mxfp8_tile<ConversionTile<kAligned>>(params);
}

template <bool kAligned>
__global__ void from_mxfp8(const __grid_constant__ ConversionParams params) {
  from_mxfp8_tile<ConversionTile<kAligned, false>>(params);
}

}  // namespace cubind::mxfp8
