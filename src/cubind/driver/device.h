// The cards of this machine.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cubind/base/arch.h"

namespace cubind {

inline constexpr int kMaxDevices = 64;

/// Nothing if a driver and a card are there.
std::optional<std::string> why_no_gpu();

/// The newest CUDA that the driver serves, as 13020 for 13.2, even if it is too old or has no card. 0 with no driver.
int driver_version();

int device_count();

/// That of the thread's context, or 0 if it has none.
int current_device();

/// Those on which this process has a context already.
std::vector<int> devices_in_use();

const DeviceInfo& device_info(int device);

/// Makes a device's primary context, the one that frameworks use, current for this scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  bool pushed_ = false;
};

}  // namespace cubind
