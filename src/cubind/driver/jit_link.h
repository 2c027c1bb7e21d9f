// nvJitLink, opened on first use. It shows what PTX becomes; no launch needs it.
#pragma once

#include <string>

#include "cubind/base/arch.h"

namespace cubind {

/// Tells releases apart, for a cache key. Throws Unsupported, and names the package to install, if nvJitLink is absent.
std::string jit_link_identity();

struct AssembledPtx {
  std::string cubin;
  std::string log;
};

/// Throws CompileError for a fault in the text.
AssembledPtx assemble_ptx(const std::string& ptx, Arch arch);

}  // namespace cubind
