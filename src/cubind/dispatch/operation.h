// A library op as a C++ program sees it.
#pragma once

#include <initializer_list>

#include "cubind/dispatch/fallback.h"

namespace cubind {

/// What every library op takes besides its own options.
struct BackendOptions {
  std::string name = "auto";  ///< "tuned", "portable" or "cpu". One that is named never falls back.
  Config config{};            ///< Knobs of the tuned backend.
};

/// A library op with its operands' specs and its options, validated. The typed entries of each op make one.
class Operation {
 public:
  Operation(Call call, const BackendOptions& backend);

  /// Tensors are passed in this order: the inputs, then the outputs.
  [[nodiscard]] const std::vector<Operand>& inputs() const { return call_.inputs; }
  [[nodiscard]] const std::vector<Operand>& outputs() const { return outputs_; }

  /// Compiles for a device, or for CUBIND_ARCH if that is set, under CUBIND_BACKEND and CUBIND_ON_FALLBACK. Under
  /// emulation it compiles for the emulated GPU.
  [[nodiscard]] Plan plan(int device = 0, const WarningSink& warn = warn_on_stderr) const;

  /// Runs the CPU backend on the host's memory. Under emulation it runs the Plan there, unless the backend is "cpu".
  void run_on_cpu(std::span<const Tensor> tensors) const;
  void run_on_cpu(std::initializer_list<Tensor> tensors) const {
    run_on_cpu(std::span(tensors.begin(), tensors.size()));
  }

 private:
  Call call_;
  std::vector<Operand> outputs_;
};

/// An enumerator as an attribute. One that is out of range becomes its number, which the op refuses by name.
template <class Enum>
std::string spell(Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names.begin()[index] : std::to_string(index);
}

/// A way to plan a user's op. It declines by throwing Unsupported.
struct PlanMaker {
  std::string name;
  std::function<Plan()> make;
};

/// The Plan of the first maker that does not decline. Passing over one follows CUBIND_ON_FALLBACK.
Plan first_plan(const std::string& op, const std::vector<PlanMaker>& makers, const WarningSink& warn = warn_on_stderr);

}  // namespace cubind
