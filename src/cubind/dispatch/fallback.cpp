#include "cubind/dispatch/fallback.h"

#include <iostream>

#include "cubind/base/error.h"
#include "cubind/dispatch/warn_once.h"

namespace cubind {

void warn_on_stderr(const std::string& message) { std::cerr << "cubind: " + message + "\n"; }

Choice choose(const std::string& op, const std::vector<Operand>& inputs, const std::vector<Candidate>& candidates,
              FallbackPolicy policy, const WarningSink& warn) {
  Choice choice;
  const auto reasons = [&] { return "\n  " + join(choice.declined, "\n  "); };
  for (const Candidate& candidate : candidates) {
    try {
      choice.plan = candidate.make_plan();
    } catch (const Unsupported& reason) {
      choice.declined.push_back(concat(candidate.name, ": ", reason.what()));
      continue;
    }
    choice.backend = candidate.name;
    if (choice.declined.empty() || policy == FallbackPolicy::kIgnore) return choice;
    const std::string call = describe_call(op, inputs);
    if (policy == FallbackPolicy::kError) {
      throw FallbackError(call, " would fall back to ", candidate.name, ":", reasons(),
                          "\nCUBIND_ON_FALLBACK=error forbids that; set it to warn or ignore to allow it");
    }
    warn_once(op + reasons(),
              concat(call, " falls back to ", candidate.name, ":", reasons(),
                     "\nSet CUBIND_ON_FALLBACK=ignore to silence this, or error to forbid it"),
              warn);
    return choice;
  }
  throw Unsupported("no backend can run ", describe_call(op, inputs), ":", reasons());
}

}  // namespace cubind
