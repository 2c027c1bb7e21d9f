// A task widens the operands of one tile of the result, a stretch of k at a time.
#include "cubind/ops/matmul/shared/cpu.h"

#include <algorithm>
#include <cstring>

#include "cubind/base/float16.h"
#include "cubind/base/isa.h"
#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"

namespace cubind::mxfp8 {
namespace {

constexpr int kDepth = 8 * kBlock;
constexpr int kRegisterRows = 6;
constexpr int kCodeOfOne = 127;

template <class Real>
struct alignas(64) Workspace {
  Real a[kCpuTileSide][kDepth + kCpuRowLength - kCpuTileSide];
  Real b[kDepth][kCpuRowLength];
  Real c[kCpuTileSide][kCpuRowLength];
  /// Of the stretch's product. MXFP8's scales are in the elements, and these are 1.
  Real a_scales[kCpuRowLength];
  Real b_scales[kCpuRowLength];
};

FactorParams params_of(const Factor& factor, const HostTensors& tensors) {
  return {.data = tensors.get<uint8_t>(factor.data.name),
          .scales = factor.scales ? tensors.get<uint8_t>(factor.scales->name) : nullptr,
          .grid = {value_of(factor.grid.lines), value_of(factor.grid.blocks)},
          .data_batch = batch_map_of(factor.data),
          .scales_batch = batch_map_of(factor.scales.value_or(BatchedInput{})),
          .lines = static_cast<int>(value_of(factor.lines)),
          .colwise = factor.colwise,
          .format = format_of(factor.dtype),
          .swizzled = factor.swizzled,
          .scaling = factor.scaling};
}

const std::array<float, 256>& element_values(Format format) {
  static const auto kTables = [] {
    std::array<std::array<float, 256>, 2> tables{};
    for (int byte = 0; byte < 256; ++byte) {
      tables[0][byte] = decode(byte, Format::kE4m3);
      tables[1][byte] = decode(byte, Format::kE5m2);
    }
    return tables;
  }();
  return kTables[static_cast<int>(format)];
}

/// Hands `put` each line, step along k and value of a patch. Gives the largest code in it, NaN's aside.
template <class Real, class Put>
int widen(const FactorParams& factor, unsigned entry, int k, Index first_line, int lines, int first_step, int steps,
          Put put) {
  const Index line_stride = factor.colwise ? 1 : k;
  const Index step_stride = factor.colwise ? factor.lines : 1;
  const Index start = factor.data_start(entry, k) + first_line * line_stride + first_step * step_stride;
  if (factor.scales == nullptr) {
    const uint16_t* from = reinterpret_cast<const uint16_t*>(factor.data) + start;
    for (int line = 0; line < lines; ++line, from += k) {
      for (int step = 0; step < steps; ++step) put(line, step, bf16_to_float(from[step]));
    }
    return 0;
  }
  const std::array<float, 256>& values = element_values(factor.format);
  const uint8_t* codes = factor.scales_of(entry);
  int largest = 0;
  for (int block = 0; block < steps; block += kBlock) {
    const int end = std::min(steps, block + kBlock);
    for (int line = 0; line < lines; ++line) {
      const Index at = factor.code_offset(first_line + line, (first_step + block) / kBlock);
      const int code = factor.scaling == Scaling::kMx ? codes[at] : kCodeOfOne;
      largest = std::max(largest, code % 255);
      const Real scale = scale_value(code);
      const uint8_t* from = factor.data + start + line * line_stride;
#pragma GCC unroll 8
      for (int step = block; step < end; ++step) put(line, step, values[from[step * step_stride]] * scale);
    }
  }
  return largest;
}

template <class Real>
void read_scales(const FactorParams& factor, unsigned entry, Index first_line, int lines, int first_step, Real* to) {
  std::fill_n(to, kCpuRowLength, 1);
  for (int line = 0; factor.scaling != Scaling::kMx && line < lines; ++line) {
    to[line] = factor.float_scales(entry, first_line + line)[first_step / kWideBlock];
  }
}

/// c += a * b, for kRows rows and two vectors of columns.
template <int kRows, int kVectorBytes, class Real>
[[gnu::always_inline]] inline void multiply_panel(Workspace<Real>& work, int row, int column, int steps) {
  using Vector [[gnu::vector_size(kVectorBytes), gnu::may_alias]] = Real;
  Vector sums[2 * kRows] = {};
  for (int step = 0; step < steps; ++step) {
    const auto* b = reinterpret_cast<const Vector*>(&work.b[step][column]);
#pragma GCC unroll 12
    for (int at = 0; at < 2 * kRows; ++at) sums[at] += work.a[row + at / 2][step] * b[at % 2];
  }
  const auto* b_scales = reinterpret_cast<const Vector*>(&work.b_scales[column]);
#pragma GCC unroll 12
  for (int at = 0; at < 2 * kRows; ++at) {
    const Vector scales = work.a_scales[row + at / 2] * b_scales[at % 2];
    reinterpret_cast<Vector*>(&work.c[row + at / 2][column])[at % 2] += sums[at] * scales;
  }
}

template <int kVectorBytes, class Real>
[[gnu::always_inline]] inline void multiply_panels(Workspace<Real>& work, const CpuTile& tile, int steps) {
  for (int column = 0; column < tile.columns; column += 2 * kVectorBytes / static_cast<int>(sizeof(Real))) {
    int row = 0;
    for (; row + kRegisterRows <= tile.rows; row += kRegisterRows) {
      multiply_panel<kRegisterRows, kVectorBytes>(work, row, column, steps);
    }
    for (; row < tile.rows; ++row) multiply_panel<1, kVectorBytes>(work, row, column, steps);
  }
}

/// Gives false if an element times its scale may overflow Real, as its products with small values need not.
template <class Real>
bool sum_tile(const FactorParams& a, const FactorParams& b, int k, const CpuTile& tile, Workspace<Real>& work) {
  std::memset(work.c, 0, tile.rows * sizeof(work.c[0]));
  // The lanes past the last column are summed too, and an old denormal there would be slow.
  if (tile.columns < kCpuTileSide) std::memset(work.b, 0, std::min(k, kDepth) * sizeof(work.b[0]));
  const int depth = a.scaling == Scaling::kMx ? kDepth : kWideBlock;
  for (int first = 0; first < k; first += depth) {
    const int steps = std::min(depth, k - first);
    read_scales(a, tile.entry, tile.row, tile.rows, first, work.a_scales);
    read_scales(b, tile.entry, tile.column, tile.columns, first, work.b_scales);
    const int a_code = widen<Real>(a, tile.entry, k, tile.row, tile.rows, first, steps,
                                   [&](int line, int step, Real value) { work.a[line][step] = value; });
    const int b_code = widen<Real>(b, tile.entry, k, tile.column, tile.columns, first, steps,
                                   [&](int line, int step, Real value) { work.b[step][line] = value; });
    if (std::is_same_v<Real, float> && std::max(a_code, b_code) > kHighestCode) return false;
    with_best_isa([&](auto isa) { multiply_panels<static_cast<int>(isa())>(work, tile, steps); });
  }
  return true;
}

template <class Element, class Convert>
void store_rows(const CpuSums& sums, const CpuTile& tile, void* c, Index m, Index n, Convert convert) {
  Element* to = static_cast<Element*>(c) + (tile.entry * m + tile.row) * n + tile.column;
  std::array<Element, kCpuTileSide> converted{};
  for (int row = 0; row < tile.rows; ++row, to += n) {
    for (int column = 0; column < kCpuTileSide; ++column) converted[column] = convert(sums[row][column]);
    std::copy_n(converted.begin(), tile.columns, to);
  }
}

}  // namespace

BatchMap batch_map_of(const BatchedInput& input) {
  const auto run_of = [](const BatchedInput::Run& run) {
    return BatchMap::Run{static_cast<unsigned>(value_of(run.repeats)), static_cast<unsigned>(value_of(run.count))};
  };
  return {run_of(input.outer), run_of(input.inner)};
}

void sum_on_cpu(const Product& problem, const HostTensors& tensors,
                const std::function<void(const CpuTile&, CpuSums&)>& epilogue) {
  const FactorParams a = params_of(problem.a, tensors);
  const FactorParams b = params_of(problem.b, tensors);
  const auto k = static_cast<int>(value_of(problem.k));
  const Index down = value_of(ceil_div(problem.m, kCpuTileSide));
  const Index across = value_of(ceil_div(problem.n, kCpuTileSide));
  const Index count = value_of(problem.batch) * down * across;
  const Index tasks = std::min(count, Index{8} * worker_count());
  parallel_for(tasks, [&](Index task) {
    const auto work = std::make_unique_for_overwrite<Workspace<float>>();
    for (Index index = task; index < count; index += tasks) {
      const Index row = index / across % down * kCpuTileSide;
      const Index column = index % across * kCpuTileSide;
      const CpuTile tile{.entry = static_cast<unsigned>(index / across / down),
                         .row = row,
                         .column = column,
                         .rows = static_cast<int>(std::min<Index>(kCpuTileSide, a.lines - row)),
                         .columns = static_cast<int>(std::min<Index>(kCpuTileSide, b.lines - column))};
      if (!sum_tile(a, b, k, tile, *work)) {
        const auto exact = std::make_unique_for_overwrite<Workspace<double>>();
        sum_tile(a, b, k, tile, *exact);
        for (int at = 0; at < tile.rows; ++at) std::copy_n(exact->c[at], tile.columns, work->c[at]);
      }
      epilogue(tile, work->c);
    }
  });
}

void multiply_on_cpu(const Product& problem, const HostTensors& tensors) {
  const Index m = value_of(problem.m);
  const Index n = value_of(problem.n);
  void* c = tensors.get("c");
  sum_on_cpu(problem, tensors, [&](const CpuTile& tile, const CpuSums& sums) {
    if (problem.dtype == DType::kBfloat16) {
      store_rows<uint16_t>(sums, tile, c, m, n, [](float value) { return float_to_bf16(value); });
    } else if (problem.dtype == DType::kFloat16) {
      store_rows<uint16_t>(sums, tile, c, m, n, [](float value) { return float_to_fp16(value); });
    } else {
      store_rows<float>(sums, tile, c, m, n, [](float value) { return value; });
    }
  });
}

void multiply_floats(const float* a, const float* b, float* c, Index m, Index n, Index k) {
  const Index across = (n + kCpuTileSide - 1) / kCpuTileSide;
  parallel_for((m + kCpuTileSide - 1) / kCpuTileSide * across, [&](Index index) {
    const Index row = index / across * kCpuTileSide;
    const Index column = index % across * kCpuTileSide;
    const CpuTile tile{.rows = static_cast<int>(std::min<Index>(kCpuTileSide, m - row)),
                       .columns = static_cast<int>(std::min<Index>(kCpuTileSide, n - column))};
    const auto work = std::make_unique<Workspace<float>>();
    std::ranges::fill(work->a_scales, 1.0F);
    std::ranges::fill(work->b_scales, 1.0F);
    for (Index first = 0; first < k; first += kDepth) {
      const auto steps = static_cast<int>(std::min<Index>(kDepth, k - first));
      for (int at = 0; at < tile.rows; ++at) std::copy_n(a + (row + at) * k + first, steps, work->a[at]);
      for (int at = 0; at < tile.columns; ++at) {
        for (int step = 0; step < steps; ++step) work->b[step][at] = b[(column + at) * k + first + step];
      }
      with_best_isa([&](auto isa) { multiply_panels<static_cast<int>(isa())>(*work, tile, steps); });
    }
    for (int at = 0; at < tile.rows; ++at) std::copy_n(work->c[at], tile.columns, c + (row + at) * n + column);
  });
}

}  // namespace cubind::mxfp8
