// A call's functions in a Plan: their source for each main kernel, and the parameter that they read.
#pragma once

#include "cubind/ops/attention/shared/function/functions.h"
#include "cubind/ops/attention/shared/rule_planner.h"
#include "cubind/ops/attention/sparse/params.cuh"

namespace cubind::attention {

/// True if the call's main kernels are compiled with a generated::Function.
bool runs_function(const Call& call);
/// The limits that both GPU backends have.
std::optional<std::string> why_no_kernel_runs_function(const Problem& problem);
/// The bytes of an element of the array that TMA could bring in tiles of queries by keys, or 0 if there is none.
int staged_item_bytes(const Problem& problem);

class PlannedFunction {
 public:
  /// What differs between kernels.
  struct Use {
    bool stages = false;  ///< Only if staged_item_bytes is above 0.
    bool has_aligned_keys = false;
  };

  /// Adds the steps that start max_logit and the arrays' gradients.
  PlannedFunction(const Problem& problem, Plan& plan);

  [[nodiscard]] const PlannedRule& rule() const { return rule_; }
  /// Empty without a function.
  [[nodiscard]] std::string source(Use use) const;
  /// The kernel's KernelParams.
  [[nodiscard]] Argument with_params(const Fields<Params>& params, Use use) const;

 private:
  const Problem& problem_;
  const Plan& plan_;
  Functions functions_;
  PlannedRule rule_;
};

}  // namespace cubind::attention
