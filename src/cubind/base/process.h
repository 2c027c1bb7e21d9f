// Running another program, in a folder of its own.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace cubind {

struct ProgramOutput {
  bool succeeded = false;
  std::string text;  ///< Both of its output streams.
};

/// A new folder under TMPDIR, which is removed with all that it holds.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  [[nodiscard]] std::filesystem::path operator/(const std::filesystem::path& name) const { return path_ / name; }

  /// Runs with no shell, with this as its working folder and its TMPDIR, and waits.
  [[nodiscard]] ProgramOutput run(const std::filesystem::path& program, std::vector<std::string> arguments) const;

 private:
  std::filesystem::path path_;
};

}  // namespace cubind
