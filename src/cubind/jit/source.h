// CUDA C++ text, and how to compile it.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

namespace cubind {

inline constexpr size_t kMaxSourceBytes = size_t{64} << 20;

struct Source {
  std::string text;
  /// Where the text was written, for messages. Neither reaches the binary or its cache key.
  std::string file = "<source>";
  int first_line = 1;
  std::vector<std::filesystem::path> include_dirs;
  std::map<std::string, std::string> defines;
  std::vector<std::string> options;  ///< For NVRTC, or for nvcc if the source needs that.
};

}  // namespace cubind
