// Writes a call's functions as the struct generated::Function, which nodes.cuh describes under the name NoFunction.
#pragma once

#include "cubind/ops/attention/shared/function/functions.h"

namespace cubind::attention {

/// What a kernel knows and does. NoFunction has the meaning of those that it shares.
struct KernelTraits {
  bool has_aligned_keys = false;
  bool has_fixed_padding = false;
  /// Its products leave shared memory no time, and shuffles go the same way.
  bool has_slow_shuffles = false;
  /// The instructions for each score that may be unrolled. More would take long to compile.
  int unrolled_cost = 96;
  ir::Id staged = ir::kNone;  ///< The load whose value comes through shared memory.
};

struct CallTraits {
  bool has_softcap = false;
  bool has_whole_blocks = false;
  bool has_max_logit = false;
};

std::string print_function(Functions functions, const KernelTraits& kernel, const CallTraits& call);

}  // namespace cubind::attention
