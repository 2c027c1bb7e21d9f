// A Plan that runs on the host's memory, in the emulator.
#pragma once

#include "cubind/base/settings.h"
#include "cubind/emulator/emulator.h"
#include "cubind/plan/plan.h"

namespace cubind {

using emulator::KernelFault;

/// The counterpart of Executable. Any thread may use it.
class EmulatedPlan {
 public:
  /// The kernels must be PTX, as those are that were compiled for `emulation.gpu().arch`. Throws Unsupported for a
  /// cubin, a call of host code or an instruction that the emulator lacks.
  EmulatedPlan(Plan plan, const Emulation& emulation);

  [[nodiscard]] const Plan& plan() const { return plan_; }
  [[nodiscard]] std::vector<Spec> output_specs(std::span<const Tensor> inputs) const;

  /// Runs the steps to their end, or throws KernelFault. `tensors` has the inputs, the outputs and the scratch. If it
  /// has no scratch, that is allocated and filled with NaN, which is a large number as an integer.
  void run(std::span<const Tensor> tensors) const { run(tensors, false); }
  void run(std::initializer_list<Tensor> tensors) const { run(std::span(tensors.begin(), tensors.size())); }
  /// The same for outputs and scratch that a framework has just allocated, which are filled likewise.
  void run_into_fresh_outputs(std::span<const Tensor> tensors) const { run(tensors, true); }

 private:
  void run(std::span<const Tensor> tensors, bool poison_outputs) const;
  void run_with_own_scratch(std::span<const Tensor> operands, bool poison_outputs) const;

  Plan plan_;
  DeviceInfo gpu_;
  emulator::Options options_;
  std::vector<EmulatedPlan> alternatives_;
};

}  // namespace cubind
