#include "cubind/driver/cuda_api.h"

#include "cubind/base/error.h"
#include "cubind/driver/device.h"
#include "cubind/driver/shared_library.h"

#define CUBIND_QUOTE(name) #name

namespace cubind {
namespace {

constexpr const char* kDriverFile = "libcuda.so.1";
constexpr int kOldestDriver = 13000;

std::string describe(const CudaApi& api, CUresult result) {
  const char* name = nullptr;
  const char* text = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &text);
  if (name == nullptr || text == nullptr) return concat("CUDA error ", static_cast<int>(result));
  return concat(name, " (", text, ")");
}

CudaApi open_driver() {
  std::string why_not;
  const auto library = SharedLibrary::open(kDriverFile, why_not);
  if (!library) throw Unsupported("no NVIDIA driver is installed (", why_not, ")");
  CudaApi api;
  // The version comes first, since an old driver also lacks some of the other symbols.
  if (const int version = driver_version(); version != 0 && version < kOldestDriver) {
    throw Unsupported("the NVIDIA driver serves CUDA ", version / 1000, ".", version % 1000 / 10,
                      ", and cubind needs CUDA 13; install driver 580 or later");
  }
#define CUBIND_BIND(name) library->bind(api.name, CUBIND_QUOTE(name));
  CUBIND_DRIVER_FUNCTIONS(CUBIND_BIND)
#undef CUBIND_BIND
  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    throw Unsupported("the NVIDIA driver does not start: ", describe(api, result));
  }
  return api;
}

}  // namespace

int driver_version() {
  std::string why_not;
  const auto library = SharedLibrary::open(kDriverFile, why_not);
  if (!library) return 0;
  decltype(&cuDriverGetVersion) get_version = nullptr;
  library->bind(get_version, "cuDriverGetVersion");
  int version = 0;
  return get_version(&version) == CUDA_SUCCESS ? version : 0;
}

const CudaApi& cuda() {
  static const CudaApi api = open_driver();
  return api;
}

void throw_cuda_error(CUresult result, std::string_view action, std::string_view subject) {
  std::string_view way_out;
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) way_out = "; the PTX is newer than the driver, so pass a cubin";
  if (result == CUDA_ERROR_ILLEGAL_ADDRESS || result == CUDA_ERROR_MISALIGNED_ADDRESS ||
      result == CUDA_ERROR_ILLEGAL_INSTRUCTION || result == CUDA_ERROR_LAUNCH_FAILED) {
    way_out = "; an earlier kernel faulted, which compute-sanitizer will name";
  }
  throw Error("cannot ", action, subject.empty() ? "" : " ", subject, ": ", describe(cuda(), result), way_out);
}

}  // namespace cubind
