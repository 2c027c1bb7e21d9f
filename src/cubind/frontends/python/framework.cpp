#include "cubind/frontends/python/framework.h"

namespace cubind::python {

DLTensor Framework::view_of(nb::handle tensor) const {
  DLTensor view{.device = {kDLCPU}};
  if (api->dltensor_from_py_object_no_sync(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

Interest Framework::read(std::span<PyObject* const> tensors, std::span<DLTensor> views) const {
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  static PyObject* const current_level = PyUnicode_InternFromString("_current_level");
  PyObject* level = PyDict_GetItemWithError(forward_mode.ptr(), current_level);
  if (level == nullptr || !PyLong_CheckExact(level) || PyLong_AsLong(level) >= 0) return Interest::kAll;
  for (const nb::object& watcher : watchers) {
    if (holds(PyObject_CallNoArgs(watcher.ptr()))) return Interest::kAll;
  }
  bool wants_gradient = false;
  for (size_t index = 0; index < tensors.size(); ++index) {
    PyObject* tensor = tensors[index];
    if (!has_plain_type(tensor)) return Interest::kAll;
    wants_gradient = wants_gradient || holds(PyObject_GetAttr(tensor, requires_grad));
    // Sparse tensors have the plain type too, but no memory of their own.
    if (api->dltensor_from_py_object_no_sync(tensor, &views[index]) != 0) {
      PyErr_Clear();
      return Interest::kAll;
    }
  }
  return wants_gradient && holds(PyObject_CallNoArgs(is_grad_enabled.ptr())) ? Interest::kGradient : Interest::kNone;
}

}  // namespace cubind::python
