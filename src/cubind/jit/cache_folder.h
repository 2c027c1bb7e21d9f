// The files of the disk cache: one for each entry, under `kernels/`. A file's time is that of its last use.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "cubind/driver/nvrtc.h"

namespace cubind {

struct CacheFile {
  std::filesystem::path path;
  int64_t bytes = 0;
  std::chrono::seconds last_used{};  ///< Since the epoch.
  /// Why this user's processes pass over it, as far as that shows without reading it. Empty if they do not.
  std::string why_ignored;
};

struct CacheContents {
  std::string kernel;
  std::string arch;
  std::string why_ignored;
};

struct PruneRule {
  std::optional<int64_t> keep_bytes;  ///< The least recently used go first.
  std::optional<std::chrono::seconds> unused_for;
};

class CacheFolder {
 public:
  explicit CacheFolder(const std::filesystem::path& root) : kernels_(root / "kernels") {}

  /// Nothing if the entry is absent, damaged or not to be trusted.
  [[nodiscard]] std::optional<NvrtcOutput> load(const std::string& key) const;
  /// Makes room if the folder passes the limit. It gives up in silence on a folder that cannot be written.
  void store(const std::string& key, const NvrtcOutput& output, std::optional<int64_t> limit_bytes) const;

  /// The most recently used first. Throws Error if the folder exists and cannot be read.
  [[nodiscard]] std::vector<CacheFile> files() const;
  [[nodiscard]] static CacheContents contents(const CacheFile& file);

  /// The files that a rule gives up.
  [[nodiscard]] std::vector<CacheFile> surplus(const PruneRule& rule) const;
  /// Also removes what killed writers left. If a file cannot be removed, it throws Error after the rest.
  void remove(const std::vector<CacheFile>& files) const;

 private:
  void enforce(int64_t limit_bytes, int64_t added_bytes) const;

  std::filesystem::path kernels_;
};

}  // namespace cubind
