#include "cubind/driver/shared_library.h"

#include <dlfcn.h>

#include "cubind/base/error.h"

namespace cubind {

std::optional<SharedLibrary> SharedLibrary::open(const std::string& name, std::string& why_not) {
  if (void* handle = dlopen(name.c_str(), RTLD_LAZY | RTLD_LOCAL)) return SharedLibrary(handle, name);
  const char* reason = dlerror();
  why_not = reason != nullptr ? reason : "cannot open " + name;
  return std::nullopt;
}

void* SharedLibrary::address_of(const char* symbol) const {
  if (void* address = dlsym(handle_, symbol)) return address;
  throw Unsupported(name_, " has no ", symbol, "; cubind needs CUDA 13");
}

std::string SharedLibrary::file_of(const char* symbol) const {
  Dl_info info{};
  return dladdr(address_of(symbol), &info) != 0 ? info.dli_fname : name_;
}

}  // namespace cubind
