// The typed entries of merge_attention. docs/guides/paged-attention.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

/// Tensors are passed in the order of these fields, without those that are left out.
struct MergeInputs {
  Spec outs;
  Spec lses;
  /// Further parts, which may have another type. So a running result in fp32 takes in a new part with no copy.
  std::optional<Spec> more_outs{};
  std::optional<Spec> more_lses{};
};

struct MergeOptions {
  bool heads_first = false;  ///< The layout "bhsd".
  BackendOptions backend{};
};

/// Gives out, of the type of `outs`, and lse.
Operation merge_forward(const MergeInputs& inputs, const MergeOptions& options = {});
/// Takes the same inputs and then d_out and d_lse, and gives the gradient of each of those inputs.
Operation merge_backward(const MergeInputs& inputs, const MergeOptions& options = {});

}  // namespace cubind::attention
