// An array on a GPU that cubind owns.
#pragma once

#include <memory>
#include <vector>

#include "cubind/driver/memory.h"
#include "cubind/plan/spec.h"

namespace cubind {

/// Dense and row-major. Copies share the memory, which outlives the last of them until the next array is made or
/// free_dropped_memory is called.
class DeviceArray {
 public:
  /// Its elements hold garbage. Every size must be known.
  explicit DeviceArray(const Spec& spec, int device = 0);

  [[nodiscard]] void* data() const { return memory_->data(); }
  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] DType dtype() const { return dtype_; }
  [[nodiscard]] const std::vector<int64_t>& shape() const { return shape_; }
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  /// Valid as long as this array.
  operator Tensor() const { return {data(), dtype_, shape_}; }  // NOLINT(google-explicit-constructor)

  /// These wait for the device's work and for the copy. The host's range must have exactly the array's bytes.
  void upload(std::span<const std::byte> from) const;
  void download(std::span<std::byte> to) const;

 private:
  void check_host_bytes(size_t host_bytes) const;

  int device_;
  DType dtype_;
  std::vector<int64_t> shape_;
  int64_t bytes_ = 0;
  std::shared_ptr<const DeviceMemory> memory_;
};

}  // namespace cubind
