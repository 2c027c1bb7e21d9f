// The bytes that tell one eager call from another.
#pragma once

#include "cubind/frontends/python/framework.h"
#include "cubind/frontends/python/spare.h"

namespace cubind::python {

/// Covers the settings, every plain argument by its value, and every tensor by its spec and device.
class CallKey {
 public:
  /// Other objects are told apart by their address, and are added to `pinned`, if there is one, to keep it theirs.
  explicit CallKey(const Framework& framework, std::vector<nb::object>* pinned = nullptr)
      : framework_(framework), pinned_(pinned) {}

  /// False if the framework has to see the call, or its arguments cannot be told from others.
  bool read(nb::handle arguments, nb::handle keywords);

  const std::string& bytes() { return *bytes_; }
  /// Each tensor among the arguments, once, and its view.
  const std::vector<PyObject*>& tensors() { return *tensors_; }
  const std::vector<dlpack::View>& views() { return *views_; }

 private:
  bool add(PyObject* value, int depth);
  bool add_fields(PyObject* dict, int depth);
  bool add_number_or_text(PyObject* value);
  void add_tensor(PyObject* tensor);
  bool add_address(PyObject* value);
  template <class Value>
  void add_raw(const Value& value);

  const Framework& framework_;
  std::vector<nb::object>* pinned_;
  Spare<std::string> bytes_;
  Spare<std::vector<PyObject*>> tensors_;
  Spare<std::vector<dlpack::View>> views_;
};

}  // namespace cubind::python
