#include "cubind/jit/disassembler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/driver/toolkit.h"
#include "cubind/plan/kernel.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::error_code ignored;
    std::string name = fs::temp_directory_path(ignored) / "cubind-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw Error("cannot make a temporary folder; set TMPDIR to one that exists");
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path operator/(std::string_view name) const { return path_ / name; }

 private:
  fs::path path_;
};

/// Runs with no shell, and with both output streams in `listing`. True if it succeeded.
bool run_nvdisasm(std::string program, std::string input, const fs::path& listing) {
  std::string code_only = "--print-code";
  const std::array<char*, 4> arguments = {program.data(), code_only.data(), input.data(), nullptr};
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, listing.c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int failure = posix_spawn(&child, program.c_str(), &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw Error("cannot run ", program, ": ", std::generic_category().message(failure));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status == 0;
}

}  // namespace

std::string disassemble(std::string_view cubin, std::string_view symbol) {
  const auto program = find_toolkit_program("nvdisasm");
  if (!program) throw Unsupported("SASS needs nvdisasm, which was not found; install the package nvidia-cuda-nvdisasm");
  const TemporaryFolder folder;
  write_file(folder / "kernel.cubin", cubin);
  const bool succeeded = run_nvdisasm(*program, folder / "kernel.cubin", folder / "kernel.sass");
  std::string listing = read_file(folder / "kernel.sass", 16 * kMaxImageBytes);
  if (!succeeded) throw Error(program->string(), " failed: ", trim(listing), "; upgrade nvidia-cuda-nvdisasm");
  constexpr std::string_view kRule = "//--------------------- ";
  const size_t start = listing.find(concat(kRule, ".text.", symbol, " "));
  if (start == std::string::npos) return listing;
  return listing.substr(start, listing.find(kRule, start + 1) - start);
}

}  // namespace cubind
