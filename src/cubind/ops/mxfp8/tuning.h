// The tiling of the tuned kernels.
#pragma once

#include "cubind/ops/mxfp8/problem.h"
#include "cubind/ops/mxfp8/tiling.cuh"

namespace cubind::mxfp8 {

enum class Cast : uint8_t { kQuantize, kDequantize };

/// The elements in 16 bytes of the wide type.
inline int vector_length(const Problem& problem) { return static_cast<int>(16 / item_bytes(problem.wide)); }
inline int tile_rows(const Tiling& tiling) { return 32 / tiling.lanes_across * tiling.thread_rows * tiling.warps_down; }
inline int tile_columns(const Tiling& tiling, const Problem& problem) {
  return vector_length(problem) * tiling.lanes_across * tiling.warps_across;
}
inline int threads(const Tiling& tiling) { return 32 * tiling.warps_across * tiling.warps_down; }

std::vector<Knob> cast_knobs();

/// The defaults, then the call's knobs, then what the problem demands.
Tiling tuned_tiling(Cast cast, const Call& call, const Problem& problem);

}  // namespace cubind::mxfp8
