#include "cubind/frontends/python/launcher.h"

#include "cubind/base/error.h"
#include "cubind/frontends/python/stack_vector.h"

namespace cubind::python {
namespace {

/// The most that a Plan may ask of a buffer.
constexpr int64_t kScratchAlignmentBytes = 256;

int64_t padded(int64_t bytes) {
  return (bytes + kScratchAlignmentBytes - 1) / kScratchAlignmentBytes * kScratchAlignmentBytes;
}

std::vector<Arrangement> dense(const Iterable<Spec>& specs) {
  std::vector<Arrangement> tensors;
  for (const nb::handle each : specs) {
    const Spec spec = to_spec(each);
    Arrangement& tensor = tensors.emplace_back(Arrangement{.dtype = spec.dtype});
    for (const Expr& dim : spec.shape) tensor.shape.push_back(dim.evaluate({}));
  }
  return tensors;
}

PlanFamily::Member with_code(nb::handle work, PlanFamily::Member member) {
  if (nb::isinstance<Plan>(work)) member.executable = std::make_shared<const Executable>(nb::cast<Plan>(work));
  if (nb::isinstance<EmulatedPlan>(work)) member.emulated = nb::cast<EmulatedPlan>(work);
  return member;
}

nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

nb::object tuple_of(std::span<const int64_t> values) {
  nb::object tuple = checked(PyTuple_New(std::ssize(values)));
  for (Py_ssize_t at = 0; at < std::ssize(values); ++at) {
    PyTuple_SetItem(tuple.ptr(), at, checked(PyLong_FromLongLong(values[at])).release().ptr());
  }
  return tuple;
}

}  // namespace

Launcher::Launcher(nb::object framework, nb::handle work, int device, const Iterable<Spec>& inputs,
                   const Iterable<Spec>& outputs, std::vector<int64_t> scratch_bytes, Allocator allocator,
                   bool in_place)
    : Launcher(
          std::move(framework),
          with_code(work,
                    {.inputs = dense(inputs), .outputs = dense(outputs), .scratch_bytes = std::move(scratch_bytes)}),
          device, std::move(allocator), in_place) {
  if (nb::isinstance<Call>(work)) call_ = nb::cast<Call>(work);
}

Launcher::Launcher(nb::object framework, PlanFamily::Member work, int device, Allocator allocator, bool in_place)
    : framework_object_(std::move(framework)),
      framework_(nb::cast<const Framework*>(framework_object_)),
      work_(std::move(work)),
      device_(device),
      in_place_(in_place),
      allocator_(std::move(allocator)) {
  inputs_.reserve(work_.inputs.size());
  for (const auto& [dtype, shape, strides] : work_.inputs) {
    const int64_t alignment_bytes =
        work_.executable ? work_.executable->plan().buffer(static_cast<int>(inputs_.size())).alignment_bytes
                         : item_bytes(dtype);
    // A lazy negation is the imaginary part of a lazy conjugate, and so has gaps unless it is a single element.
    const bool is_complex = dtype == DType::kComplex64 || dtype == DType::kComplex128;
    Input& input =
        inputs_.emplace_back(Input{.alignment_mask = static_cast<uintptr_t>(alignment_bytes - 1),
                                   .may_be_lazy = is_complex || std::ranges::count(shape, 1) == std::ssize(shape),
                                   .extent = strides.empty() ? 0 : 1});
    for (size_t axis = 0; axis < strides.size(); ++axis) input.extent += (shape[axis] - 1) * strides[axis];
  }
  for (const Arrangement& output : work_.outputs) output_arguments_.push_back(arguments_for(output));
  int64_t scratch_bytes = 0;
  for (const int64_t bytes : work_.scratch_bytes) scratch_bytes += padded(std::max<int64_t>(bytes, 0));
  if (scratch_bytes > 0) scratch_arguments_ = arguments_for({.dtype = DType::kUint8, .shape = {scratch_bytes}});
}

nb::object Launcher::arguments_for(const Arrangement& tensor) const {
  std::vector<int64_t> strides = tensor.strides;
  if (strides.empty()) {
    strides.assign(tensor.shape.size(), 1);
    for (auto axis = std::ssize(strides) - 1; axis > 0; --axis) {
      strides[axis - 1] = strides[axis] * std::max<int64_t>(tensor.shape[axis], 1);
    }
  }
  return nb::make_tuple(tuple_of(tensor.shape), tuple_of(strides), allocator_.dtype_of(name_of(tensor.dtype)));
}

bool Launcher::can_read(const Input& input, nb::handle tensor, const DLTensor& view) const {
  if (input.extent > 0) return true;  // It is planned for as it is.
  // A tensor of zeros may have no memory.
  const auto address = reinterpret_cast<uintptr_t>(dlpack::data_of(view));
  if (address == 0 || (address & input.alignment_mask) != 0 || !dlpack::is_dense(view)) return false;
  return !input.may_be_lazy || !holds(framework_->is_lazy(tensor).release().ptr());
}

std::optional<Call> Launcher::call_to_write(nb::handle tensor, const DLTensor& view) const {
  const std::string& op = work_.executable ? work_.executable->plan().name() : call_.op;
  const std::span strides(view.strides, view.ndim);
  for (int32_t axis = 0; axis < view.ndim; ++axis) {
    if (strides[axis] != 0 || view.shape[axis] == 1) continue;
    throw InvalidArgument(op, ": it writes to its first argument, whose axis ", axis, " is expanded; pass a clone");
  }
  if (can_read(inputs_.front(), tensor, view)) return std::nullopt;
  if (work_.executable || work_.emulated || dlpack::data_of(view) == nullptr || strides.back() != 1) {
    throw InvalidArgument(op,
                          ": it writes to its first argument in place, so that must have a dense last axis, and on a ",
                          "GPU rows that start and end on multiples of 16 bytes; pass a contiguous tensor");
  }
  Call call = call_;
  call.strides[call.inputs.front().name] = Shape(strides.begin(), strides.end());
  return call;
}

std::pair<nb::object, void*> Launcher::allocate(nb::handle arguments, bool on_current_device) const {
  if (on_current_device) {
    nb::object tensor = checked(PyObject_Call(allocator_.quick.ptr(), arguments.ptr(), nullptr));
    // The framework may have chosen another device without telling the driver yet.
    const DLTensor view = framework_->view_of(tensor);
    if (!work_.executable || view.device.device_id == device_) return {std::move(tensor), dlpack::data_of(view)};
  }
  nb::object tensor = checked(PyObject_Call(allocator_.general.ptr(), arguments.ptr(), nullptr));
  void* data = dlpack::data_of(framework_->view_of(tensor));
  return {std::move(tensor), data};
}

nb::object Launcher::run(std::span<PyObject* const> given, std::span<const DLTensor> views,
                         std::span<const size_t> order, bool as_tuple) const {
  std::optional<Call> on_view;
  if (in_place_) {
    const nb::handle target = given[order[0]];
    const auto is_empty = [](const Arrangement& input) { return std::ranges::count(input.shape, 0) != 0; };
    if (std::ranges::any_of(work_.inputs, is_empty))
      return as_tuple ? nb::object(nb::make_tuple(target)) : nb::borrow(target);
    on_view = call_to_write(target, views[order[0]]);
    framework_->note_written(target);
  }
  StackVector<Tensor, 32> tensors;
  // Copies and scratch are dropped once the work is queued: the framework reuses memory in the stream's order.
  std::vector<nb::object> copies;
  for (size_t index = 0; index < inputs_.size(); ++index) {
    const Input& input = inputs_[index];
    const Arrangement& planned = work_.inputs[index];
    void* data = dlpack::data_of(views[order[index]]);
    if (!(in_place_ && index == 0) && !can_read(input, given[order[index]], views[order[index]])) [[unlikely]] {
      data =
          dlpack::data_of(framework_->view_of(copies.emplace_back(framework_->copy(nb::handle(given[order[index]])))));
    }
    tensors->push_back({data, planned.dtype, input.extent > 0 ? std::span(&input.extent, 1) : planned.shape});
  }

  StackVector<nb::object> outputs;
  const bool on_current_device = !work_.executable || current_device() == device_;
  if (in_place_) {
    tensors->push_back(Tensor(tensors->front()));
    outputs->push_back(nb::borrow(given[order[0]]));
  }
  for (size_t index = outputs->size(); index < output_arguments_.size(); ++index) {
    auto [tensor, data] = allocate(output_arguments_[index], on_current_device);
    tensors->push_back({data, work_.outputs[index].dtype, work_.outputs[index].shape});
    outputs->push_back(std::move(tensor));
  }
  std::pair<nb::object, void*> scratch;
  if (scratch_arguments_.is_valid()) scratch = allocate(scratch_arguments_, on_current_device);
  auto* next = static_cast<char*>(scratch.second);
  for (const int64_t& bytes : work_.scratch_bytes) {
    tensors->push_back({next, DType::kUint8, {&bytes, 1}});
    if (bytes > 0) next += padded(bytes);
  }

  if (work_.executable) {
    void* stream = nullptr;
    if (framework_->api->current_work_stream(kDLCUDA, device_, &stream) != 0) throw nb::python_error();
    // A launch blocks while the queue is full, and what drains it may be waiting for another Python thread.
    without_gil([&] { work_.executable->launch_disjoint(device_, static_cast<Stream>(stream), *tensors); });
  } else if (work_.emulated) {
    without_gil([&] { work_.emulated->run_into_fresh_outputs(*tensors); });
  } else {
    without_gil([&] { run_on_cpu(on_view ? *on_view : call_, *tensors); });
  }
  if (!as_tuple) return std::move(outputs->front());
  nb::object tuple = checked(PyTuple_New(std::ssize(*outputs)));
  for (Py_ssize_t index = 0; index < std::ssize(*outputs); ++index) {
    PyTuple_SetItem(tuple.ptr(), index, (*outputs)[index].release().ptr());
  }
  return tuple;
}

}  // namespace cubind::python
