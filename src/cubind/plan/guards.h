// Conditions on sizes. Those that can be decided are checked at once, and the rest before each launch.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cubind/plan/expr.h"

namespace cubind {

struct Guard {
  using Values = std::vector<std::pair<std::string, Expr>>;

  Condition condition;
  std::string message;
  Values values;  ///< Shown after the message: "... (n = 7)".
};

class Guards {
 public:
  /// `owner` starts every message.
  explicit Guards(std::string owner) : owner_(std::move(owner)) {}

  /// Throws InvalidArgument now if the condition is known to be false.
  void require(const Condition& condition, std::string message, Guard::Values values = {});
  void check(const Bindings& bindings) const;

  [[nodiscard]] const std::string& owner() const { return owner_; }
  [[nodiscard]] const std::vector<Guard>& pending() const { return pending_; }

 private:
  [[noreturn]] void fail(const std::string& message, const Guard::Values& values) const;

  std::string owner_;
  std::vector<Guard> pending_;
};

inline constexpr size_t kMaxGuards = 65536;
inline constexpr size_t kMaxGuardValues = 64;

}  // namespace cubind
