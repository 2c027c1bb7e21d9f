#include "cubind/dispatch/fallback.h"

#include <iostream>

#include "cubind/base/error.h"
#include "cubind/dispatch/warn_once.h"

namespace cubind {

void warn_on_stderr(const std::string& message) { std::cerr << "cubind: " + message + "\n"; }

void report_fallback(const std::string& op, const std::vector<Operand>& inputs, const std::string& taken,
                     const std::vector<std::string>& reasons, FallbackPolicy policy, const WarningSink& warn) {
  if (policy == FallbackPolicy::kIgnore) return;
  const std::string call = describe_call(op, inputs);
  const std::string why = "\n  " + join(reasons, "\n  ");
  if (policy == FallbackPolicy::kError) {
    throw FallbackError(call, " would fall back to ", taken, ":", why,
                        "\nCUBIND_ON_FALLBACK=error forbids that; set it to warn or ignore to allow it");
  }
  warn_once(op + why,
            concat(call, " falls back to ", taken, ":", why,
                   "\nSet CUBIND_ON_FALLBACK=ignore to silence this, or error to forbid it"),
            warn);
}

Choice choose(const std::string& op, const std::vector<Operand>& inputs, const std::vector<Candidate>& candidates,
              FallbackPolicy policy, const WarningSink& warn) {
  Choice choice;
  for (const Candidate& candidate : candidates) {
    try {
      choice.plan = candidate.make_plan();
    } catch (const Unsupported& reason) {
      choice.declined.push_back(concat(candidate.name, ": ", reason.what()));
      continue;
    }
    choice.backend = candidate.name;
    if (!choice.declined.empty()) report_fallback(op, inputs, candidate.name, choice.declined, policy, warn);
    return choice;
  }
  throw Unsupported("no backend can run ", describe_call(op, inputs), ":\n  ", join(choice.declined, "\n  "));
}

}  // namespace cubind
