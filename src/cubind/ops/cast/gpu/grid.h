// The grid of a kernel that takes a tile for each thread block.
#pragma once

#include "cubind/jit/library_kernels.h"
#include "cubind/ops/cast/gpu/tuning.h"

namespace cubind::mxfp8 {

/// The tiles of a launch, which has one thread block for each.
struct Grid {
  Expr n;  ///< The columns that they divide.
  Expr across;
  Expr down;
  int threads = 0;
  Expr prefetch_rows = 0;

  /// Quantizing also writes the padding of the scales. A tile that serves two halves has that of the second.
  Grid(Cast cast, const Problem& problem, const Tiling& tiling, int halves = 1)
      : n(problem.n / halves), threads(mxfp8::threads(tiling)) {
    const bool pads = cast != Cast::kDequantize && problem.padded;
    across =
        ceil_div((pads ? problem.covered(problem.n) : problem.n) - n * (halves - 1), tile_columns(tiling, problem));
    down = problem.options.grouped ? problem.strips() + (pads ? kPaddedSide / kBlock : 0)
                                   : ceil_div(pads ? problem.covered(problem.m) : problem.m, tile_rows(tiling));
  }

  [[nodiscard]] Fields<Matrices> matrices(const Problem& problem) const {
    Fields<Matrices> to;
    to.set(to->m, problem.m).set(to->n, n).set(to->size, problem.batch * problem.m * n);
    return to.set(to->tiles_across, divisor_fields(across)).set(to->tiles_down, divisor_fields(down));
  }

  [[nodiscard]] Launch launch(const Problem& problem, const Binary& binary, std::vector<Argument> args) const {
    return {.kernel = binary.kernel(),
            .grid = {problem.batch * down * across},
            .block = {threads},
            .args = std::move(args)};
  }
};

}  // namespace cubind::mxfp8
