#include "cubind/runtime/device_array.h"

#include <utility>

#include "cubind/base/error.h"

namespace cubind {

DeviceArray::DeviceArray(const Spec& spec, int device) : device_(device), dtype_(spec.dtype) {
  for (const Expr& dim : spec.shape) {
    const int64_t size = dim.known().value_or(-1);
    if (size < 0) throw InvalidArgument("DeviceArray: spec is ", spec, "; its sizes must be numbers from 0 up");
    shape_.push_back(size);
  }
  bytes_ = spec.bytes().evaluate({});
  memory_ = std::make_shared<const DeviceMemory>(device, bytes_);
}

void DeviceArray::upload(std::span<const std::byte> from) const {
  check_host_bytes(from.size());
  copy_to_device(device_, data(), from.data(), bytes_);
}

void DeviceArray::download(std::span<std::byte> to) const {
  check_host_bytes(to.size());
  copy_to_host(device_, to.data(), data(), bytes_);
}

void DeviceArray::check_host_bytes(size_t host_bytes) const {
  if (std::cmp_equal(host_bytes, bytes_)) return;
  throw InvalidArgument("DeviceArray: ", Tensor(*this).spec(), " has ", bytes_, " bytes, but the host's range has ",
                        host_bytes);
}

}  // namespace cubind
