// An eager call on a framework's tensors, with all that does not change between calls decided once.
#pragma once

#include <memory>
#include <span>
#include <variant>

#include "cubind/dispatch/plan_family.h"
#include "cubind/frontends/python/framework.h"

namespace cubind::python {

/// The framework's functions that make a tensor, of a shape, strides and the framework's dtype.
struct Allocator {
  nb::object quick;     ///< On the current device.
  nb::object general;   ///< On the launcher's.
  nb::object dtype_of;  ///< Gives that dtype for the name of ours.
};

class Launcher {
 public:
  /// `work` is a Plan, or for the CPU a Call or an EmulatedPlan. The operands are dense. `in_place` is as in Op.
  Launcher(nb::object framework, nb::handle work, int device, const Iterable<Spec>& inputs,
           const Iterable<Spec>& outputs, std::vector<int64_t> scratch_bytes, Allocator allocator, bool in_place);
  Launcher(nb::object framework, PlanFamily::Member work, int device, Allocator allocator, bool in_place);

  /// Gives a tuple of the outputs, or else only the first. `order` picks the inputs, which must have the specs and the
  /// device that it was made for, and any strides that it was made for.
  [[nodiscard]] nb::object run(std::span<PyObject* const> given, std::span<const DLTensor> views,
                               std::span<const size_t> order, bool as_tuple) const;

  [[nodiscard]] const Framework& framework() const { return *framework_; }

 private:
  struct Input {
    uintptr_t alignment_mask;
    bool may_be_lazy;
    int64_t extent;  ///< In elements, if it has strides. Otherwise 0.
  };

  [[nodiscard]] bool can_read(const Input& input, nb::handle tensor, const DLTensor& view) const;
  /// Gives the call that follows the tensor's strides, if they are not those planned for. Only the CPU can.
  [[nodiscard]] std::optional<Call> call_to_write(nb::handle tensor, const DLTensor& view) const;
  [[nodiscard]] nb::object arguments_for(const Arrangement& tensor) const;
  [[nodiscard]] std::pair<nb::object, void*> allocate(nb::handle arguments, bool on_current_device) const;

  nb::object framework_object_;
  const Framework* framework_;
  PlanFamily::Member work_;
  Call call_;  ///< What runs if `work_` has no code.
  int device_;
  bool in_place_;
  Allocator allocator_;
  std::vector<Input> inputs_;
  std::vector<nb::object> output_arguments_;
  nb::object scratch_arguments_;  ///< All the scratch is one tensor, if there is any.
};

}  // namespace cubind::python
