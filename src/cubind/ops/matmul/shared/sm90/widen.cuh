// Widens an operand of a large product to bf16, in the order in which it lies, with rows padded to 16 bytes.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"

namespace cubind::mxfp8::sm90 {

/// Finds the `extremes` of both operands, and the drop of each line. All are 0 before. The grid's y is the operand.
template <class Config>
__global__ void __launch_bounds__(kSurveyThreads)
    survey_codes(const __grid_constant__ Operands operands, int* extremes, int a_matrices, int b_matrices) {
  let_next_kernel_start();
  const Operand& operand = blockIdx.y == 0 ? operands.a : operands.b;
  const FactorParams& factor = operand.factor;
  const int blocks = ceil_div(operands.k, kBlock);
  const unsigned across = ceil_div(blocks, kSurveySide);
  const unsigned down = ceil_div(factor.lines, kSurveySide);
  const unsigned patch = blockIdx.x * (kSurveyThreads / 32) + threadIdx.x / 32;
  const unsigned entry = patch / across / down;
  if (operand.states == nullptr || entry >= (blockIdx.y == 0 ? a_matrices : b_matrices)) return;
  const unsigned char* scales = factor.scales_of(entry);
  // Lanes take the codes that lie side by side.
  const bool lanes_take_lines = factor.colwise || factor.swizzled;
  const auto line_of = [&](int i) {
    return min(static_cast<int>(patch / across % down) * kSurveySide + (lanes_take_lines ? lane_index() : i),
               factor.lines - 1);
  };
  const auto code_of = [&](int i) -> int {
    const int block = patch % across * kSurveySide + (lanes_take_lines ? i : lane_index());
    return scales[factor.code_offset(line_of(i), min(block, blocks - 1))];
  };
  int lowest = 255;
  int highest = 0;
#pragma unroll 16
  for (int i = 0; i < kSurveySide; ++i) {
    const int code = code_of(i);
    lowest = min(lowest, code);
    highest = max(highest, code == 255 ? 0 : code);
  }
  const int found = __reduce_or_sync(
      kWholeWarp, (lowest < kLowestCode ? kHasTinyCodes : 0) | (drop_for(highest) > 0 ? kHasDrops : 0));
  if (found != 0 && lane_index() == 0) atomicOr(extremes, found);
  if ((found & kHasDrops) == 0) return;
#pragma unroll 1
  for (int i = 0; i < (lanes_take_lines ? 1 : kSurveySide); ++i) {
    const int drop = drop_for(lanes_take_lines ? highest : __reduce_max_sync(kWholeWarp, code_of(i) % 255));
    if (drop <= 0 || (!lanes_take_lines && lane_index() != 0)) continue;
    atomicMax(&operand.states[Index{entry} * factor.lines + line_of(i)].drop, drop);
  }
}

/// Config::aligned promises that each row of the data, and of plain colwise scales, starts at a multiple of 8 bytes.
template <class Config>
__global__ void __launch_bounds__(kWidenThreads)
    widen(const __grid_constant__ Operand operand, int k, Bf16* widened, const int* extremes) {
  constexpr bool kColwise = Config::colwise;
  constexpr int kAcross = kWidenColumns / 8;
  constexpr int kThreadRows = kWidenRows * kAcross / kWidenThreads;
  const FactorParams& factor = operand.factor;
  const int rows = kColwise ? k : factor.lines;
  const int columns = kColwise ? factor.lines : k;
  const unsigned across = ceil_div(columns, kWidenColumns);
  const unsigned down = ceil_div(rows, kWidenRows);
  const unsigned entry = blockIdx.x / across / down;
  const int first_row = blockIdx.x / across % down * kWidenRows + threadIdx.x / kAcross * kThreadRows;
  const int column = blockIdx.x % across * kWidenColumns + threadIdx.x % kAcross * 8;
  const int count = min(columns - column, 8);
  const int own_rows = count > 0 ? rows - first_row : 0;
  const unsigned char* from = factor.data + factor.data_start(entry, k) + Index{first_row} * columns + column;
  const unsigned char* scales = factor.scales_of(entry);
  const auto code_at = [&](int line, int term) {
    return scales + scale_offset<Index>(factor.grid, line, term / kBlock, kColwise, Config::swizzled);
  };

  Words<2> bytes[kThreadRows] = {};
  int codes[kColwise ? 8 : kThreadRows] = {};
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row, from += columns) {
    if (row >= own_rows) continue;
    bytes[row] = Config::aligned ? vector_io::load<2>(from) : vector_io::load_bytes<2>(from, count);
    if constexpr (!kColwise) codes[row] = __ldg(code_at(first_row + row, column));
  }
  if constexpr (kColwise) {
    const unsigned char* first = code_at(column, first_row);
    if (Config::aligned && !Config::swizzled && own_rows > 0) {
      const Words<2> packed = vector_io::load<2>(first);
#pragma unroll
      for (int i = 0; i < 8; ++i) codes[i] = packed.word[i / 4] >> 8 * (i % 4) & 255;
    } else if (own_rows > 0) {
#pragma unroll
      for (int i = 0; i < 8; ++i) codes[i] = i < count ? __ldg(first + i * (Config::swizzled ? 16 : 1)) : 127;
    }
  }

  // A second operand starts only after this, and so after the survey.
  if constexpr (Config::is_first) wait_for_previous_kernel();
  let_next_kernel_start();
  const int found = *extremes;
  LineState* states = operand.states + Index{entry} * factor.lines;
  const auto line_of = [&](int i) { return kColwise ? column + i : first_row + i; };
  int drops[kColwise ? 8 : kThreadRows];
  float factors[kColwise ? 8 : kThreadRows];
#pragma unroll
  for (int i = 0; i < (kColwise ? 8 : kThreadRows); ++i) {
    drops[i] = (found & kHasDrops) != 0 && line_of(i) < factor.lines ? states[line_of(i)].drop : 0;
    factors[i] = shifted_scale(codes[i], found == 0 ? 0 : kLift - drops[i]);
  }

  const Index stride = Index{ceil_div(columns, 8)} * 8;
  Bf16* to = widened + (Index{entry} * rows + first_row) * stride + column;
#pragma unroll
  for (int row = 0; row < kThreadRows; ++row, to += stride) {
    if (row >= own_rows) break;
    const auto own = [&](int i) { return kColwise ? i : row; };
    float elements[8];
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 pair = decode_pair(bytes[row].word[i / 4] >> 8 * (i % 4), Format{Config::format});
      elements[i] = pair.x, elements[i + 1] = pair.y;
      pairs.word[i / 2] = Bf16::pack(pair.x * factors[own(i)], pair.y * factors[own(i + 1)]);
    }
    vector_io::store<vector_io::StoreHint::kCached>(to, pairs);
    if ((found & kHasDrops) == 0) continue;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (is_lost(elements[i], codes[own(i)], drops[own(i)])) states[line_of(own(i))].is_lossy = 1;
    }
  }
  // The two operands are widened side by side, and the product waits only for the second.
  if (!Config::is_first && blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

}  // namespace cubind::mxfp8::sm90
