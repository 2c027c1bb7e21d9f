// How the Hopper forward pass cuts a problem into tasks.
#pragma once

#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {

struct ForwardTiling {
  int warpgroups = 0;  ///< Of 64 rows each, in a pipeline.
  int pipelines = 0;
  int heads = 1;  ///< That share the rows of a tile.
  int block = 0;  ///< The keys of one load.
  int step_keys = 0;
  Expr splits = 1;
  Expr scratch_rows;  ///< At least the rows of all splits, if there are several.
  bool is_surely_split = false;
};

/// The features in a tile. Past 256, two warpgroups share 64 rows, and each takes half of the features.
int tile_width(const Problem& problem);

/// With many rules to apply, the loader of a kernel that holds queries needs more registers.
bool has_many_rules(const Problem& problem);

/// Throws InvalidArgument, with the reason, for knobs that do not suit the problem.
ForwardTiling tile_forward(const Problem& problem, const DeviceInfo& gpu);

}  // namespace cubind::attention
