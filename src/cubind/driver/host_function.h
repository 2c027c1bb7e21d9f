// Host code in a Plan: by CuTe DSL, on the C ABI of tvm-ffi, or by nvcc, with the entry of jit/launcher/entry.cuh.
#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "cubind/driver/shared_library.h"
#include "cubind/plan/kernel.h"

namespace cubind {

using HostValue = std::variant<int64_t, double, void*>;

/// Folders of Python packages, searched for the DSL's runtime library and tvm-ffi before the loader's own path.
void set_package_dirs(std::vector<std::filesystem::path> dirs);

/// The entry of a shared library.
class HostFunction {
 public:
  /// Loads the library and its kernels, which is safe during a stream capture. Both stay for the life of the process.
  /// Throws Unsupported if a runtime library is missing. A device's context must be current.
  static const HostFunction& load(const Image& library, const std::string& name);

  /// Each throws Error with the function's own message if it fails. The first is for CuTe DSL's library.
  void call(std::span<const HostValue> values, const std::string& name) const;
  /// For a launcher. `args` is as for a kernel.
  void call(void* stream, void** args, const std::string& name) const;

 private:
  HostFunction(const Image& library, const std::string& name);

  SharedLibrary code_;
  void* launch_;
  bool has_kernels_loaded_ = false;
};

}  // namespace cubind
