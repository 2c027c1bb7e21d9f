// What many threads may do at once, chiefly for ThreadSanitizer to watch.
#include <algorithm>
#include <latch>
#include <thread>

#include "../fuzz/sample_calls.h"
#include "cubind/base/files.h"
#include "cubind/dispatch/dispatch.h"
#include "cubind/jit/cache.h"
#include "cubind/runtime/device_array.h"
#include "cubind/runtime/executable.h"
#include "fixtures.h"
#include "stand_in/stand_in.h"

namespace cubind {
namespace {

constexpr int kRacers = 4;

void race(const std::function<void(int)>& body) {
  std::latch start(kRacers);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < kRacers; ++thread) {
    threads.emplace_back([&, thread] {
      start.arrive_and_wait();
      EXPECT_NO_THROW(body(thread));
    });
  }
}

TEST(Threads, EveryCpuBackendWritesTheSameBytesOverAnyGarbage) {
  for (const Call& call : fuzz::sample_calls()) {
    std::array<std::vector<std::string>, kRacers> outputs;
    race([&](int thread) { outputs[thread] = fuzz::outputs_on_cpu(call, 85 * thread); });
    EXPECT_EQ(std::ranges::count(outputs, outputs[0]), kRacers) << call.describe();
  }
}

TEST(Threads, PlanAndLaunchALibraryOpWithArraysOfTheirOwn) {
  stand_in::take_work();
  race([](int thread) {
    const int device = thread % 2;
    const Call call{.op = "mxfp8.quantize", .inputs = {{"x", {{32 + thread, 64}}}}, .backend = "portable"};
    const Executable executable(Plan::deserialize(plan_call(call).plan->serialize()));
    std::vector<DeviceArray> arrays;
    for (const Buffer& buffer : executable.plan().buffers()) arrays.emplace_back(buffer, device);
    executable.launch(device, nullptr, std::vector<Tensor>(arrays.begin(), arrays.end()));
  });
  EXPECT_EQ(std::ranges::count(stand_in::take_work(), "launch", &stand_in::Work::kind), kRacers);
}

TEST(Threads, CompileDifferentKernelsWhileTheCacheEvicts) {
  const ScopedVariable folder("CUBIND_CACHE_DIR", fresh_folder());
  const ScopedVariable limit("CUBIND_CACHE_LIMIT", "10KB");
  race([](int thread) {
    for (const int bytes : {1, 2 + thread}) {
      EXPECT_EQ(kernel_taking("Bytes", concat("struct Bytes { char all[", bytes, "]; };")).parameters.at(0).size_bytes,
                bytes);
      clear_memory_cache();
    }
  });
}

TEST(Threads, ReadAWholeFileWhileOthersReplaceIt) {
  const std::filesystem::path path = fresh_folder() / "file";
  race([&](int thread) {
    for (int round = 0; round < 1000; ++round) {
      write_file(path, std::string(thread, '-') + ".");
      const std::string text = read_file(path, kRacers);
      ASSERT_TRUE(text.ends_with('.')) << text;
    }
  });
}

TEST(Threads, SaveTuningsAndEachReadsItsOwnAtOnce) {
  const PlanSettings settings{.tuning_dir = fresh_folder()};
  const DeviceInfo gpu = DeviceInfo::typical(kSm90);
  constexpr int kSaves = 5;
  race([&](int thread) {
    for (int64_t save = 0; save < kSaves; ++save) {
      const std::string problem = concat("problem ", thread, " ", save);
      const KnobValues config = {{"tile", save}};
      save_tunings({gpu.name, gpu.arch, {{{problem, "tuned"}, {config}}}}, settings, false);
      const ConfigRequest request{
          .problem = problem, .backend = "tuned", .why_not = [](auto&) { return std::nullopt; }};
      EXPECT_EQ(choose_config(request, settings, gpu).config, config);
    }
  });
  EXPECT_EQ(TuningTable::read(user_table_path(settings, gpu.name)).entries.size(), kRacers * kSaves);
}

}  // namespace
}  // namespace cubind
