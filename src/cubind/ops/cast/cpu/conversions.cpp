// The cpu backend of the conversions.
#include "cubind/ops/cast/conversions.h"

#include <algorithm>

#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/cast/cpu/tiles.h"

namespace cubind::mxfp8 {
namespace {

/// One side's scales on the host.
template <class Element>
struct HostScales {
  Element* data;
  ScaleGrid grid;
  bool swizzled;

  HostScales(void* scales, const Problem& problem)
      : data(static_cast<Element*>(scales)),
        grid{value_of(problem.scales(kRows).lines), value_of(problem.scales(kRows).blocks)},
        swizzled(problem.options.swizzled) {}

  Element& operator()(Index matrix, Index line, Index block) const {
    return data[matrix * grid.lines * grid.blocks + scale_offset(grid, line, block, false, swizzled)];
  }
};

void transpose_on_cpu(const Converted& arrays, const HostTensors& tensors) {
  const HostScales<float> from(tensors.get("scales"), arrays.from);
  const HostScales<float> to(tensors.get("new_scales"), arrays.to);
  const auto* data = tensors.get<uint8_t>("data");
  auto* new_data = tensors.get<uint8_t>("new_data");
  const Index m = value_of(arrays.from.m);
  cpu::for_each_tile(arrays.from, {}, [&](const cpu::Tile& tile) {
    for (int column = 0; column < tile.columns; ++column) {
      const Index across = (tile.column + column) / cubind::fp8::kBlock;
      to(tile.matrix, across, tile.strip) = from(tile.matrix, tile.strip, across);
      uint8_t* line = new_data + (tile.matrix * tile.stride + tile.column + column) * m + tile.row;
      for (int row = 0; row < tile.rows; ++row) line[row] = data[tile.start + row * tile.stride + column];
    }
  });
}

void to_mxfp8_on_cpu(const Converted& arrays, const HostTensors& tensors) {
  const HostScales<float> from(tensors.get("scales"), arrays.from);
  const HostScales<uint8_t> to(tensors.get("new_scales"), arrays.to);
  std::fill_n(to.data, value_of(arrays.to.scales_spec(kRows).size()), 0);
  cpu::for_each_tile(arrays.from, {}, [&](const cpu::Tile& tile) {
    for (Index row = tile.row; row < tile.row + tile.rows; ++row) {
      const Index line = arrays.from.options.block_2d ? tile.strip : row;
      for (Index column = tile.column; column < tile.column + tile.columns; column += kBlock) {
        const int code = cubind::fp8::code_of_scale(from(tile.matrix, line, column / cubind::fp8::kBlock));
        to(tile.matrix, row, column / kBlock) = static_cast<uint8_t>(code);
      }
    }
  });
}

void from_mxfp8_on_cpu(const Converted& arrays, const HostTensors& tensors) {
  constexpr int kRun = cubind::fp8::kBlock / kBlock;
  const HostScales<uint8_t> from(tensors.get("scales"), arrays.from);
  const HostScales<float> to(tensors.get("new_scales"), arrays.to);
  cpu::for_each_tile(arrays.to, {}, [&](const cpu::Tile& tile) {
    cpu::Row<float> values;
    std::array<float, cpu::kTileBlocks> factors;
    for (int row = 0; row < tile.rows; ++row) {
      const auto code = [&](int block) { return from(tile.matrix, tile.row + row, tile.column / kBlock + block); };
      for (int first = 0; first < tile.blocks(); first += kRun) {
        const int end = std::min(first + kRun, tile.blocks());
        int joint = 0;
        for (int block = first; block < end; ++block) joint = cubind::fp8::joint_code(joint, code(block));
        for (int block = first; block < end; ++block) factors[block] = cubind::fp8::shift_factor(code(block), joint);
        to(tile.matrix, tile.row + row, (tile.column / kBlock + first) / kRun) = scale_value(joint);
      }
      cpu::read_row<uint8_t>(tensors.get("data"), tile, row, values,
                             [](uint8_t byte) { return decode(byte, Format::kE4m3); });
      cpu::write_row<uint8_t>(tensors.get("new_data"), tile, row, [&](int block, int i) {
        return encode(values[block][i] * factors[block], Format::kE4m3);
      });
    }
  });
}

}  // namespace

void convert_on_cpu(Conversion kind, const Call& call, const HostTensors& tensors) {
  const std::array functions = {transpose_on_cpu, to_mxfp8_on_cpu, from_mxfp8_on_cpu};
  functions.at(static_cast<size_t>(kind))(Converted(kind, call), tensors);
}

}  // namespace cubind::mxfp8
