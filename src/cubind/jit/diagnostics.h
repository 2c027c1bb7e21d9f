// A compiler's log, in the user's terms.
#pragma once

#include <optional>
#include <string_view>

#include "cubind/jit/source.h"

namespace cubind {

/// What NVRTC is told that the source is called, so that no real path reaches a binary. NVRTC looks for a quoted header
/// beside the source first, so with no folder in the name, a file in the working folder would hide the one that is
/// meant.
inline constexpr std::string_view kProgramName = "/dev/null/cubind_source.cu";

/// What nvcc is told that the text after the source is called.
inline constexpr std::string_view kProbeName = "<generated>";

/// Turns places in the source into `file:line` of where it was written.
std::string localize_log(std::string_view raw_log, const Source& source);

/// The text of the CompileError for a failed compilation.
std::string explain_failure(std::string_view log, const Source& source, std::string_view kernel);

std::string explain_launcher_failure(std::string_view log, const Source& source, std::string_view launcher);

/// The line of the first error. Later ones may only follow from it.
std::string_view first_error(std::string_view log);

/// Whether NVRTC has met host code.
bool is_about_host_functions(std::string_view log);

/// Throws Unsupported if the compiler has looked in vain for a header of CUTLASS, and none is installed.
void refuse_missing_cutlass(std::string_view log, const Source& source);

/// Whether every warning and error is about the source itself, below that line.
bool reports_only_after(std::string_view log, int64_t line);

struct Spills {
  int64_t store_bytes = 0;
  int64_t load_bytes = 0;
};
std::optional<Spills> spills_in_log(std::string_view log, std::string_view symbol);

}  // namespace cubind
