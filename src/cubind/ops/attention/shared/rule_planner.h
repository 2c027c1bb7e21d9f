// The Rule of a call, as the GPU kernels take it: in float32, for logits in base 2.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "cubind/jit/library_kernels.h"
#include "cubind/ops/attention/shared/problem.h"
#include "cubind/ops/attention/shared/rule.cuh"

namespace cubind::attention {

struct PlannedRule {
  Fields<Rule> fields;
  Constants constants;
  double score_factor;  ///< Above 0. Turns a score into a logit in base e.
};

/// The main kernels of a call with segments find the window in each token's span, and get a Rule without it. A
/// score function takes the Rule's scores, and gives logits in base 2.
inline PlannedRule plan_rule(const Problem& problem, bool for_spans = false, bool has_score_function = false) {
  const bool has_window = for_spans || !problem.has_segments();
  const auto finite = [](double factor) {
    return std::clamp<double>(factor, std::numeric_limits<float>::lowest(), std::numeric_limits<float>::max());
  };
  const double scale = problem.logit_scale();
  // The factors of a larger cap would leave float32's range. It changes no bit while q.k and the logit are below 2^88.
  const double softcap = problem.softcap.value_or(INFINITY);
  const bool has_softcap = softcap <= 0x1p100 * std::min(std::abs(scale), 1.0);
  // A scale that fp32 would flush to zero cannot fold into the exponent either. Nor can a large one: the exponent of a
  // row's largest score is then that product's rounding error, which grows until the weight overflows.
  const bool scale_first = scale < 1e-30 || scale > 256;
  KernelOptions<RuleOptions> options("RuleOptions");
  options.set<&RuleOptions::has_left>(has_window && problem.left)
      .set<&RuleOptions::has_right>(has_window && problem.right)
      .set<&RuleOptions::has_softcap>(has_softcap)
      .set<&RuleOptions::scale_first>(scale_first);

  Fields<Rule> rule;
  options.set_base_of(rule);
  rule.set(rule->left, problem.left.value_or(0)).set(rule->right, problem.right.value_or(0)).set(rule->scale, scale);
  const double base_2_scale = finite(scale * std::numbers::log2e);
  if (has_score_function) {
    rule.set(rule->score_scale, finite(has_softcap ? scale / softcap : scale)).set(rule->exp2_scale, 1);
  } else if (has_softcap) {
    rule.set(rule->score_scale, finite(scale / softcap)).set(rule->exp2_scale, softcap * std::numbers::log2e);
  } else {
    rule.set(rule->score_scale, scale_first ? base_2_scale : 0).set(rule->exp2_scale, scale_first ? 1 : base_2_scale);
  }
  return {rule, options.constants(), has_softcap ? softcap : (scale_first ? 1 : scale)};
}

}  // namespace cubind::attention
