#include "cubind/dispatch/operation.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/dispatch/dispatch.h"
#include "cubind/driver/device.h"
#include "cubind/runtime/emulated_plan.h"

namespace cubind {
namespace {

Plan plan_of(Choice choice) {
  if (!choice.plan) throw Unsupported(choice.backend, " has no Plan");
  return std::move(*choice.plan);
}

}  // namespace

Operation::Operation(Call call, const BackendOptions& backend) : call_(std::move(call)) {
  call_.backend = backend.name;
  call_.config = backend.config;
  for (const auto& [name, spec] : call_.inputs) {
    if (std::ranges::any_of(spec.shape, [](const Expr& size) { return (size < 0).surely(); })) {
      throw InvalidArgument(call_.op, ": ", name, " is ", spec, "; its sizes must be from 0 up");
    }
  }
  outputs_ = infer_outputs(call_);
}

Plan Operation::plan(int device, const WarningSink& warn) const {
  const PlanSettings settings = PlanSettings::from_environment().for_emulator();
  std::optional<DeviceScope> scope;
  if (!settings.arch) {
    planning_target(settings);  // With no GPU, it throws the error that names the way out.
    scope.emplace(device);
  }
  return plan_of(plan_call(call_, settings, warn));
}

void Operation::run_on_cpu(std::span<const Tensor> tensors) const {
  for (size_t index = 0; index < tensors.size(); ++index) {
    const Tensor& tensor = tensors[index];
    if (tensor.data != nullptr || tensor.spec().size().known() == 0) continue;
    throw InvalidArgument(call_.op, ": tensor ", index, " is a null pointer");
  }
  if (const auto emulation = emulation_setting(); emulation && normalize_choice(call_.backend) != "cpu") {
    EmulatedPlan(plan(), *emulation).run(tensors);
  } else {
    cubind::run_on_cpu(call_, tensors);
  }
}

Plan first_plan(const std::string& op, const std::vector<PlanMaker>& makers, const WarningSink& warn) {
  std::vector<Candidate> candidates;
  candidates.reserve(makers.size());
  for (const PlanMaker& maker : makers) candidates.push_back({maker.name, maker.make});
  return plan_of(choose(op, {}, candidates, PlanSettings::from_environment().on_fallback, warn));
}

}  // namespace cubind
