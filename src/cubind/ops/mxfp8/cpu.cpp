// The CPU backend. Its inner loops have a fixed length and work on local arrays, so that -O2 vectorizes them.
#include <algorithm>
#include <array>
#include <cstring>

#include "cubind/base/float16.h"
#include "cubind/base/parallel.h"
#include "cubind/ops/mxfp8/backends.h"
#include "cubind/ops/mxfp8/problem.h"

#if defined(__x86_64__) && !defined(__clang__) && !defined(__SANITIZE_THREAD__)
#define CUBIND_FOR_EACH_ISA [[gnu::flatten, gnu::target_clones("arch=x86-64-v4", "avx2", "default")]]
#else
#define CUBIND_FOR_EACH_ISA
#endif

namespace cubind::mxfp8 {
namespace {

constexpr int kTileBlocks = 64;
constexpr Index kTileColumns = Index{kTileBlocks} * kBlock;

template <class Element>
using Block = std::array<Element, kBlock>;
/// One value for each column of a tile.
template <class Element>
using Row = std::array<Block<Element>, kTileBlocks>;

/// Up to 32 rows of up to kTileColumns columns.
struct Tile {
  Index matrix;
  Index row;
  Index column;
  Index start;  ///< In elements.
  Index stride;
  int rows;
  int columns;

  [[nodiscard]] int blocks() const { return (columns + kBlock - 1) / kBlock; }
};

Index value_of(const Expr& size) { return size.evaluate({}); }

void for_each_tile(const Problem& problem, const std::function<void(const Tile&)>& visit) {
  const Index m = value_of(problem.m);
  const Index n = value_of(problem.n);
  const Index down = value_of(ceil_div(m, kBlock));
  const Index across = value_of(ceil_div(n, kTileColumns));
  const Index count = value_of(problem.batch) * down * across;
  const Index per_task = kBlock * kTileColumns / (std::min<Index>(m, kBlock) * std::min(n, kTileColumns));
  parallel_for(value_of(ceil_div(count, per_task)), [&](Index task) {
    for (Index index = task * per_task; index < std::min(count, (task + 1) * per_task); ++index) {
      const Index matrix = index / across / down;
      const Index row = index / across % down * kBlock;
      const Index column = index % across * kTileColumns;
      visit({.matrix = matrix,
             .row = row,
             .column = column,
             .start = (matrix * m + row) * n + column,
             .stride = n,
             .rows = static_cast<int>(std::min<Index>(kBlock, m - row)),
             .columns = static_cast<int>(std::min(kTileColumns, n - column))});
    }
  });
}

struct Quantized {
  uint8_t* data = nullptr;
  uint8_t* scales = nullptr;
  ScaleGrid grid;
  bool colwise = false;
  bool swizzled = false;

  Quantized(const Problem& problem, const Side& side, const HostTensors& tensors)
      : data(tensors.get<uint8_t>(side.data)),
        scales(tensors.get<uint8_t>(side.scales)),
        grid{value_of(problem.lines(side)), value_of(problem.blocks(side))},
        colwise(side.colwise),
        swizzled(problem.options.swizzled) {}

  /// The scale of an element of the tile.
  [[nodiscard]] uint8_t& scale(const Tile& tile, int row, int column) const {
    const Index line = colwise ? tile.column + column : tile.row + row;
    const Index block = (colwise ? tile.row : tile.column + column) >> 5;
    return scales[tile.matrix * grid.lines * grid.blocks + scale_offset(grid, line, block, colwise, swizzled)];
  }
};

/// Converts one row of a tile. A short last block is filled with zeros.
template <class From, class Convert>
void read_row(const void* buffer, const Tile& tile, int row, Row<float>& values, Convert convert) {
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

/// Each format gets a loop of its own: one that asks for the format is not vectorized.
template <class Scaled>
void encode_row(uint8_t* data, bool e5m2, const Tile& tile, int row, Scaled scaled) {
  if (e5m2) {
    write_row<uint8_t>(data, tile, row, [&](int block, int i) { return encode(scaled(block, i), true); });
  } else {
    write_row<uint8_t>(data, tile, row, [&](int block, int i) { return encode(scaled(block, i), false); });
  }
}

void widen_row(const void* x, DType dtype, const Tile& tile, int row, Row<float>& values) {
  if (dtype == DType::kBfloat16) {
    read_row<uint16_t>(x, tile, row, values, [](uint16_t bits) { return bf16_to_float(bits); });
  } else if (dtype == DType::kFloat16) {
    read_row<uint16_t>(x, tile, row, values, [](uint16_t bits) { return fp16_to_float(bits); });
  } else {
    read_row<float>(x, tile, row, values, [](float value) { return value; });
  }
}

/// Bits that order as |value| does, with NaN as 0.
int magnitude_of(float value) {
  const int magnitude = bits_of(value) & 0x7FFFFFFF;
  return magnitude > kInfinityBits ? 0 : magnitude;
}

float largest_of(const Block<float>& values) {
  int largest = 0;
  for (int i = 0; i < kBlock; ++i) largest = larger(largest, magnitude_of(values[i]));
  return float_of(largest);
}

/// Each column's largest magnitude, or with 2D blocks that of its 32 columns.
void find_column_maxima(const void* x, DType dtype, bool block_2d, const Tile& tile, Row<float>& maxima) {
  std::fill_n(maxima.begin(), tile.blocks(), Block<float>{});
  Row<float> values;
  for (int row = 0; row < tile.rows; ++row) {
    widen_row(x, dtype, tile, row, values);
    for (int block = 0; block < tile.blocks(); ++block) {
      for (int i = 0; i < kBlock; ++i) {
        maxima[block][i] = float_of(larger(bits_of(maxima[block][i]), magnitude_of(values[block][i])));
      }
    }
  }
  for (int block = 0; block_2d && block < tile.blocks(); ++block) maxima[block].fill(largest_of(maxima[block]));
}

CUBIND_FOR_EACH_ISA void quantize_tile(const void* x, DType dtype, Options options, Quantized rows, Quantized columns,
                                       Tile tile) {
  Row<float> maxima;
  Row<float> column_factors;
  if (options.colwise || options.block_2d) find_column_maxima(x, dtype, options.block_2d, tile, maxima);
  for (int column = 0; options.colwise && column < tile.blocks() * kBlock; ++column) {
    const int code = scale_code(maxima[column / kBlock][column % kBlock], options);
    column_factors[column / kBlock][column % kBlock] = inverse_scale(code);
    if (column < tile.columns) columns.scale(tile, 0, column) = static_cast<uint8_t>(code);
  }
  Row<float> values;
  std::array<float, kTileBlocks> row_factors;
  for (int row = 0; row < tile.rows; ++row) {
    widen_row(x, dtype, tile, row, values);
    if (options.colwise) {
      encode_row(columns.data, options.e5m2, tile, row,
                 [&](int block, int i) { return values[block][i] * column_factors[block][i]; });
    }
    if (!options.rowwise) continue;
    for (int block = 0; block < tile.blocks(); ++block) {
      const int code = scale_code(options.block_2d ? maxima[block][0] : largest_of(values[block]), options);
      row_factors[block] = inverse_scale(code);
      rows.scale(tile, row, block * kBlock) = static_cast<uint8_t>(code);
    }
    encode_row(rows.data, options.e5m2, tile, row,
               [&](int block, int i) { return values[block][i] * row_factors[block]; });
  }
}

CUBIND_FOR_EACH_ISA void dequantize_tile(Quantized from, bool e5m2, void* y, DType dtype, Tile tile) {
  Row<float> scales;
  Row<float> values;
  scales[tile.blocks() - 1] = {};
  for (int column = 0; from.colwise && column < tile.columns; ++column) {
    scales[column / kBlock][column % kBlock] = scale_value(from.scale(tile, 0, column));
  }
  const auto product = [&](int block, int i) { return values[block][i] * scales[block][i]; };
  for (int row = 0; row < tile.rows; ++row) {
    for (int block = 0; !from.colwise && block < tile.blocks(); ++block) {
      scales[block].fill(scale_value(from.scale(tile, row, block * kBlock)));
    }
    if (e5m2) {
      read_row<uint8_t>(from.data, tile, row, values, [](uint8_t byte) { return decode(byte, true); });
    } else {
      read_row<uint8_t>(from.data, tile, row, values, [](uint8_t byte) { return decode(byte, false); });
    }
    if (dtype == DType::kBfloat16) {
      write_row<uint16_t>(y, tile, row, [&](int block, int i) { return float_to_bf16(product(block, i)); });
    } else if (dtype == DType::kFloat16) {
      write_row<uint16_t>(y, tile, row, [&](int block, int i) { return float_to_fp16(product(block, i)); });
    } else {
      write_row<float>(y, tile, row, product);
    }
  }
}

}  // namespace

void quantize_on_cpu(const Call& call, const HostTensors& tensors) {
  const Problem problem = quantize_problem(call);
  for (const Side& side : {kRows, kColumns}) {
    if (!problem.padded || !problem.has(side)) continue;
    std::memset(tensors.get(side.scales), 0, value_of(problem.scales_spec(side).size()));
  }
  const void* x = tensors.get("x");
  const Quantized rows(problem, kRows, tensors);
  const Quantized columns(problem, kColumns, tensors);
  for_each_tile(problem,
                [&](const Tile& tile) { quantize_tile(x, problem.wide, problem.options, rows, columns, tile); });
}

void dequantize_on_cpu(const Call& call, const HostTensors& tensors) {
  const Problem problem = dequantize_problem(call);
  const Quantized from(problem, problem.dequantized_side(), tensors);
  void* y = tensors.get("y");
  for_each_tile(problem, [&](const Tile& tile) { dequantize_tile(from, problem.options.e5m2, y, problem.wide, tile); });
}

}  // namespace cubind::mxfp8
