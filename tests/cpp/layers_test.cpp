// The rules of the source tree's layout.
#include <algorithm>

#include "cubind/base/files.h"
#include "fixtures.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 12> kLayers = {"base",    "device",   "plan",    "driver", "jit",   "emulator",
                                                      "runtime", "dispatch", "formats", "ops",    "tools", "frontends"};

struct Line {
  std::string file;  ///< As it is included, without "cubind/".
  std::string text;
};

std::vector<Line> lines_with(std::string_view part) {
  const fs::path root = CUBIND_SOURCE_DIR "/src/cubind";
  std::vector<Line> lines;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (!entry.is_regular_file()) continue;
    std::istringstream text(read_file(entry.path(), kMaxSourceBytes));
    for (std::string line; std::getline(text, line);) {
      const bool wanted = line.find(part) != std::string::npos && !trim(line).starts_with("//");
      if (wanted) lines.push_back({entry.path().lexically_relative(root), line});
    }
  }
  EXPECT_FALSE(lines.empty()) << part;
  return lines;
}

std::string folder_of(const fs::path& file, int depth = 0) { return *std::next(file.begin(), depth); }

size_t layer_of(const fs::path& file) { return std::ranges::find(kLayers, folder_of(file)) - kLayers.begin(); }

/// The folder below an op family's, such as "paged" or "shared". Empty for a file at the top of the family.
std::string part_of(const fs::path& file) {
  return std::distance(file.begin(), file.end()) > 3 ? folder_of(file, 2) : "";
}

TEST(Layers, EachIncludesOnlyThoseBeforeItAndNoOpIncludesASibling) {
  constexpr std::string_view kStart = "#include \"cubind/";
  for (const auto& [file, text] : lines_with(kStart)) {
    // A header beside the layers gathers them for users.
    if (!text.starts_with(kStart) || file.find('/') == std::string::npos) continue;
    const std::string included = text.substr(kStart.size());
    EXPECT_LT(layer_of(file), kLayers.size()) << file;
    EXPECT_LE(layer_of(included), layer_of(file)) << file << ": " << text;
    if (folder_of(file) != "ops" || folder_of(included) != "ops") continue;
    EXPECT_EQ(folder_of(file, 1), folder_of(included, 1)) << file << ": " << text;
    const std::string own = part_of(file);
    const std::string other = part_of(included);
    EXPECT_TRUE(other == own || other == "shared" || (other.empty() && own != "shared")) << file << ": " << text;
  }
}

TEST(Layers, EachOutsideInterfaceHasOneHome) {
  const std::vector<std::pair<std::string_view, std::string_view>> homes = {{"<cuda.h>", "driver/"},
                                                                            {"__builtin_cpu_supports", "base/isa."},
                                                                            {"gnu::target", "base/isa."},
                                                                            {"<nvrtc.h>", "driver/"},
                                                                            {"driver/cuda_api.h", "driver/"},
                                                                            {"::getenv(", "base/settings."},
                                                                            {"<nanobind/", "frontends/python/"},
                                                                            {"\"xla/ffi/", "frontends/xla/"}};
  for (const auto& [part, home] : homes) {
    for (const auto& [file, text] : lines_with(part)) EXPECT_TRUE(file.starts_with(home)) << file << ": " << text;
  }
}

}  // namespace
}  // namespace cubind
