// The bytes that tell one eager call from another.
#pragma once

#include "cubind/frontends/python/framework.h"
#include "cubind/frontends/python/stack_vector.h"

namespace cubind::python {

/// Covers every plain argument by its value, and every tensor by its spec and device.
class CallKey {
 public:
  /// Other objects are told apart by their address, and are added to `pinned`, if there is one, to keep it theirs.
  explicit CallKey(const Framework& framework, std::vector<nb::object>* pinned = nullptr)
      : framework_(framework), pinned_(pinned) {}  // NOLINT(cppcoreguidelines-pro-type-member-init)

  /// False if the framework has to see more than the call's gradient, or its arguments cannot be told from others.
  bool read(const nb::tuple& arguments, const nb::dict& keywords);

  [[nodiscard]] std::string_view bytes() const { return {bytes_.data(), size_}; }
  /// The start of those, which leaves out the tensors' sizes.
  [[nodiscard]] std::string_view bytes_for_any_size() const { return {bytes_.data(), sizes_at_}; }
  [[nodiscard]] bool needs_gradient() const { return interest_ == Interest::kGradient; }
  /// Each tensor among the arguments, once, and its view.
  std::span<PyObject* const> tensors() { return *tensors_; }
  std::span<const DLTensor> views() { return *views_; }

 private:
  bool add(PyObject* value, int depth);
  bool add_items(PyObject* sequence, PyObject* (*item_at)(PyObject*, Py_ssize_t), int depth);
  bool add_fields(PyObject* dict, int depth);
  bool add_number_or_text(PyObject* value);
  void add_tensor(PyObject* tensor);
  bool add_address(PyObject* value);
  void add_bytes(const void* data, size_t count);
  template <class Value>
  void add_raw(const Value& value);

  const Framework& framework_;
  std::vector<nb::object>* pinned_;
  std::array<char, 4096> bytes_;
  size_t size_ = 0;  ///< Past the end of `bytes_`, if the arguments are too long.
  size_t sizes_at_ = 0;
  Interest interest_ = Interest::kAll;
  StackVector<PyObject*> tensors_;
  StackVector<DLTensor> views_;
};

}  // namespace cubind::python
