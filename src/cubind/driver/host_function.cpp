#include "cubind/driver/host_function.h"

#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

#include <map>
#include <mutex>
#include <system_error>

#include "cubind/base/error.h"
#include "cubind/base/fork.h"
#include "cubind/driver/cuda_api.h"

namespace cubind {
namespace {

struct Libraries {
  std::mutex mutex;
  std::map<std::string, HostFunction> by_digest;
  ForkSafeMutex dirs_mutex;  ///< Planning takes it, which a forked child may do.
  std::vector<std::filesystem::path> package_dirs;
};

Libraries& libraries() {
  static auto* shared = new Libraries;
  return *shared;
}

std::vector<std::filesystem::path> package_dirs() {
  const std::scoped_lock lock(libraries().dirs_mutex);
  return libraries().package_dirs;
}

/// Once it is open, the loader finds it by its name for the libraries that need it.
void open_runtime(const std::filesystem::path& in_package, const std::string& name) {
  std::string why_not;
  for (const std::filesystem::path& dir : package_dirs()) {
    if (SharedLibrary::open(dir / in_package, why_not)) return;
  }
  if (SharedLibrary::open(in_package.filename(), why_not)) return;
  throw Unsupported(name, " was compiled by CuTe DSL. Running it needs libcute_dsl_runtime.so and libtvm_ffi.so, but ",
                    "not the DSL's compiler (", why_not, "); install cubind[cutedsl], or put both on LD_LIBRARY_PATH");
}

SharedLibrary open_from_memory(const Image& image, const std::string& name) {
  if (image.kind == Image::Kind::kHostLibrary) {
    open_runtime("tvm_ffi/lib/libtvm_ffi.so", name);
    open_runtime("nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so", name);
  }
  std::string_view bytes = image.bytes;
  const int file = memfd_create("cubind", MFD_CLOEXEC);
  ssize_t written = 0;
  while (!bytes.empty() && file >= 0 && (written = write(file, bytes.data(), bytes.size())) > 0) {
    bytes.remove_prefix(written);
  }
  std::string why_not = std::generic_category().message(errno);
  if (bytes.empty()) {
    // The file stays open: the loader tells libraries apart by path, so its number must never be used again.
    if (auto library = SharedLibrary::open(concat("/proc/self/fd/", file), why_not)) return *std::move(library);
  }
  if (file >= 0) close(file);
  throw Unsupported(name, ": cannot load its host code (", why_not, "); plan it again on this kind of machine");
}

void call_entry(const SharedLibrary& code, void* entry, std::span<const TVMFFIAny> args, const std::string& name) {
  TVMFFIAny result{};
  const auto function = reinterpret_cast<TVMFFISafeCallType>(entry);
  if (function(nullptr, args.data(), static_cast<int32_t>(args.size()), &result) == 0) return;
  decltype(&TVMFFIErrorMoveFromRaised) take_error = nullptr;
  decltype(&TVMFFIObjectDecRef) release = nullptr;
  code.bind(take_error, "TVMFFIErrorMoveFromRaised");
  code.bind(release, "TVMFFIObjectDecRef");
  TVMFFIObjectHandle raised = nullptr;
  take_error(&raised);
  if (raised == nullptr) throw Error(name, " failed, and gave no reason");
  const TVMFFIByteArray& text = TVMFFIErrorGetCellPtr(raised)->message;
  const std::string message(text.data, text.size);
  release(raised);
  throw Error(name, " failed: ", message);
}

}  // namespace

void set_package_dirs(std::vector<std::filesystem::path> dirs) {
  const std::scoped_lock lock(libraries().dirs_mutex);
  libraries().package_dirs = std::move(dirs);
}

HostFunction::HostFunction(const Image& library, const std::string& name)
    : code_(open_from_memory(library, name)),
      launch_(code_.address_of(library.kind == Image::Kind::kLauncher ? "cubind_launch" : "__tvm_ffi_launch")) {}

const HostFunction& HostFunction::load(const Image& library, const std::string& name) {
  const std::scoped_lock lock(libraries().mutex);
  auto found = libraries().by_digest.find(library.digest);
  if (found == libraries().by_digest.end()) {
    found = libraries().by_digest.emplace(library.digest, HostFunction(library, name)).first;
  }
  HostFunction& function = found->second;
  if (!function.has_kernels_loaded_) {
    const RelaxedCapture relaxed;
    if (library.kind == Image::Kind::kLauncher) {
      reinterpret_cast<void (*)()>(function.code_.address_of("cubind_start"))();
    } else {
      call_entry(function.code_, function.code_.address_of("__tvm_ffi_module_init"), {}, name);
    }
    function.has_kernels_loaded_ = true;
  }
  return function;
}

void HostFunction::call(std::span<const HostValue> values, const std::string& name) const {
  thread_local std::vector<TVMFFIAny> args;
  args.clear();
  for (const HostValue& value : values) {
    if (const auto* integer = std::get_if<int64_t>(&value)) {
      args.push_back({.type_index = kTVMFFIInt, .v_int64 = *integer});
    } else if (const auto* real = std::get_if<double>(&value)) {
      args.push_back({.type_index = kTVMFFIFloat, .v_float64 = *real});
    } else {
      args.push_back({.type_index = kTVMFFIOpaquePtr, .v_ptr = std::get<void*>(value)});
    }
  }
  call_entry(code_, launch_, args, name);
}

void HostFunction::call(void* stream, void** args, const std::string& name) const {
  const char* failure = reinterpret_cast<const char* (*)(void*, void**)>(launch_)(stream, args);
  if (failure != nullptr) throw Error(name, " failed: ", failure);
}

}  // namespace cubind
