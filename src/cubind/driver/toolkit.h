// Where NVRTC, CUDA's headers and its programs are.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace cubind {

/// Gives the paths of one part: "nvrtc" or "nvJitLink" (libraries), "include" or "cutlass" (folders), or a program's
/// name.
using ToolkitLocator = std::vector<std::filesystem::path> (*)(const std::string& part);

/// A front end's way to find parts, such as in Python's packages. It is asked before any toolkit is looked for.
void set_toolkit_locator(ToolkitLocator locator);

/// What to pass to dlopen, best first.
std::vector<std::string> nvrtc_candidates();
std::vector<std::string> jit_link_candidates();

/// The folders of CUDA's and CCCL's headers. Empty if none is installed.
std::vector<std::filesystem::path> toolkit_include_dirs();

/// Whether this is the include folder of a CUTLASS.
bool has_cutlass(const std::filesystem::path& dir);

/// The folder of CuTe's and CUTLASS's headers. Throws InvalidArgument if CUBIND_CUTLASS_PATH has none.
std::optional<std::filesystem::path> cutlass_include_dir();

std::optional<std::filesystem::path> find_toolkit_program(const std::string& name);

}  // namespace cubind
