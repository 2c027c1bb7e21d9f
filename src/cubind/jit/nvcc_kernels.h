// One kernel of a source that has host code, compiled by nvcc to what NVRTC would give.
#pragma once

#include "cubind/jit/compiler.h"

namespace cubind {

/// As `compile_source`. `nvrtc_log` says why NVRTC has failed.
std::shared_ptr<const NvrtcOutput> compile_with_nvcc(const Source& source, const std::string& kernel, Arch arch,
                                                     CompilerProduct product, std::string_view nvrtc_log);

/// PTX for layouts.h, of a function type that `prelude` may help to name. Empty if it does not compile that way.
std::shared_ptr<const NvrtcOutput> layouts_from_nvcc(const Source& source, std::string_view prelude,
                                                     std::string_view type, Arch arch);

}  // namespace cubind
