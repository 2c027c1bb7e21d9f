// The one loop that tries backends in turn, and the policy for passing over the first.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "cubind/base/settings.h"
#include "cubind/dispatch/call.h"
#include "cubind/plan/plan.h"

namespace cubind {

struct Candidate {
  std::string name;
  /// Declines by throwing Unsupported. Gives nothing if it needs no Plan, as a user's reference does not.
  std::function<std::optional<Plan>()> make_plan;
};

struct Choice {
  std::string backend;
  std::optional<Plan> plan;
  /// "tuned: needs sm_90, found sm_80", for each candidate that was passed over.
  std::vector<std::string> declined;
};

/// Receives each fallback warning, once per op and reason.
using WarningSink = std::function<void(const std::string&)>;
void warn_on_stderr(const std::string& message);

/// Warns or throws, as the policy says, that the call takes a worse way for these reasons.
void report_fallback(const std::string& op, const std::vector<Operand>& inputs, const std::string& taken,
                     const std::vector<std::string>& reasons, FallbackPolicy policy, const WarningSink& warn);

/// Takes the first candidate that does not decline. Throws Unsupported, with every reason, if all do.
Choice choose(const std::string& op, const std::vector<Operand>& inputs, const std::vector<Candidate>& candidates,
              FallbackPolicy policy, const WarningSink& warn = warn_on_stderr);

}  // namespace cubind
