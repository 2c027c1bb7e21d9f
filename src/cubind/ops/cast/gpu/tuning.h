// The tiling of the tuned kernels.
#pragma once

#include "cubind/ops/cast/gpu/params.cuh"
#include "cubind/ops/cast/problem.h"

namespace cubind::mxfp8 {

/// The elements in 16 bytes of the wide type.
inline int vector_length(const Problem& problem) { return static_cast<int>(16 / item_bytes(problem.wide)); }
inline int tile_rows(const Tiling& tiling) { return 32 / tiling.lanes_across * tiling.thread_rows * tiling.warps_down; }
inline int tile_columns(const Tiling& tiling, const Problem& problem) {
  return vector_length(problem) * tiling.lanes_across * tiling.warps_across;
}
inline int threads(const Tiling& tiling) { return 32 * tiling.warps_across * tiling.warps_down; }

/// Then a kernel lists their strips first.
inline bool has_many_groups(const Problem& problem) { return (problem.groups > 32).surely(); }

/// Whether a blockwise cast stores its scales block-major, for a second kernel to transpose.
bool turns_scales(const Call& call, const Problem& problem);

/// How a cast is cut up: by the defaults, then the call's knobs, then what the problem demands.
struct CastTiling {
  Tiling tiling;
  int halves = 1;   ///< 2 if a thread block takes a tile in each half of a gated gradient.
  int cluster = 0;  ///< The thread blocks that hold a row of a norm, or 0 if a kernel finds its statistics first.
  int resident_blocks = 0;  ///< That the registers must allow on one SM. 0 sets no bound.
  int smem_bytes = 0;       ///< Dynamic shared memory, in which a norm keeps its tile.
  Expr prefetch_rows;
};

/// A `cluster_limit` above 0 takes the place of the knob cluster, and is never exceeded.
CastTiling cast_tiling(Cast cast, const Call& call, const Problem& problem, const DeviceInfo& gpu,
                       int cluster_limit = 0);

}  // namespace cubind::mxfp8
