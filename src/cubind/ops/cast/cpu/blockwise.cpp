// The CPU backend of blockwise fp8's casts.
#include "cubind/ops/cast/cpu/encoders.h"
#include "cubind/ops/cast/cpu/prologue.h"

namespace cubind::mxfp8 {
namespace cpu {
namespace {

constexpr int kSide = cubind::fp8::kBlock;
/// The Blocks of a Row that share a rowwise scale.
constexpr int kRun = kSide / kBlock;

/// One direction of a batch of matrices.
struct BlockwiseSide {
  uint8_t* data;
  float* scales;
  ScaleGrid grid;
  Index length;  ///< Of a line of data.
  bool block_2d;

  BlockwiseSide(const Problem& problem, const Side& side, const HostTensors& tensors)
      : data(tensors.get<uint8_t>(side.data)),
        scales(tensors.get<float>(side.scales)),
        grid{value_of(problem.scales(side).lines), value_of(problem.scales(side).blocks)},
        length(value_of(side.colwise ? problem.transposed_length() : problem.n)),
        block_2d(problem.options.block_2d) {}

  [[nodiscard]] float& scale(Index matrix, Index line, Index block) const {
    return scales[(matrix * grid.lines + (block_2d ? line / kSide : line)) * grid.blocks + block];
  }
};

/// Gives each element the largest magnitude of its 128 columns.
void spread_maxima(Row<int>& maxima, int blocks) {
  for (int first = 0; first < blocks; first += kRun) {
    const int end = std::min(first + kRun, blocks);
    int largest = 0;
    for (int block = first; block < end; ++block) {
      for (const int magnitude : maxima[block]) largest = std::max(largest, magnitude);
    }
    for (int block = first; block < end; ++block) maxima[block].fill(largest);
  }
}

/// Of the rows from `first` up to below `end`.
void find_maxima(const Source& x, int first, int end, Row<int>& maxima) {
  std::fill_n(maxima.begin(), x.tile.blocks(), Block<int>{});
  Row<float> values;
  for (int row = first; row < end; ++row) {
    FloatEncoder::read(x, row, values);
    for (int block = 0; block < x.tile.blocks(); ++block) {
      for (int i = 0; i < kBlock; ++i) {
        maxima[block][i] = std::max({maxima[block][i], FloatEncoder::magnitude_of(values[block][i])});
      }
    }
  }
}

/// `inverse_of` takes a block and a place in it.
template <class InverseOf>
void scale_and_encode(const Source& x, int row, InverseOf inverse_of, Row<uint8_t>& bytes) {
  Row<float> values;
  FloatEncoder::read(x, row, values);
  for (int block = 0; block < x.tile.blocks(); ++block) {
    for (int i = 0; i < kBlock; ++i) {
      bytes[block][i] = static_cast<uint8_t>(encode(values[block][i] * inverse_of(block, i), Format::kE4m3));
    }
  }
}

void quantize_rows(const Source& x, cubind::fp8::Scaling scaling, const BlockwiseSide& to, const Tile& tile) {
  Row<int> maxima;
  Row<uint8_t> bytes;
  std::array<float, kTileBlocks / kRun> inverses;
  for (int row = 0; row < tile.rows; ++row) {
    if (row == 0 || !to.block_2d) {
      find_maxima(x, row, to.block_2d ? tile.rows : row + 1, maxima);
      spread_maxima(maxima, tile.blocks());
      for (int block = 0; block < tile.blocks(); block += kRun) {
        const cubind::fp8::Scale scale = scale_of(float_of(maxima[block][0]), scaling);
        to.scale(tile.matrix, tile.row + row, tile.column / kSide + block / kRun) = scale.value;
        inverses[block / kRun] = scale.inverse;
      }
    }
    scale_and_encode(x, row, [&](int block, int /*i*/) { return inverses[block / kRun]; }, bytes);
    std::memcpy(to.data + tile.start + row * tile.stride, bytes.data(), tile.columns);
  }
}

void quantize_columns(const Source& x, cubind::fp8::Scaling scaling, bool shares, const BlockwiseSide& to,
                      const Tile& tile) {
  Row<int> maxima;
  find_maxima(x, 0, tile.rows, maxima);
  if (to.block_2d) spread_maxima(maxima, tile.blocks());
  Row<float> inverses;
  inverses[tile.blocks() - 1] = {};
  std::array<float, size_t{kTileBlocks} * kBlock> largest;
  for (int column = 0; column < tile.columns; ++column)
    largest[column] = float_of(maxima[column / kBlock][column % kBlock]);
  for (int first = 0; shares && first < tile.columns; first += kSide) {
    cubind::fp8::share_maxima(&largest[first], std::min(kSide, tile.columns - first));
  }
  for (int column = 0; column < tile.columns; ++column) {
    const cubind::fp8::Scale scale = scale_of(largest[column], scaling);
    to.scale(tile.matrix, tile.column + column, tile.strip) = scale.value;
    inverses[column / kBlock][column % kBlock] = scale.inverse;
  }
  // A band of rows at a time, so that each line of the result is written in runs.
  std::array<Row<uint8_t>, kBlock> band;
  uint8_t* corner = to.data + (tile.matrix * tile.stride + tile.column) * to.length + tile.strip * kSide;
  for (int top = 0; top < tile.rows; top += kBlock) {
    const int rows = std::min(kBlock, tile.rows - top);
    for (int row = 0; row < rows; ++row) {
      scale_and_encode(x, top + row, [&](int block, int i) { return inverses[block][i]; }, band[row]);
    }
    for (int column = 0; column < tile.columns; ++column) {
      uint8_t* line = corner + column * to.length + top;
      for (int row = 0; row < rows; ++row) line[row] = band[row][column / kBlock][column % kBlock];
      std::fill(line + rows, line + std::min<Index>(kBlock, to.length - tile.row - top), 0);
    }
  }
}

void copy_rows(const Source& x, void* y, const Tile& tile) {
  const Index width = item_bytes(x.dtype);
  for (int row = 0; row < tile.rows; ++row) {
    std::memcpy(static_cast<std::byte*>(y) + (tile.start + row * tile.stride) * width,
                static_cast<const std::byte*>(x.data) + (x.tile.start + row * x.tile.stride) * width,
                tile.columns * width);
  }
}

void dequantize_rows(const BlockwiseSide& from, void* y, DType dtype, const Tile& tile) {
  Row<float> values;
  std::array<float, kTileBlocks> scales;
  for (int row = 0; row < tile.rows; ++row) {
    for (int block = 0; block < tile.blocks(); ++block) {
      scales[block] = from.scale(tile.matrix, tile.row + row, tile.column / kSide + block / kRun);
    }
    read_row<uint8_t>(from.data, tile, row, values, [](uint8_t byte) { return decode(byte, Format::kE4m3); });
    narrow_row(y, dtype, tile, row, [&](int block, int i) { return values[block][i] * scales[block]; });
  }
}

}  // namespace
}  // namespace cpu

void quantize_blockwise_on_cpu(Cast cast, const Call& call, const HostTensors& tensors) {
  const Problem problem = problem_of(cast, call);
  const Blockwise blockwise = problem.blockwise.value_or(Blockwise{});
  const cubind::fp8::Scaling scaling = {.rounding = blockwise.rounding, .shows_infinity = blockwise.shows_infinity};
  const cpu::BlockwiseSide rows(problem, kRows, tensors);
  const cpu::BlockwiseSide columns(problem, kColumns, tensors);
  cpu::Prologue prologue(problem, call, tensors);
  cpu::for_each_tile(problem, {}, [&](const cpu::Tile& tile) {
    with_best_isa([&, x = prologue(tile)](Isa) {
      if (problem.stays_wide()) cpu::copy_rows(x, tensors.get("y"), tile);
      if (problem.options.rowwise) cpu::quantize_rows(x, scaling, rows, tile);
      if (problem.options.colwise) cpu::quantize_columns(x, scaling, blockwise.shares_scales, columns, tile);
    });
  });
  if (problem.form.dbias) prologue.sum_dbias({}, tensors.get<float>("dbias"));
}

void dequantize_blockwise_on_cpu(Cast cast, const Call& call, const HostTensors& tensors) {
  const Problem problem = problem_of(cast, call);
  const cpu::BlockwiseSide from(problem, problem.dequantized_side(), tensors);
  void* y = tensors.get("y");
  cpu::for_each_tile(problem, {}, [&](const cpu::Tile& tile) {
    with_best_isa([&](Isa) { cpu::dequantize_rows(from, y, problem.wide, tile); });
  });
}

}  // namespace cubind::mxfp8
