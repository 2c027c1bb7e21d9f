// Precompiled headers, which save the seconds that NVRTC takes to read CuTe.
//
// Such a file is an image of NVRTC's heap, valid only at that heap's address, so it cannot serve another process. It is
// kept as an open file with no name: nothing else can damage it, and it goes when the process does.
#pragma once

#include "cubind/jit/includes.h"

namespace cubind {

/// Gives what `run_nvrtc` does. Inputs share the work on their headers if they agree in the directives at their start,
/// the options and the included files. Any trouble with that only costs time.
NvrtcOutput run_nvrtc_precompiled(const NvrtcInput& input, const Source& source, const Includes& includes);

}  // namespace cubind
