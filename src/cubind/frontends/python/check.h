// The checker's part of the extension.
#pragma once

#include "cubind/frontends/python/casters.h"

namespace cubind::python {

/// From triples of an address, a shape and a dtype's name.
class AddressedTensors {
 public:
  explicit AddressedTensors(nb::handle triples);
  AddressedTensors(const AddressedTensors&) = delete;
  AddressedTensors& operator=(const AddressedTensors&) = delete;

  [[nodiscard]] std::span<const Tensor> tensors() const { return tensors_; }

 private:
  std::vector<std::vector<int64_t>> shapes_;
  std::vector<Tensor> tensors_;
};

void bind_check(nb::module_& module);

}  // namespace cubind::python
