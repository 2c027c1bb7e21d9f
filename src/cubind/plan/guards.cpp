#include "cubind/plan/guards.h"

#include "cubind/base/error.h"

namespace cubind {

void Guards::require(const Condition& condition, std::string message, Guard::Values values) {
  if (condition.surely()) return;
  if (condition.surely_not()) fail(message, values);
  if (pending_.size() >= kMaxGuards || values.size() > kMaxGuardValues) {
    throw InvalidArgument(owner_, ": a Plan may have ", kMaxGuards, " guards, each showing ", kMaxGuardValues,
                          " values");
  }
  pending_.push_back({condition, std::move(message), std::move(values)});
}

void Guards::check(const Bindings& bindings) const {
  for (const Guard& guard : pending_) {
    if (guard.condition.value().evaluate(bindings) != 0) continue;
    Guard::Values values = guard.values;
    for (auto& [name, value] : values) value = value.evaluate(bindings);
    fail(guard.message, values);
  }
}

void Guards::fail(const std::string& message, const Guard::Values& values) const {
  std::vector<std::string> shown;
  for (const auto& [name, value] : values) shown.push_back(concat(name, " = ", value));
  throw InvalidArgument(owner_, ": ", message, shown.empty() ? "" : concat(" (", join(shown), ")"));
}

}  // namespace cubind
