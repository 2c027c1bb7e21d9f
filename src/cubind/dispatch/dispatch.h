// Running a library op: validation, then the CPU backend or a Plan for the GPU.
#pragma once

#include <span>

#include "cubind/dispatch/fallback.h"
#include "cubind/dispatch/op.h"

namespace cubind {

/// Validates the call and names its outputs.
std::vector<Operand> infer_outputs(const Call& call);

/// The dimensions along which the call can be sharded.
std::vector<Split> splits_of(const Call& call);

/// The card to plan for: that of CUBIND_ARCH, or else the current device.
DeviceInfo planning_target(const PlanSettings& settings);

/// Chooses a GPU backend, by `call.backend` and then the settings, and makes its Plan.
Choice plan_call(const Call& call, const PlanSettings& settings = PlanSettings::from_environment(),
                 const WarningSink& warn = warn_on_stderr);

/// Throws Unsupported if the call names a backend that cannot take arrays on the CPU.
void check_cpu_backend(const Call& call);

/// Runs the CPU backend on the inputs, then the outputs. The specs of `call` are taken from the tensors.
void run_on_cpu(Call call, std::span<const Tensor> tensors);

}  // namespace cubind
