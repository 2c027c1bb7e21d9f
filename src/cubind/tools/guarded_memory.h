// A buffer with a guard on each side, whose every byte the checker sets before a run and looks at afterwards.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "cubind/driver/memory.h"

namespace cubind {

/// The bytes of one guard that have changed. Offsets count from the start of the buffer, so they may be negative.
struct GuardDamage {
  int64_t count = 0;
  int64_t first = 0;
  int64_t last = 0;
};

class GuardedMemory {
 public:
  /// With no device it is the host's memory. `guard_bytes` is a multiple of 256, which keeps the buffer aligned.
  GuardedMemory(std::optional<int> device, int64_t bytes, int64_t guard_bytes);

  [[nodiscard]] void* data() const { return data_; }

  void fill(uint8_t value) { fill(0, bytes_, value); }
  void set_guards(uint8_t value);
  /// Both take the whole buffer.
  void write(std::span<const uint8_t> from);
  void read(std::span<uint8_t> to) const;

  /// An entry for each guard that is not as set_guards left it.
  [[nodiscard]] std::vector<GuardDamage> damage() const;

 private:
  void fill(int64_t offset, int64_t bytes, uint8_t value);
  void put(int64_t offset, std::span<const uint8_t> from);
  void get(int64_t offset, std::span<uint8_t> to) const;
  void require_size(size_t bytes) const;

  std::optional<int> device_;
  int64_t bytes_;
  int64_t guard_bytes_;
  uint8_t guard_value_ = 0;
  std::optional<DeviceMemory> on_device_;
  std::vector<uint8_t> on_host_;
  uint8_t* data_ = nullptr;
};

}  // namespace cubind
