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

/// For each input of the call, whether the op may read it at other strides than dense ones.
std::vector<bool> inputs_taking_strides(const Call& call);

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

  struct Options {
    PlanSettings settings;
    int device = 0;
    std::optional<Emulation> emulation;  ///< If the tensors are on the host.
    bool dense_outputs = false;          ///< Overrides OperandRule::order_of.
    WarningSink warn = warn_on_stderr;
  };

  /// Only the names, ranks and dtypes of the call's inputs count.
  PlanFamily(Call call, Options options);

  /// The strides must be as OperandRule::takes_strides says.
  [[nodiscard]] Member member_for(std::vector<Arrangement> inputs) const;
  /// How often the planner has had to run.
  [[nodiscard]] int64_t plans_made() const { return plans_made_; }

 private:
  struct Pattern;

  /// `size_of` is called for each input's sizes and then its strides.
  [[nodiscard]] Call call_for(const std::vector<Arrangement>& inputs,
                              const std::function<Expr(int64_t)>& size_of) const;
  [[nodiscard]] std::optional<Member> find(const std::vector<Arrangement>& inputs) const;
  [[nodiscard]] Member make(const std::vector<Arrangement>& inputs) const;
  [[nodiscard]] std::shared_ptr<const Pattern> trace(const std::vector<Arrangement>& inputs) const;

  Call call_;
  Options options_;
  mutable std::atomic<int64_t> plans_made_ = 0;
  mutable ForkSafeMutex mutex_;
  mutable std::vector<std::shared_ptr<const Pattern>> patterns_;  ///< The last to be used comes first.
};

}  // namespace cubind
