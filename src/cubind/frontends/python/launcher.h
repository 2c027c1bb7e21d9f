// An eager call on a framework's tensors, with all that does not change between calls decided once.
#pragma once

#include <memory>
#include <span>
#include <variant>

#include "cubind/dispatch/call.h"
#include "cubind/frontends/python/framework.h"
#include "cubind/runtime/emulated_plan.h"
#include "cubind/runtime/executable.h"

namespace cubind::python {

class Launcher {
 public:
  /// `work` is a Plan, or for the CPU a Call or an EmulatedPlan. `operands` has the spec of each input, output and
  /// scratch buffer, and `allocators` a triple for each but the inputs: a quick function that allocates on the current
  /// device, its arguments, and a function of no arguments that allocates on `device`.
  Launcher(nb::object framework, nb::handle work, int device, const nb::list& operands, const nb::list& allocators,
           size_t output_count);

  /// Gives a tuple of the outputs, or else only the first. `order` picks the inputs, which must have the specs and the
  /// device that it was made for.
  [[nodiscard]] nb::object run(std::span<PyObject* const> given, std::span<const DLTensor> views,
                               std::span<const size_t> order, bool as_tuple) const;

  [[nodiscard]] const Framework& framework() const { return *framework_; }

 private:
  struct Slot {
    DType dtype;
    std::vector<int64_t> shape;
    uintptr_t alignment_mask;
    bool may_be_lazy;
    nb::object quick, quick_arguments, general;
  };

  [[nodiscard]] bool can_read(const Slot& slot, nb::handle tensor, const DLTensor& view) const;
  [[nodiscard]] std::pair<nb::object, void*> allocate(const Slot& slot, bool on_current_device) const;

  nb::object framework_object_;
  const Framework* framework_;
  std::unique_ptr<const Executable> executable_;  ///< Null on the CPU.
  std::optional<EmulatedPlan> emulated_;
  Call call_;
  int device_;
  std::vector<Slot> slots_;
  size_t input_count_;
  size_t output_count_;
};

}  // namespace cubind::python
