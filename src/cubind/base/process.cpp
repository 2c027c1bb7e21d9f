#include "cubind/base/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/settings.h"

namespace cubind {

TemporaryFolder::TemporaryFolder() {
  std::string name = std::filesystem::absolute(temporary_dir_setting()) / "cubind-XXXXXX";
  if (mkdtemp(name.data()) == nullptr) throw Error("cannot make a temporary folder; set TMPDIR to one that exists");
  path_ = name;
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

ProgramOutput TemporaryFolder::run(const std::filesystem::path& program, std::vector<std::string> arguments) const {
  constexpr size_t kMaxOutputBytes = size_t{4} << 30;
  arguments.insert(arguments.begin(), {"/usr/bin/env", "-C", path_, "TMPDIR=.", std::filesystem::absolute(program)});
  std::vector<char*> pointers(arguments.size() + 1);
  for (size_t at = 0; at < arguments.size(); ++at) pointers[at] = arguments[at].data();
  const std::filesystem::path output = path_ / "output.txt";
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDOUT_FILENO, output.c_str(), O_WRONLY | O_CREAT | O_TRUNC, 0600);
  posix_spawn_file_actions_adddup2(&actions, STDOUT_FILENO, STDERR_FILENO);
  pid_t child = 0;
  const int failure = posix_spawn(&child, pointers.front(), &actions, nullptr, pointers.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  if (failure != 0) throw Error("cannot run ", program.string(), ": ", std::generic_category().message(failure));
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return {.succeeded = status == 0, .text = read_file(output, kMaxOutputBytes)};
}

}  // namespace cubind
