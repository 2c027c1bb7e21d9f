// The CPU backend of the projection.
#include "cubind/ops/matmul/shared/cpu.h"

#include <cmath>

#include "cubind/base/float16.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/matmul/projection/backends.h"

namespace cubind::mxfp8 {
namespace {

static_assert(kCpuTileSide == kHeadFeatures && kCpuTileSide % kBlock == 0, "a tile is one head, and whole blocks");

/// Quantizes `count` values that lie `stride` apart, and gives their scale.
uint8_t quantize_block(const float* values, Index stride, int count, uint8_t* data, Index data_stride) {
  float largest = 0;
  for (int at = 0; at < count; ++at) largest = std::max(largest, std::abs(values[at * stride]));
  const int code = scale_code(largest, Format::kE4m3);
  const float factor = inverse_scale(code);
  for (int at = 0; at < count; ++at) {
    data[at * data_stride] = static_cast<uint8_t>(encode(values[at * stride] * factor, Format::kE4m3));
  }
  return static_cast<uint8_t>(code);
}

}  // namespace

void project_on_cpu(const Call& call, const HostTensors& tensors) {
  const Projection problem = projection_problem(call);
  const Index m = value_of(problem.product.m);
  const Index n = value_of(problem.product.n);
  const Index column_blocks = value_of(ceil_div(m, kBlock));
  const auto table = [&](const BatchedInput& input) {
    return [&, data = tensors.get(input.name), map = batch_map_of(input)](const CpuTile& tile, int row, int feature) {
      const Index token = map.matrix(tile.entry) * m + tile.row + row;
      return float_at(data, problem.table_dtype, token * kRotaryFeatures + feature);
    };
  };
  const auto cos = table(problem.cos);
  const auto sin = table(problem.sin);
  auto* row_data = tensors.get<uint8_t>(kRows.data);
  auto* row_scales = tensors.get<uint8_t>(kRows.scales);
  auto* column_data = tensors.get<uint8_t>(kColumns.data);
  auto* column_scales = tensors.get<uint8_t>(kColumns.scales);
  sum_on_cpu(problem.product, tensors, [&](const CpuTile& tile, CpuSums& y) {
    const Index corner = (tile.entry * m + tile.row) * n + tile.column;
    for (int row = 0; row < tile.rows; ++row) {
      for (int feature = 0; feature < kHeadFeatures; ++feature)
        y[row][feature] = bf16_to_float(float_to_bf16(y[row][feature]));
      std::array<float, kRotaryFeatures> rotated{};
      for (int low = 0, high = kRotaryFeatures / 2; high < kRotaryFeatures; ++low, ++high) {
        const float u = y[row][kPlainFeatures + 2 * low];
        const float z = y[row][kPlainFeatures + 2 * low + 1];
        rotated[low] = u * cos(tile, row, low) - z * sin(tile, row, low);
        rotated[high] = z * cos(tile, row, high) + u * sin(tile, row, high);
      }
      std::ranges::copy(rotated, &y[row][kPlainFeatures]);
      for (int feature = 0; feature < kHeadFeatures; feature += kBlock) {
        const Index at = corner + row * n + feature;
        row_scales[at / kBlock] = quantize_block(&y[row][feature], 1, kBlock, row_data + at, 1);
      }
    }
    for (int row = 0; row < tile.rows; row += kBlock) {
      uint8_t* codes = column_scales + (tile.entry * column_blocks + (tile.row + row) / kBlock) * n + tile.column;
      for (int feature = 0; feature < kHeadFeatures; ++feature) {
        codes[feature] = quantize_block(&y[row][feature], kCpuRowLength, std::min(kBlock, tile.rows - row),
                                        column_data + corner + row * n + feature, n);
      }
    }
  });
}

}  // namespace cubind::mxfp8
