// Which of a function's arrays the Hopper kernels bring through shared memory. staged.cuh is the kernels' side.
#pragma once

#include "cubind/ops/attention/shared/function/functions.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {

/// An array whose last two indices are the query and the key, and whose others depend on neither.
struct StagedArray {
  ir::Id load = ir::kNone;
  std::string name;
  int item_bytes = 0;
  /// TMA cannot read it as it lies, so align_rows makes a copy first.
  bool needs_copy = false;
};

/// Of the first such load that it pays to stage.
std::optional<StagedArray> staged_array(const Problem& problem);

/// True if only the end of the keys pads a block.
bool has_fixed_padding(const Problem& problem);

/// For a buffer whose last two axes are the queries and the keys.
TensorMap staged_map(const Buffer& buffer);

}  // namespace cubind::attention
