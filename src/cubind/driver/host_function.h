// Host code that CuTe DSL compiled, called through the C ABI of tvm-ffi.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "cubind/plan/kernel.h"

namespace cubind {

/// An argument, laid out as the ABI's TVMFFIAny.
struct HostValue {
  int32_t type = 0;
  uint32_t padding = 0;
  int64_t bits = 0;

  static HostValue integer(int64_t value) { return {.type = 1, .bits = value}; }
  static HostValue pointer(const void* value) { return {.type = 4, .bits = reinterpret_cast<intptr_t>(value)}; }
};

/// Folders of Python packages, searched for the DSL's runtime library and tvm-ffi before the loader's own path.
void set_package_dirs(std::vector<std::filesystem::path> dirs);

/// The function `__tvm_ffi_launch` of a shared library.
class HostFunction {
 public:
  /// Loads the library and its kernels, which is safe during a stream capture. Both stay for the life of the process.
  /// Throws Unsupported if a runtime library is missing. A device's context must be current.
  static const HostFunction& load(const Image& library, const std::string& name);

  /// Throws Error with the function's own message if it fails.
  void call(std::span<const HostValue> values, const std::string& name) const { call(launch_, values, name); }

 private:
  using Entry = int (*)(void* handle, const HostValue* values, int32_t count, HostValue* result);

  HostFunction(const Image& library, const std::string& name);
  void call(Entry entry, std::span<const HostValue> values, const std::string& name) const;

  Entry launch_ = nullptr;
  Entry load_kernels_ = nullptr;
  void (*take_error_)(void** error) = nullptr;
  int (*release_)(void* object) = nullptr;
  bool has_kernels_loaded_ = false;
};

}  // namespace cubind
