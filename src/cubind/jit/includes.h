// Finds what a source includes, for its cache key. NVRTC cannot list that, so the text is scanned. Conditions are
// ignored, which can only add files.
#pragma once

#include "cubind/driver/nvrtc.h"
#include "cubind/jit/source.h"

namespace cubind {

inline constexpr size_t kMaxIncludedFiles = 20000;

struct Includes {
  /// Covers the names as written and the contents of the files, and no absolute path.
  std::string digest;
  /// False if a macro names a file outside CUDA's headers. The binary must not be cached then.
  bool complete = true;
  /// The files that were reached in the source's own folders.
  std::vector<std::filesystem::path> own_files;
  /// The embedded headers that were reached.
  std::vector<NamedText> embedded;
  /// Whether one of those stands in for a header of C or C++.
  bool has_standard_headers = false;
  /// Whether the source or a header of its own names cuda.h.
  bool has_driver_header = false;
  /// Text to give NVRTC in place of files, by name as included. It cannot read a byte order mark, or lines that end in
  /// CR.
  std::map<std::string, std::string> recoded;
  /// The source's own folders, then CUTLASS's and CUDA's if anything was looked for there.
  std::vector<std::filesystem::path> search_dirs;
  enum class Cutlass : uint8_t { kUnused, kMissing, kFound };
  Cutlass cutlass = Cutlass::kUnused;
};

Includes scan_includes(const Source& source);

}  // namespace cubind
