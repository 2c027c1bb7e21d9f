// Stand-ins for the headers of C and C++ that kernels include, which NVRTC lacks. Most forward to libcu++.
#pragma once

#include <string_view>

#include "cubind/jit/embedded.h"

namespace cubind {

/// Null if there is none of that name.
const EmbeddedFile* standard_header(std::string_view name);

}  // namespace cubind
