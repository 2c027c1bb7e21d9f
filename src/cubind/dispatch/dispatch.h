// Running a library op: validation, then the CPU backend or a Plan for the GPU.
#pragma once

#include <span>

#include "cubind/dispatch/fallback.h"
#include "cubind/dispatch/op.h"
#include "cubind/dispatch/tunings.h"

namespace cubind {

/// Validates the call and names its outputs.
std::vector<Operand> infer_outputs(const Call& call);

/// The dimensions along which the call can be sharded.
std::vector<Split> splits_of(const Call& call);
/// The leading dimensions and those of Op::factors. Nothing if it declares none for this call.
std::optional<std::vector<Split>> factors_of(const Call& call);

/// The card to plan for: that of CUBIND_ARCH, or else the current device.
DeviceInfo planning_target(const PlanSettings& settings);

/// Chooses a GPU backend, by `call.backend` and then the settings, then its config, and makes its Plan.
Choice plan_call(const Call& call, const PlanSettings& settings = PlanSettings::from_environment(),
                 const WarningSink& warn = warn_on_stderr);

struct Decision {
  Choice choice;  ///< With no backend if all decline.
  ConfigChoice config;
};

/// What `plan_call` would choose, whatever the fallback policy allows. It warns of nothing.
Decision explain_call(const Call& call, const PlanSettings& settings);

/// The Plan of one backend for the call's own config, with no table and no fallback.
Plan plan_exactly(const Call& call, std::string_view backend, const DeviceInfo& gpu);

/// Throws Unsupported if the call names a backend that cannot take arrays on the CPU.
void check_cpu_backend(const Call& call);

/// Runs the CPU backend on the inputs, then the outputs. The specs of `call` are taken from the tensors.
void run_on_cpu(Call call, std::span<const Tensor> tensors);

}  // namespace cubind
