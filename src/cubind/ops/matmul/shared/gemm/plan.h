// Plans a product on Hopper's main loop.
#pragma once

#include "cubind/jit/tuned_launches.h"
#include "cubind/ops/matmul/shared/gemm/params.cuh"
#include "cubind/ops/matmul/shared/problem.h"

namespace cubind::gemm {

/// Float scales for blocks of 128 terms. The strides count floats.
struct Scales {
  Pointer data;
  mxfp8::BatchedInput batch{.matrices = 1};
  Expr matrix_stride;
  Expr line_stride;
  Expr block_stride;
  bool block_2d = false;  ///< 128 lines share their scales.

  /// [matrices, lines, blocks], where a line of tiles stands for 128.
  static Scales dense(Pointer data, mxfp8::BatchedInput batch, const Expr& lines, const Expr& k, bool block_2d);
};

/// Matrices of `lines` by k, or of k by `lines` if colwise, which fp8 cannot be.
struct Operand {
  Pointer data;  ///< Of bfloat16 or float16, or of E4M3 with scales.
  mxfp8::BatchedInput batch{.matrices = 1};
  Expr lines;
  bool colwise = false;
  std::optional<Scales> scales;
  std::optional<Expr> stride;  ///< The elements from row to row, if there are gaps.
  bool gathered = false;       ///< The kernel's copiers load it, and not TMA.
};

/// A matrix for each entry of the batch, or for each group.
inline mxfp8::BatchedInput one_for_each(const Expr& entries) {
  return {.matrices = entries, .inner = {.count = max(entries, 1)}};
}

/// c = a times the transpose of b. It is [entries, a.lines, b.lines], or one matrix for groups of rows.
struct Problem {
  Operand a;
  Operand b;
  Expr k;
  Expr entries = 1;
  Grouping grouping = Grouping::kNone;
  /// As in Params. Groups of terms are colwise in 16 bits. In fp8 they have whole blocks, padded with zeros.
  std::optional<Pointer> starts;
  std::optional<Pointer> block_starts;
  std::optional<Pointer> a_rows;
  bool clears_leftover = false;  ///< The rows after the last group get tiles too, whose sums are 0.
  /// Each half of a tile's columns comes from one half of b's lines, which must be rowwise. In fp8, tiles have 256
  /// columns and b has a multiple of 256 lines.
  bool gated = false;
};

/// What a kernel's epilogue asks of the loop.
struct Needs {
  std::vector<int> columns = {256, 192, 128};  ///< The widths of tile that it can take.
  int smem_bytes = 0;                          ///< Besides its Staging.
  bool stages_results = true;                  ///< It has a Staging of Config::pieces.
  bool whole_tiles = false;                    ///< It runs for a tile's second 64 rows even if none of them exists.
  bool can_defer = false;                      ///< It only stores 16 bits, as DeferredStore does.
  int band = 8;
};

struct Config {
  int columns = 0;
  bool defers = false;
  int cluster = 0;
  int stages = 0;
  int pieces = 0;
  int band = 0;
  int smem_bytes = 0;
  Constants constants{"Config"};  ///< All that Mainloop reads, and `pieces` and `smem_bytes`.
};

/// Those that every kernel has, and all.
std::vector<Knob> pipeline_knobs();
std::vector<Knob> knobs();
Config choose_config(const Call& call, const Problem& problem, const DeviceInfo& gpu, const Needs& needs = {});

/// Its arguments are the maps of a and b, and the Params. It may be made programmatic. Rows that TMA loads must be
/// multiples of 16 bytes apart.
Launch mainloop_launch(const Problem& problem, const Config& config, Plan& plan);

inline bool has_aligned_rows(DType dtype, const Expr& columns) {
  return (columns * item_bytes(dtype) % 16 == 0).surely();
}
Fields<Result> result_fields(const Pointer& data, const Expr& matrices, const Expr& rows, const Expr& columns);

/// Gives the kernel of a product that is only stored its last argument, and the constants for it.
void add_result(const Problem& problem, const Pointer& c, Config& config, Launch& launch);
/// Adds all the launches of a product that is only stored. It takes any sizes, and 0 too.
void plan_product(const Call& call, const Problem& problem, const Pointer& c, const DeviceInfo& gpu, Plan& plan,
                  std::vector<TunedLaunch>& launches);

}  // namespace cubind::gemm
