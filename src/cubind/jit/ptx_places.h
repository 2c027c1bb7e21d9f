// The source and the image of a kernel that the emulator is to run.
#pragma once

#include "cubind/jit/source.h"
#include "cubind/plan/kernel.h"

namespace cubind {

/// With the macro CUBIND_EMULATED, whichever compiler takes it.
Source source_to_emulate(Source source);

/// The PTX of `source`, with line information that names the file and the line where the source was written. The
/// compiler is told neither, so that they stay out of the cache's key.
std::shared_ptr<const Image> image_to_emulate(std::string_view ptx, const Source& source, Arch arch);

}  // namespace cubind
