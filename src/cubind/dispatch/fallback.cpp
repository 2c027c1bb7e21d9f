#include "cubind/dispatch/fallback.h"

#include <iostream>
#include <mutex>
#include <set>

#include "cubind/base/error.h"

namespace cubind {
namespace {

class Reported {
 public:
  bool insert(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    return keys_.insert(key).second;
  }
  void erase(const std::string& key) {
    const std::scoped_lock lock(mutex_);
    keys_.erase(key);
  }

 private:
  std::mutex mutex_;
  std::set<std::string> keys_;
};

void warn_once(const std::string& key, const std::string& message, const WarningSink& warn) {
  static Reported reported;
  if (!reported.insert(key)) return;
  try {
    warn(message);
  } catch (...) {
    reported.erase(key);  // The sink made the warning an error, so a retry must not pass in silence.
    throw;
  }
}

}  // namespace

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
