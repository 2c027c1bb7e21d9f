#include "cubind/driver/compiler_use.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <thread>

#include "cubind/base/error.h"

namespace cubind {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kLongestExit{5};

std::atomic<int> users = 0;
std::atomic<bool> exiting = false;
std::atomic<Clock::time_point> exit_deadline = Clock::time_point::max();
thread_local bool is_user = false;
thread_local bool is_exiting_thread = false;

void pause_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(1)); }

void before_exit() {
  is_exiting_thread = true;
  if (exiting.exchange(true)) return;
  while (users > (is_user ? 1 : 0)) pause_briefly();
  exit_deadline = Clock::now() + kLongestExit;
}

// The compilers register their destructors while they run, so these would come before any handler of ours. Only the
// destructors of the exiting thread's own variables come earlier still.
struct MainThreadWatch {
  MainThreadWatch() = default;
  MainThreadWatch(const MainThreadWatch&) = delete;
  MainThreadWatch& operator=(const MainThreadWatch&) = delete;
  ~MainThreadWatch() { before_exit(); }
};

bool watch_main_thread() noexcept {
  if (syscall(SYS_gettid) != getpid()) return false;  // glibc has gettid only from 2.30.
  thread_local const MainThreadWatch watch;
  return true;
}

[[maybe_unused]] const bool is_watched = watch_main_thread();

}  // namespace

CompilerUse::CompilerUse() : fork_delay_(std::in_place) {
  ++users;
  if (exiting && !is_exiting_thread) {
    --users;
    fork_delay_.reset();
    while (Clock::now() < exit_deadline.load()) pause_briefly();
    throw Error("cannot compile, since the process is exiting; join this thread before main returns");
  }
  is_user = true;
}

CompilerUse::~CompilerUse() {
  // For an exit that the watch does not see: it comes before the destructors that the compiler has registered so far.
  static_cast<void>(std::atexit(before_exit));
  is_user = false;
  --users;
}

}  // namespace cubind
