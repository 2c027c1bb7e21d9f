#include "cubind/frontends/python/call_key.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace cubind::python {
namespace {

constexpr int kMaxDepth = 16;

}  // namespace

inline void CallKey::add_bytes(const void* data, size_t count) {
  if (size_ + count <= bytes_.size()) std::memcpy(bytes_.data() + size_, data, count);
  size_ += count;
}

template <class Value>
void CallKey::add_raw(const Value& value) {
  add_bytes(&value, sizeof(value));
}

bool CallKey::read(const nb::tuple& arguments, const nb::dict& keywords) {
  if (!add_items(arguments.ptr(), PyTuple_GetItem, 0) || !add_fields(keywords.ptr(), 0)) return false;
  if (tensors_->empty()) return false;
  views_->resize(tensors_->size());
  interest_ = framework_.read(*tensors_, *views_);
  if (interest_ == Interest::kAll) return false;
  add_raw(interest_);
  for (const DLTensor& view : *views_) {
    add_raw(std::array<int32_t, 4>{view.device.device_type, view.device.device_id, view.ndim,
                                   std::bit_cast<int32_t>(view.dtype)});
  }
  sizes_at_ = size_;
  for (const DLTensor& view : *views_) add_bytes(view.shape, view.ndim * sizeof(int64_t));
  return size_ <= bytes_.size();
}

// Each kind of value starts with a letter of its own, so no two sequences of values have the same bytes.
bool CallKey::add(PyObject* value, int depth) {
  if (depth > kMaxDepth) return false;
  if (framework_.has_plain_type(value)) {
    add_tensor(value);
    return true;
  }
  if (value == Py_None || PyBool_Check(value)) return add_address(value);
  if (add_number_or_text(value)) return true;
  if (PyDict_CheckExact(value)) return add_fields(value, depth);
  PyObject* type = nb::handle(value).type().ptr();
  const bool is_list = PyList_CheckExact(value);
  if (is_list || PyTuple_Check(value)) {
    add_raw('s');
    add_raw(static_cast<int32_t>(Py_SIZE(value)));
    return add_address(type) && add_items(value, is_list ? PyList_GetItem : PyTuple_GetItem, depth + 1);
  }
  if (!framework_.containers.contains(nb::handle(type))) return add_address(value);
  add_raw('c');
  static PyObject* const dict_name = PyUnicode_InternFromString("__dict__");
  const nb::object fields = nb::steal(PyObject_GetAttr(value, dict_name));
  if (!fields.is_valid()) PyErr_Clear();
  return fields.is_valid() && PyDict_CheckExact(fields.ptr()) && add_address(type) && add_fields(fields.ptr(), depth);
}

bool CallKey::add_items(PyObject* sequence, PyObject* (*item_at)(PyObject*, Py_ssize_t), int depth) {
  for (Py_ssize_t at = 0; at < Py_SIZE(sequence); ++at) {
    if (!add(item_at(sequence, at), depth)) return false;
  }
  return true;
}

bool CallKey::add_fields(PyObject* dict, int depth) {
  add_raw('d');
  PyObject* name = nullptr;
  PyObject* item = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, &item) != 0;) {
    if (!add(name, depth + 1) || !add(item, depth + 1)) return false;
  }
  add_raw('e');
  return true;
}

bool CallKey::add_number_or_text(PyObject* value) {
  if (PyUnicode_CheckExact(value)) {
    Py_ssize_t size = 0;
    const char* text = PyUnicode_AsUTF8AndSize(value, &size);
    if (text == nullptr) {  // It has a lone surrogate.
      PyErr_Clear();
      return false;
    }
    add_raw('u');
    add_bytes(text, size);
    add_raw('\xFF');
    return true;
  }
  if (PyFloat_CheckExact(value)) {
    add_raw('f');
    add_raw(PyFloat_AsDouble(value));
    return true;
  }
  if (!PyLong_CheckExact(value)) return false;
  int overflow = 0;
  const int64_t integer = PyLong_AsLongLongAndOverflow(value, &overflow);
  if (overflow != 0) return false;
  add_raw('i');
  add_raw(integer);
  return true;
}

// A call that passes one tensor twice does not show which of the two an op has used, so it has a key of its own.
void CallKey::add_tensor(PyObject* tensor) {
  const auto position = static_cast<size_t>(std::ranges::find(*tensors_, tensor) - tensors_->begin());
  if (position == tensors_->size()) tensors_->push_back(tensor);
  add_raw('t');
  add_raw(static_cast<uint32_t>(position));
}

bool CallKey::add_address(PyObject* value) {
  add_raw('a');
  add_raw(reinterpret_cast<uintptr_t>(value));
  if (pinned_ == nullptr) return true;
  // What has no hash may change in place.
  if (PyObject_Hash(value) == -1) {
    PyErr_Clear();
    return false;
  }
  pinned_->push_back(nb::borrow(value));
  return true;
}

}  // namespace cubind::python
