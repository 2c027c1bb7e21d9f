// The rules of stream capture: first that the stand-in enforces them, then that cubind keeps them.
#include <thread>

#include "cubind/jit/cache.h"
#include "cubind/runtime/executable.h"
#include "fixtures.h"
#include "stand_in/stand_in.h"

namespace cubind {
namespace {

CUstream_st* const captured_stream = reinterpret_cast<CUstream>(77);

/// What ending the capture gives.
CUresult capture(CUstreamCaptureMode mode, const std::function<void()>& body) {
  const DeviceScope scope(0);
  EXPECT_EQ(cuStreamBeginCapture(captured_stream, mode), CUDA_SUCCESS);
  EXPECT_NO_THROW(body());
  CUgraph graph = nullptr;
  return cuStreamEndCapture(captured_stream, &graph);
}

std::unique_ptr<Executable> cold_executable(Kernel kernel) {
  Plan plan("cold");
  plan.launch({.kernel = std::move(kernel), .smem_bytes = 90 * 1024});
  return std::make_unique<Executable>(std::move(plan));
}

TEST(Capture, TheStandInLosesOneOnEachUnsafeCall) {
  CUdeviceptr address = 0;
  const std::vector<std::function<CUresult()>> unsafe_calls = {
      [] { return cuLibraryUnload(nullptr); }, [] { return cuModuleUnload(nullptr); },
      [&] { return cuMemAlloc(&address, 8); }, [&] { return cuMemFree(address); },
      [] { return cuGraphExecDestroy(nullptr); }};
  for (const auto& call : unsafe_calls) {
    for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL}) {
      EXPECT_EQ(capture(mode, [&] { EXPECT_EQ(call(), 900); }), 901);
    }
    EXPECT_EQ(capture(CU_STREAM_CAPTURE_MODE_RELAXED, [&] { EXPECT_EQ(call(), CUDA_SUCCESS); }), CUDA_SUCCESS);
  }
}

TEST(Capture, TheStandInLosesAGlobalOneToAnotherThread) {
  const auto unload_elsewhere = [] { std::thread(cuLibraryUnload, nullptr).join(); };
  EXPECT_EQ(capture(CU_STREAM_CAPTURE_MODE_GLOBAL, unload_elsewhere), 901);
  EXPECT_EQ(capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, unload_elsewhere), CUDA_SUCCESS);
}

TEST(Capture, SurvivesAColdFirstCall) {
  for (const auto mode : {CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL}) {
    stand_in::take_work();
    const int64_t compilations = cache_stats().compilations;
    const auto first_call = [&] {
      cold_executable(kernel_taking("", concat("__device__ int mode_", mode, ";")))->launch(0, captured_stream, {});
    };
    EXPECT_EQ(capture(mode, first_call), CUDA_SUCCESS);
    EXPECT_EQ(cache_stats().compilations, compilations + 1);
    EXPECT_TRUE(stand_in::take_work().at(0).captured);
  }
}

// No earlier test uses devices 1 to 3, so this makes their contexts too.
TEST(Capture, SurvivesAnotherThreadsFirstCallOnEachDevice) {
  const auto first_calls = [] {
    for (int device = 0; device < stand_in::kDeviceCount; ++device) {
      EXPECT_NO_THROW(cold_executable(fresh_kernel())->launch(device, nullptr, {}));
    }
  };
  EXPECT_EQ(capture(CU_STREAM_CAPTURE_MODE_GLOBAL, [&] { std::thread(first_calls).join(); }), CUDA_SUCCESS);
}

TEST(Capture, DroppingAnExecutableMakesNoDriverCall) {
  auto executable = cold_executable(fresh_kernel());
  const auto launch_and_drop = [&] {
    executable->launch(0, captured_stream, {});
    const int64_t calls = stand_in::call_count();
    executable.reset();
    clear_memory_cache();
    EXPECT_EQ(stand_in::call_count(), calls);
  };
  EXPECT_EQ(capture(CU_STREAM_CAPTURE_MODE_GLOBAL, launch_and_drop), CUDA_SUCCESS);
}

TEST(Capture, TheThreadsModeIsRestoredAfterAFailedLoad) {
  stand_in::fail_next("cuLibraryLoadData", CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT_THROW(cold_executable(fresh_kernel())->prepare(0), Error);
  EXPECT_EQ(capture(CU_STREAM_CAPTURE_MODE_GLOBAL, [] { cuLibraryUnload(nullptr); }), 901);
}

}  // namespace
}  // namespace cubind
