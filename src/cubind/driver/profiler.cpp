#include "cubind/driver/profiler.h"

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>

namespace cubind {
namespace {

/// Null with no profiler. NVTX looks for one only at its first call, so the answer holds for good.
nvtxDomainHandle_t domain() {
  static auto* const handle = nvtxDomainCreateA("cubind");
  return handle;
}

}  // namespace

bool has_nvtx() { return true; }

ProfilerRange::ProfilerRange(const std::string& name) {
  if (domain() == nullptr) return;
  const nvtxEventAttributes_t range = {.version = NVTX_VERSION,
                                       .size = sizeof(range),
                                       .messageType = NVTX_MESSAGE_TYPE_ASCII,
                                       .message = {.ascii = name.c_str()}};
  nvtxDomainRangePushEx(domain(), &range);
}

ProfilerRange::~ProfilerRange() {
  if (domain() != nullptr) nvtxDomainRangePop(domain());
}

}  // namespace cubind

#else

bool cubind::has_nvtx() { return false; }
cubind::ProfilerRange::ProfilerRange(const std::string& /*name*/) {}
cubind::ProfilerRange::~ProfilerRange() = default;

#endif
