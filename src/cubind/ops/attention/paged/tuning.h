// The knobs of the tuned backend, and what is chosen for those that a call leaves out.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/ops/attention/paged/problem.h"
#include "cubind/ops/attention/paged/tiling.cuh"

namespace cubind::attention::paged {

std::vector<Knob> knobs();

/// The units of work of a call: up to `rows` rows of one team of one batch entry.
Expr unit_count(const Problem& problem, int rows);
/// The tiles of keys that a unit may have at most.
Expr most_tiles(const Problem& problem);

int64_t smem_bytes(const Tiling& tiling);
int blocks_per_sm(const Tiling& tiling, const DeviceInfo& gpu);

/// `splits` is as in Tiling: 1 for a kernel with no cluster.
Tiling tuned_tiling(const Call& call, const Problem& problem, const DeviceInfo& gpu, int splits);
/// The blocks that each unit gets, or 0 to deal out all the keys evenly and merge in a second launch.
Expr tuned_splits(const Call& call, const Problem& problem, const DeviceInfo& gpu);

/// The default of the knob overlap.
int usual_overlap(const Expr& splits, const Expr& units, const DeviceInfo& gpu);

}  // namespace cubind::attention::paged
