// How the CPU backend cuts a matrix into tiles, and reads and writes their rows.
// The inner loops have a fixed length and work on local arrays, so that -O2 vectorizes them.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "cubind/base/float16.h"
#include "cubind/base/isa.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/cast/problem.h"

namespace cubind::mxfp8::cpu {

inline constexpr int kTileBlocks = 64;
inline constexpr Index kTileColumns = Index{kTileBlocks} * kBlock;

template <class Element>
using Block = std::array<Element, kBlock>;
/// One value for each column of a tile.
template <class Element>
using Row = std::array<Block<Element>, kTileBlocks>;

/// Up to a block of rows, of up to kTileColumns columns.
struct Tile {
  Index matrix;
  Index row;
  Index column;
  Index strip;  ///< Its row of colwise scales.
  Index start;  ///< In elements.
  Index stride;
  int rows;
  int columns;

  [[nodiscard]] int blocks() const { return (columns + kBlock - 1) / kBlock; }
};

/// Up to 32 rows of one group. The rows that the sizes leave over are one more group.
struct Strip {
  Index row = 0;
  int rows = 0;
  Index group = 0;
};

/// `problem.strips()` for each matrix, of which the unused ones have no rows. Without groups it gives none.
std::vector<Strip> find_strips(const Problem& problem, const Call& call, const HostTensors& tensors);

/// In parallel.
void for_each_tile(const Problem& problem, const std::vector<Strip>& strips,
                   const std::function<void(const Tile&)>& visit);

/// Converts one row of a tile. A short last block is filled with zeros.
template <class From, class To, class Convert>
void read_row(const void* buffer, const Tile& tile, int row, Row<To>& values, Convert convert) {
  const From* from = static_cast<const From*>(buffer) + tile.start + row * tile.stride;
  Block<From> last;
  for (int block = 0; block < tile.blocks(); ++block, from += kBlock) {
    if (const int left = tile.columns - block * kBlock; left < kBlock) {
      last = {};
      std::copy_n(from, left, last.begin());
      from = last.data();
    }
#pragma GCC ivdep
    for (int i = 0; i < kBlock; ++i) values[block][i] = convert(from[i]);
  }
}

/// `element` takes a block and a place in it.
template <class To, class Element>
void write_row(void* buffer, const Tile& tile, int row, Element element) {
  Row<To> results;
  for (int block = 0; block < tile.blocks(); ++block) {
    for (int i = 0; i < kBlock; ++i) results[block][i] = static_cast<To>(element(block, i));
  }
  std::memcpy(static_cast<To*>(buffer) + tile.start + row * tile.stride, results.data(), tile.columns * sizeof(To));
}

inline void widen_row(const void* x, DType dtype, const Tile& tile, int row, Row<float>& values) {
  if (dtype == DType::kBfloat16) {
    read_row<uint16_t>(x, tile, row, values, [](uint16_t bits) { return bf16_to_float(bits); });
  } else if (dtype == DType::kFloat16) {
    read_row<uint16_t>(x, tile, row, values, [](uint16_t bits) { return fp16_to_float(bits); });
  } else {
    read_row<float>(x, tile, row, values, [](float value) { return value; });
  }
}

template <class Element>
void narrow_row(void* y, DType dtype, const Tile& tile, int row, Element element) {
  if (dtype == DType::kBfloat16) {
    write_row<uint16_t>(y, tile, row, [&](int block, int i) { return float_to_bf16(element(block, i)); });
  } else if (dtype == DType::kFloat16) {
    write_row<uint16_t>(y, tile, row, [&](int block, int i) { return float_to_fp16(element(block, i)); });
  } else {
    write_row<float>(y, tile, row, element);
  }
}

/// The values of a tile that is to be quantized.
struct Source {
  const void* data;
  DType dtype;
  Tile tile;  ///< With the start and the stride that it has in `data`.
};

}  // namespace cubind::mxfp8::cpu
