// Writes a call's functions as the struct generated::Function, which nodes.cuh describes under the name NoFunction.
#pragma once

#include "cubind/ops/attention/shared/function/functions.h"

namespace cubind::attention {

/// What one kernel needs of the functions, and knows about them.
struct FunctionForm {
  bool has_softcap = false;
  bool has_whole_blocks = false;
  bool has_max_logit = false;
  bool has_aligned_keys = false;
  ir::Id staged = ir::kNone;  ///< The load whose value comes through shared memory.
  int experiment = 0;
};

std::string print_function(Functions functions, const FunctionForm& form);

}  // namespace cubind::attention
