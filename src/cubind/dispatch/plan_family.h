// The Plans of one library call for any sizes and strides. An eager framework meets a new length every few calls.
#pragma once

#include <memory>

#include "cubind/base/fork.h"
#include "cubind/dispatch/dispatch.h"
#include "cubind/runtime/emulated_plan.h"
#include "cubind/runtime/executable.h"

namespace cubind {

/// How a tensor lies in memory.
struct Arrangement {
  DType dtype = DType::kUint8;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;  ///< In elements. Empty means dense.
};

/// Sizes get the Plan that `plan_call` would give them. It is made anew only if the planner would decide something
/// differently than for all earlier sizes; see plan/trace.h. Any thread may use it.
class PlanFamily {
 public:
  struct Member {
    std::shared_ptr<const Executable> executable;  ///< Null under emulation.
    std::optional<EmulatedPlan> emulated;
    /// An input that is dense here must be passed so. One with strides is a flat buffer to the Plan.
    std::vector<Arrangement> inputs;
    std::vector<Arrangement> outputs;
    std::vector<int64_t> scratch_bytes;
  };

  /// Only the names, ranks and dtypes of the call's inputs count. `device` is unused with an `emulation`.
  PlanFamily(Call call, PlanSettings settings, int device, std::optional<Emulation> emulation, WarningSink warn);

  /// Whether the op may read that input at other strides than dense ones.
  [[nodiscard]] bool takes_strides(size_t input) const { return takes_strides_[input]; }
  /// The strides must be as OperandRule::takes_strides says.
  [[nodiscard]] Member member_for(std::vector<Arrangement> inputs) const;

 private:
  struct Pattern;

  [[nodiscard]] std::optional<Member> find(const std::vector<Arrangement>& inputs) const;
  [[nodiscard]] Member make(const std::vector<Arrangement>& inputs) const;
  [[nodiscard]] std::shared_ptr<const Pattern> trace(const std::vector<Arrangement>& inputs) const;

  Call call_;
  PlanSettings settings_;
  int device_;
  std::optional<Emulation> emulation_;
  WarningSink warn_;
  std::vector<bool> takes_strides_;
  mutable ForkSafeMutex mutex_;
  mutable std::vector<std::shared_ptr<const Pattern>> patterns_;  ///< The last to be used comes first.
};

}  // namespace cubind
