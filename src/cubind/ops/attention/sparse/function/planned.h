// A call's functions in a Plan: their source for each main kernel, and the parameter that they read.
#pragma once

#include "cubind/ops/attention/shared/rule_planner.h"
#include "cubind/ops/attention/sparse/function/printer.h"
#include "cubind/ops/attention/sparse/params.cuh"

namespace cubind::attention {

/// True if the call's main kernels are compiled with a generated::Function.
bool runs_function(const Call& call);
/// The limits that both GPU backends have.
std::optional<std::string> why_no_kernel_runs_function(const Problem& problem);

class PlannedFunction {
 public:
  /// Adds the steps that start max_logit and the arrays' gradients.
  PlannedFunction(const Problem& problem, Plan& plan);

  [[nodiscard]] const PlannedRule& rule() const { return rule_; }
  /// Empty without a function.
  [[nodiscard]] std::string source(const KernelTraits& kernel) const;
  /// The kernel's KernelParams.
  [[nodiscard]] Argument with_params(const Fields<Params>& params, const std::optional<TensorMap>& staged) const;

 private:
  const Problem& problem_;
  const Plan& plan_;
  Functions functions_;
  PlannedRule rule_;
};

}  // namespace cubind::attention
