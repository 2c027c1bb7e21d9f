// Processes that fork, exit or are killed in the middle of their work.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <future>
#include <latch>
#include <thread>

#include "cubind/base/files.h"
#include "cubind/base/fork.h"
#include "cubind/base/parallel.h"
#include "cubind/dispatch/tunings.h"
#include "cubind/jit/cache.h"
#include "cubind/runtime/device_array.h"
#include "cubind/runtime/executable.h"
#include "fixtures.h"
#include "processes.h"
#include "stand_in/faults.h"
#include "stand_in/stand_in.h"
#include "stand_in/state.h"

namespace {
thread_local std::function<void()> before_mkdtemp;
}  // namespace

/// Lets a test stop a thread that has begun to precompile, where it holds a lock but delays no fork.
extern "C" char* mkdtemp(char* name) noexcept {
  if (before_mkdtemp) before_mkdtemp();
  return reinterpret_cast<decltype(&mkdtemp)>(dlsym(RTLD_NEXT, "mkdtemp"))(name);
}

namespace cubind {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

void wait_for_compilations(int64_t count) {
  while (stand_in::call_count("nvrtcCompileProgram") < count) std::this_thread::sleep_for(1ms);
}

/// A thread that does some work and then lives on. One that ended before a fork would be a leak in the child.
class Bystander {
 public:
  explicit Bystander(const std::function<void()>& work)
      : thread_([this, work] {
          work();
          dismissed_.wait();
        }) {}
  ~Bystander() { dismissed_.count_down(); }

 private:
  std::latch dismissed_{1};
  std::jthread thread_;
};

TEST(Fork, WaitsForALockThatAnotherThreadHolds) {
  ForkSafeMutex mutex;
  bool is_whole = false;
  std::latch locked(1);
  const Bystander holder([&] {
    const std::scoped_lock lock(mutex);
    locked.count_down();
    std::this_thread::sleep_for(20ms);
    is_whole = true;
  });
  locked.wait();
  const auto child = [&] {
    const std::scoped_lock lock(mutex);
    EXPECT_TRUE(is_whole);
  };
  EXPECT_EQ(in_fork(child), 0);
}

TEST(Fork, AChildMakesWhatAnotherThreadHadPromised) {
  const ScopedVariable cold_cache("CUBIND_CACHE_DIR", fresh_folder());
  std::latch begun(1);
  std::latch forked(1);
  const std::jthread maker([&] {
    cached("promised", [&] {
      begun.count_down();
      forked.wait();
      return NvrtcOutput{.ptx = "parent"};
    });
  });
  begun.wait();
  const auto make = [] { return NvrtcOutput{.ptx = "child"}; };
  EXPECT_EQ(in_fork([&] { EXPECT_EQ(cached("promised", make)->ptx, "child"); }), 0);
  forked.count_down();
}

TEST(Fork, WaitsForACompilation) {
  if (!is_new_process()) return;
  const Bystander compiler([] { kernel_taking("int"); });
  wait_for_compilations(1);
  // The compiler's thread runs on, so this child must not allocate.
  EXPECT_EQ(in_fork([] { _exit(stand_in::state().programs); }), 0);
}

TEST(Fork, AChildCompilesWhatAnotherThreadWasPrecompiling) {
  if (!is_new_process()) return;
  const fs::path headers = fresh_folder();
  fs::create_directory(headers / "cutlass");
  write_file(headers / "cutlass" / "cutlass.h", "");
  const Module module(
      Source{.text = "#include <cutlass/cutlass.h>\n__global__ void run(int) {}", .include_dirs = {headers}});
  const auto compile = [&] { EXPECT_EQ(module.compile("run", kSm90).kernel().parameters.size(), 1); };
  std::promise<void> begun;
  const std::future<void> has_begun = begun.get_future();
  std::latch forked(1);
  const std::jthread compiler([&] {
    kernel_taking("int");
    before_mkdtemp = [&] {
      begun.set_value();
      forked.wait();
    };
    compile();
  });
  EXPECT_EQ(has_begun.wait_for(120s), std::future_status::ready) << "no folder was made for the precompiled header";
  EXPECT_EQ(in_fork(compile), 0);
  forked.count_down();
}

// ThreadSanitizer allows no new thread in the child of a process that has several.
#ifndef CUBIND_THREAD_SANITIZER
TEST(Fork, AChildHasAPoolOfItsOwn) {
  const auto add_up = [] {
    std::atomic<int64_t> sum = 0;
    parallel_for(100, [&](int64_t index) { sum += index; });
    EXPECT_EQ(sum, 4950);
  };
  add_up();
  EXPECT_EQ(in_fork(add_up), 0);
}
#endif

TEST(Fork, AChildIsToldWhyItHasNoGpu) {
  Plan plan("demo");
  plan.launch({.kernel = fresh_kernel()});
  const Executable executable(plan);
  std::optional<DeviceArray> array(Spec{{4}});
  std::optional<DeviceScope> scope(0);
  executable.launch(0, nullptr, {});
  const auto child = [&] {
    const int64_t calls = stand_in::call_count();
    array.reset();
    scope.reset();
    EXPECT_TRUE(throws<Unsupported>("spawn", [&] { executable.launch(0, nullptr, {}); }));
    EXPECT_TRUE(throws<Unsupported>("spawn", [&] { Executable(plan).prepare(0); }));
    EXPECT_TRUE(throws<Unsupported>("spawn", [] { DeviceArray({{4}}); }));
    EXPECT_NE(why_no_gpu(), std::nullopt);
    EXPECT_EQ(stand_in::call_count(), calls);
  };
  EXPECT_EQ(in_fork(child), 0);
  EXPECT_TRUE(executable.launch(0, nullptr, {}));
}

TEST(Fork, TheDriversOwnRefusalOfAChildIsExplained) {
  if (!is_new_process()) return;
  stand_in::fail_next("cuInit", CUDA_ERROR_NOT_INITIALIZED);
  EXPECT_TRUE(throws<Unsupported>("spawn", device_count));
}

TEST(Exit, WaitsForACompilationAndStartsNoOther) {
  if (!is_new_process()) return;
  std::function<void()> wait;
  const auto child = [&] {
    // It runs after NVRTC's destructors, and gives the thread time to trip over them.
    std::atexit([] {
      const int64_t compilations = stand_in::call_count("nvrtcCreateProgram");
      std::this_thread::sleep_for(50ms);
      const bool is_idle = std::string_view(stand_in_holdings()).find("0 programs") != std::string_view::npos;
      _exit(is_idle && stand_in::call_count("nvrtcCreateProgram") == compilations ? 0 : 1);
    });
    std::thread([] {
      for (int count = 0;; ++count) kernel_taking("int", concat("// ", count));
    }).detach();
    wait();
    std::exit(0);
  };
  wait = [] { wait_for_compilations(1); };
  EXPECT_EQ(in_fork(child), 0);
  wait = [] {
    while (stand_in::call_count("nvrtcVersion") == 0) std::this_thread::sleep_for(1ms);
  };
  EXPECT_EQ(in_fork(child), 0) << "while NVRTC is being opened";
}

/// A write that passes a few bytes ends the process, or with SIG_IGN fails as on a full disk.
void limit_files(sighandler_t on_signal) {
  const rlimit tiny = {.rlim_cur = 20, .rlim_max = 20};
  const rlimit none = {};
  std::signal(SIGXFSZ, on_signal);
  setrlimit(RLIMIT_CORE, &none);
  setrlimit(RLIMIT_FSIZE, &tiny);
}

bool is_killed_writing(const std::function<void()>& write) {
  const int status = in_fork([&] {
    limit_files(SIG_DFL);
    write();
  });
  return WIFSIGNALED(status) && WTERMSIG(status) == SIGXFSZ;
}

std::vector<fs::path> left_aside(const fs::path& folder) {
  std::vector<fs::path> files;
  for (const auto& file : fs::recursive_directory_iterator(folder)) {
    if (file.path().extension() == ".tmp") files.push_back(file);
  }
  return files;
}

void age(const fs::path& file) { fs::last_write_time(file, fs::last_write_time(file) - 2h); }

TEST(KilledWriter, LeavesNoEntryAndALaterProcessCleansUp) {
  const fs::path folder = fresh_folder();
  const ScopedVariable setting("CUBIND_CACHE_DIR", folder);
  const auto ask = [](const char* ptx) {
    return cached(std::string(32, 'k'), [&] { return NvrtcOutput{.ptx = ptx}; })->ptx;
  };
  ASSERT_TRUE(is_killed_writing([&] { ask("first"); }));
  age(left_aside(folder).at(0));
  EXPECT_EQ(ask("second"), "second");
  EXPECT_TRUE(left_aside(folder).empty());
}

TEST(KilledWriter, OrAFullDiskLeavesATableAsItWas) {
  const PlanSettings settings{.tuning_dir = fresh_folder()};
  const fs::path& folder = *settings.tuning_dir;
  const auto save = [&](const char* problem) {
    save_tunings({.card = "card", .arch = kSm90, .entries = {{{problem, "tuned"}, Tuning{}}}}, settings, true);
  };
  const auto entries = [&] { return TuningTable::read(folder / "card.json").entries.size(); };
  save("a");
  const auto on_a_full_disk = [&] {
    limit_files(SIG_IGN);
    EXPECT_TRUE(throws<Error>("card.json: File too large", [&] { save("b"); }));
  };
  EXPECT_EQ(in_fork(on_a_full_disk), 0);
  EXPECT_TRUE(left_aside(folder).empty());
  ASSERT_TRUE(is_killed_writing([&] { save("c"); }));
  EXPECT_EQ(entries(), 1);

  save("d");
  ASSERT_EQ(left_aside(folder).size(), 1) << "its writer could still be alive";
  write_file(folder / "notes.old.tmp", "");
  for (const fs::path& file : left_aside(folder)) age(file);
  save("e");
  EXPECT_EQ(entries(), 3);
  EXPECT_EQ(left_aside(folder), std::vector{folder / "notes.old.tmp"});
}

}  // namespace
}  // namespace cubind
