// An eager framework, as its adapter describes it. Nothing is linked to one.
#pragma once

#include <algorithm>

#include "cubind/frontends/python/casters.h"
#include "cubind/frontends/python/dlpack.h"

namespace cubind::python {

/// The truth of what a Python function has returned, which is a new reference or null.
inline bool holds(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return PyObject_IsTrue(nb::steal(result).ptr()) != 0;
}

enum class Interest : uint8_t { kNone, kGradient, kAll };

struct Framework {
  /// From the capsule `__dlpack_c_exchange_api__`. Its functions give 0, or set a Python error.
  const DLPackExchangeAPI* api;
  std::vector<nb::object> plain_types;
  /// Classes whose instances are no more than their fields, which may be tensors.
  nb::dict containers;
  nb::object is_grad_enabled;
  /// Functions of no arguments. If one gives true, something watches or transforms the framework's calls.
  std::vector<nb::object> watchers;
  /// The variables of the module whose `_current_level` is from 0 up during forward-mode differentiation.
  nb::dict forward_mode;
  /// True for a tensor whose elements are the conjugates or negatives of those in its memory.
  nb::object is_lazy;
  /// Gives a dense, aligned copy of a tensor.
  nb::object copy;
  /// Is told of a tensor that has changed in place.
  nb::object note_written;

  [[nodiscard]] DLTensor view_of(nb::handle tensor) const;
  [[nodiscard]] bool has_plain_type(nb::handle object) const {
    return std::ranges::any_of(plain_types, [&](const nb::object& type) { return type.is(object.type()); });
  }
  /// How much of a call on these tensors the framework has to see. Unless that is all, it writes their views.
  Interest read(std::span<PyObject* const> tensors, std::span<DLTensor> views) const;
};

}  // namespace cubind::python
