// Compiles one kernel of a source, through the cache.
#pragma once

#include <memory>

#include "cubind/base/arch.h"
#include "cubind/driver/nvrtc.h"
#include "cubind/jit/source.h"

namespace cubind {

enum class CompilerProduct : uint8_t {
  kCubin,
  kPtx,  ///< With no machine code.
  kLtoIr,
  kLayouts,  ///< PTX for layouts.h, with no machine code. It is empty if the source does not compile that way.
};

/// With NVRTC, or with nvcc if the source needs that. The lowered names start with the kernel's symbol and its
/// signature probe's. Throws CompileError for a fault in the source, and Unsupported if the compiler is absent.
std::shared_ptr<const NvrtcOutput> compile_source(const Source& source, const std::string& kernel, Arch arch,
                                                  CompilerProduct product);

void check_function_name(const std::string& name);

/// Refuses what could not be compiled safely, and normalizes the text.
Source checked_source(Source source);

}  // namespace cubind
