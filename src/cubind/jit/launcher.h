// A host function of a source, which nvcc builds into a library that a Plan can call.
#pragma once

#include "cubind/jit/source.h"
#include "cubind/plan/kernel.h"

namespace cubind {

/// Its parameters are those that the function declares, but for streams. Throws CompileError for a fault in the source,
/// and Unsupported without nvcc.
Kernel compile_launcher(const Source& source, const std::string& name, Arch arch);

/// Whether this is a launcher's library with a call that waits for the GPU or allocates, which no graph can hold.
bool may_wait(const Image& library);

}  // namespace cubind
