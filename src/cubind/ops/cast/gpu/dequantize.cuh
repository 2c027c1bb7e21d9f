// The dequantize kernel. Options fold away where they are constants.
#pragma once

#include "cubind/formats/fp8.cuh"
#include "cubind/ops/cast/gpu/tile.cuh"

namespace cubind::mxfp8 {

__device__ __forceinline__ float fp8_element(const unsigned* words, int index, Format format) {
  if constexpr (fp8::kHasInstructions) {
    const auto pair = static_cast<unsigned short>(words[index / 4] >> 16 * (index / 2 % 2));
    const unsigned halves = fp8::to_fp16_pair(pair, format);
    return packed::element<packed::Type::kFp16>(&halves, index % 2);
  } else {
    return decode(words[index / 4] >> 8 * (index % 4) & 0xFF, format);
  }
}

/// `scale_of` takes a vector and a place in it.
template <class Tile, class ScaleOf>
__device__ __forceinline__ void widen_tile(const Tile& tile, const DequantizeParams& params, Format format,
                                           ScaleOf scale_of) {
  constexpr int kVector = Tile::kVector;
  __shared__ typename Tile::template Stage<4> stage;
  Words<kVector / 4> data[Tile::kThreadRows];
  tile.load(params.from.data, data);

#pragma unroll
  for (int i = 0; i < Tile::kThreadRows; ++i) {
    float values[kVector];
#pragma unroll
    for (int column = 0; column < kVector; ++column) {
      values[column] = fp8_element(data[i].word, column, format) * scale_of(i, column);
    }
    Words<4> wide;
#pragma unroll
    for (int word = 0; word < 4; ++word) wide.word[word] = packed::pack<Tile::kWide>(values + word * kVector / 4);
    tile.store(params.y, stage, i, wide);
  }
  if constexpr (Tile::kStaged) __syncthreads();
  tile.flush(params.y, stage);
}

template <class Tile>
__device__ __forceinline__ void dequantize_tile(const DequantizeParams& params, Options options) {
  constexpr int kVector = Tile::kVector;
  const Tile tile(params.matrices, params.groups, options.grouped);

  // A thread's rows are all in one colwise block, and its columns in one rowwise block.
  const Byte* corner = tile.scales_of(params.from, options.colwise, options.swizzled);
  const auto code_at = [&](int line, int block) {
    return __ldg(corner + tile.scale_distance(params.from.grid, line, block, options.colwise, options.swizzled));
  };
  int row_codes[Tile::kThreadRows] = {};
  int column_codes[kVector] = {};
#pragma unroll
  for (int i = 0; i < Tile::kThreadRows; ++i) {
    if (!options.colwise && tile.holds(i)) row_codes[i] = code_at(tile.row(i), tile.left / kBlock);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    if (options.colwise && tile.holds(0) && tile.left + i < tile.columns) {
      column_codes[i] = code_at(tile.left + i, tile.top / kBlock);
    }
  }
  widen_tile(tile, params, options.format, [&](int i, int column) {
    return options.colwise ? scale_value(column_codes[column]) : scale_value(row_codes[i]);
  });
}

template <class Tile>
__device__ __forceinline__ void dequantize_blockwise_tile(const DequantizeParams& params, Options options) {
  const Tile tile(params.matrices);
  const ScaleGrid grid = params.from.grid;
  const float* column = reinterpret_cast<const float*>(params.from.scales) + tile.matrix * grid.lines * grid.blocks +
                        ((tile.first_column + tile.left) >> 7);
  float scales[Tile::kThreadRows] = {};
#pragma unroll
  for (int i = 0; i < Tile::kThreadRows; ++i) {
    const Index line = (tile.first_row + tile.row(i)) >> (options.block_2d ? 7 : 0);
    if (tile.holds(i)) scales[i] = __ldg(column + line * grid.blocks);
  }
  widen_tile(tile, params, Format::kE4m3, [&](int i, int) { return scales[i]; });
}

}  // namespace cubind::mxfp8
