#include "cubind/frontends/python/framework.h"

#include <algorithm>

namespace cubind::python {

dlpack::View Framework::view_of(nb::handle tensor) const {
  dlpack::View view;
  if (api->view_of(tensor.ptr(), &view) != 0) throw nb::python_error();
  return view;
}

bool Framework::has_plain_type(nb::handle object) const {
  return std::ranges::any_of(plain_types, [&](const nb::object& type) { return type.is(object.type()); });
}

bool Framework::read_unwatched(std::span<PyObject* const> tensors, std::vector<dlpack::View>& views) const {
  static PyObject* const requires_grad = PyUnicode_InternFromString("requires_grad");
  for (const nb::object& watcher : watchers) {
    if (holds(PyObject_CallNoArgs(watcher.ptr()))) return false;
  }
  for (PyObject* tensor : tensors) {
    if (!has_plain_type(tensor)) return false;
    if (holds(PyObject_GetAttr(tensor, requires_grad)) && holds(PyObject_CallNoArgs(is_grad_enabled.ptr()))) {
      return false;
    }
    // Sparse tensors have the plain type too, but no memory of their own.
    if (api->view_of(tensor, &views.emplace_back()) != 0) {
      PyErr_Clear();
      return false;
    }
  }
  return true;
}

}  // namespace cubind::python
