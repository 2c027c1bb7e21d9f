// Files that the build puts inside the library: device headers, the portable kernels' images and tuning tables.
#pragma once

#include <span>
#include <string_view>

namespace cubind {

/// A NUL follows both strings.
struct EmbeddedFile {
  std::string_view name;
  std::string_view bytes;
};

/// Named as they are included: "cubind/formats/fp8.cuh".
std::span<const EmbeddedFile> embedded_headers();

/// Named by op folder and target: "mxfp8/sm_90.cubin", "mxfp8/sm_80.ptx".
std::span<const EmbeddedFile> embedded_images();

/// What each folder of those images is compiled from: "mxfp8.cu".
std::span<const EmbeddedFile> embedded_portable_sources();

/// The shipped tuning tables, named by architecture: "sm_90a.json".
std::span<const EmbeddedFile> embedded_tunings();

}  // namespace cubind
