#include "cubind/frontends/python/launcher.h"

#include "cubind/dispatch/dispatch.h"
#include "cubind/frontends/python/stack_vector.h"

namespace cubind::python {

Launcher::Launcher(nb::object framework, nb::handle work, int device, const nb::list& operands,
                   const nb::list& allocators, size_t output_count)
    : framework_object_(std::move(framework)),
      framework_(nb::cast<const Framework*>(framework_object_)),
      device_(device),
      input_count_(operands.size() - allocators.size()),
      output_count_(output_count) {
  if (nb::isinstance<Call>(work)) {
    call_ = nb::cast<Call>(work);
  } else if (nb::isinstance<EmulatedPlan>(work)) {
    emulated_ = nb::cast<EmulatedPlan>(work);
  } else {
    executable_ = std::make_unique<const Executable>(nb::cast<Plan>(work));
  }
  for (const nb::handle operand : operands) {
    const size_t index = slots_.size();
    const Spec spec = to_spec(operand);
    const int64_t alignment_bytes =
        executable_ ? executable_->plan().buffer(static_cast<int>(index)).alignment_bytes : item_bytes(spec.dtype);
    // A lazy negation is the imaginary part of a lazy conjugate, and so has gaps unless it is a single element.
    const bool is_complex = spec.dtype == DType::kComplex64 || spec.dtype == DType::kComplex128;
    Slot& slot = slots_.emplace_back(Slot{.dtype = spec.dtype,
                                          .alignment_mask = static_cast<uintptr_t>(alignment_bytes - 1),
                                          .may_be_lazy = is_complex || spec.size().known() == 1});
    for (const Expr& dim : spec.shape) slot.shape.push_back(dim.evaluate({}));
    if (index < input_count_) continue;
    const nb::object triple = allocators[index - input_count_];
    slot.quick = triple[0];
    slot.quick_arguments = nb::cast<nb::tuple>(triple[1]);
    slot.general = triple[2];
  }
}

bool Launcher::can_read(const Slot& slot, nb::handle tensor, const DLTensor& view) const {
  // A tensor of zeros may have no memory.
  const auto address = reinterpret_cast<uintptr_t>(dlpack::data_of(view));
  if (address == 0 || (address & slot.alignment_mask) != 0 || !dlpack::is_dense(view)) return false;
  return !slot.may_be_lazy || !holds(PyObject_CallOneArg(framework_->is_lazy.ptr(), tensor.ptr()));
}

std::pair<nb::object, void*> Launcher::allocate(const Slot& slot, bool on_current_device) const {
  if (on_current_device) {
    nb::object tensor = nb::steal(PyObject_Call(slot.quick.ptr(), slot.quick_arguments.ptr(), nullptr));
    if (!tensor.is_valid()) throw nb::python_error();
    // The framework may have chosen another device without telling the driver yet.
    const DLTensor view = framework_->view_of(tensor);
    if (!executable_ || view.device.device_id == device_) return {std::move(tensor), dlpack::data_of(view)};
  }
  nb::object tensor = slot.general();
  void* data = dlpack::data_of(framework_->view_of(tensor));
  return {std::move(tensor), data};
}

nb::object Launcher::run(std::span<PyObject* const> given, std::span<const DLTensor> views,
                         std::span<const size_t> order, bool as_tuple) const {
  StackVector<Tensor> tensors;
  // Copies and scratch are dropped once the work is queued: the framework reuses memory in the stream's order.
  std::vector<nb::object> copies;
  for (size_t index = 0; index < input_count_; ++index) {
    const Slot& slot = slots_[index];
    void* data = dlpack::data_of(views[order[index]]);
    if (!can_read(slot, given[order[index]], views[order[index]])) [[unlikely]] {
      data =
          dlpack::data_of(framework_->view_of(copies.emplace_back(framework_->copy(nb::handle(given[order[index]])))));
    }
    tensors->push_back({data, slot.dtype, slot.shape});
  }

  StackVector<nb::object> made;
  const bool on_current_device = !executable_ || current_device() == device_;
  for (const Slot& slot : std::span(slots_).subspan(input_count_)) {
    auto [tensor, data] = allocate(slot, on_current_device);
    tensors->push_back({data, slot.dtype, slot.shape});
    made->push_back(std::move(tensor));
  }

  if (executable_) {
    void* stream = nullptr;
    if (framework_->api->current_work_stream(kDLCUDA, device_, &stream) != 0) throw nb::python_error();
    // A launch blocks while the queue is full, and what drains it may be waiting for another Python thread.
    without_gil([&] { executable_->launch_disjoint(device_, static_cast<Stream>(stream), *tensors); });
  } else if (emulated_) {
    without_gil([&] { emulated_->run_into_fresh_outputs(*tensors); });
  } else {
    without_gil([&] { run_on_cpu(call_, *tensors); });
  }
  if (!as_tuple) return std::move(made->front());
  nb::object outputs = nb::steal(PyTuple_New(static_cast<Py_ssize_t>(output_count_)));
  if (!outputs.is_valid()) throw nb::python_error();
  for (size_t index = 0; index < output_count_; ++index) {
    PyTuple_SetItem(outputs.ptr(), static_cast<Py_ssize_t>(index), (*made)[index].release().ptr());
  }
  return outputs;
}

}  // namespace cubind::python
