// The image that the emulator runs.
#pragma once

#include "cubind/jit/source.h"
#include "cubind/plan/kernel.h"

namespace cubind {

/// The PTX of `source`, with line information that names the file and the line where the source was written. The
/// compiler is told neither, so that they stay out of the cache's key.
std::shared_ptr<const Image> image_to_emulate(std::string_view ptx, const Source& source, Arch arch);

}  // namespace cubind
