// The host's time for Executable::launch, against a bare cuLaunchKernel of the same cubin on the same stream.
// Usage: launch [ROUNDS]
#include <cubind/cubind.h>
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>

namespace cb = cubind;

namespace {

/// Few enough that the driver's queue never fills, so no launch waits for the card.
constexpr int kBurst = 256;
constexpr int kWarmUpRounds = 20;
constexpr int kSize = 1024;

/// A function of the driver that throws if it fails.
template <class... Parameters>
auto driver(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  auto* function = reinterpret_cast<int (*)(Parameters...)>(library != nullptr ? dlsym(library, name) : nullptr);
  if (function == nullptr) throw cb::Error("the driver has no ", name);
  return [function, name](Parameters... arguments) {
    if (const int result = function(arguments...); result != 0) throw cb::Error(name, " gave error ", result);
  };
}

/// With the device's context current, as it is in any CUDA program.
cb::Stream open_stream() {
  void* context = nullptr;
  driver<void**, int>("cuDevicePrimaryCtxRetain")(&context, 0);
  driver<void*>("cuCtxPushCurrent_v2")(context);
  cb::Stream stream = nullptr;
  driver<cb::Stream*, unsigned>("cuStreamCreate")(&stream, 1);
  return stream;
}

void* load_bare(const std::string& cubin) {
  void* library = nullptr;
  void* kernel = nullptr;
  void* function = nullptr;
  driver<void**, const void*, void*, void*, unsigned, void*, void*, unsigned>("cuLibraryLoadData")(
      &library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr, 0);
  driver<void**, void*, const char*>("cuLibraryGetKernel")(&kernel, library, "add_one");
  driver<void**, void*>("cuKernelGetFunction")(&function, kernel);
  return function;
}

cb::Plan plan_for(const cb::Binary& binary, const cb::Expr& size) {
  cb::Plan plan("add_one");
  const cb::Buffer& x = plan.add_input("x", {{size}});
  const cb::Buffer& out = plan.add_output("out", {{size}});
  plan.launch({.kernel = binary.kernel(), .grid = {cb::ceil_div(size, 256)}, .block = {256}, .args = {x, out, size}});
  return plan;
}

template <class Launch>
double microseconds_each(cb::Stream stream, const Launch& launch) {
  cb::synchronize(0, stream);
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < kBurst; ++call) launch();
  return std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count() / kBurst;
}

double quantile(std::vector<double> samples, double share) {
  std::ranges::sort(samples);
  return samples.at(static_cast<size_t>(share * static_cast<double>(samples.size() - 1)));
}

void measure(int rounds) {
  const cb::DeviceInfo& gpu = cb::device_info(0);
  const cb::Binary binary = cb::Module({.text = R"(
    extern "C" __global__ void add_one(const float* x, float* out, int n) {
      const int at = blockIdx.x * 256 + threadIdx.x;
      if (at < n) out[at] = x[at] + 1;
    })"})
                                .compile("add_one", gpu.arch);
  cb::Stream stream = open_stream();
  const cb::DeviceArray x({{kSize}});
  const cb::DeviceArray out({{kSize}});
  const cb::Executable fixed(plan_for(binary, kSize));
  const cb::Executable any_size(plan_for(binary, cb::Expr::dim(0, 0)));
  void* function = load_bare(binary.cubin());
  const auto launch_kernel =
      driver<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, cb::Stream, void**, void**>(
          "cuLaunchKernel");
  const auto launch_bare = [&] {
    void* from = x.data();
    void* to = out.data();
    int size = kSize;
    std::array<void*, 3> args = {static_cast<void*>(&from), static_cast<void*>(&to), &size};
    launch_kernel(function, kSize / 256, 1, 1, 256, 1, 1, 0, stream, args.data(), nullptr);
  };

  constexpr std::array kNames = {"cuLaunchKernel", "cubind", "cubind, size given at launch"};
  std::array<std::vector<double>, kNames.size()> samples;
  for (int round = 0; round < kWarmUpRounds + rounds; ++round) {
    // The order moves on with each round, so that a drifting clock rate hits all alike.
    for (size_t turn = 0; turn < kNames.size(); ++turn) {
      const size_t who = (turn + round) % kNames.size();
      const cb::Executable& ours = who == 1 ? fixed : any_size;
      const double sample = who == 0 ? microseconds_each(stream, launch_bare)
                                     : microseconds_each(stream, [&] { ours.launch(0, stream, {x, out}); });
      if (round >= kWarmUpRounds) samples.at(who).push_back(sample);
    }
  }
  cb::synchronize(0, stream);

  std::printf("%s; host time of one launch, over %d bursts of %d\n", gpu.name.c_str(), rounds, kBurst);
  for (size_t who = 0; who < kNames.size(); ++who) {
    const std::vector<double>& own = samples.at(who);
    std::printf("%-30s median %.3f us (quartiles %.3f, %.3f)  %.3fx\n", kNames.at(who), quantile(own, 0.5),
                quantile(own, 0.25), quantile(own, 0.75), quantile(own, 0.5) / quantile(samples[0], 0.5));
  }
}

}  // namespace

int main(int count, char** arguments) try {
  const long rounds = count > 1 ? std::strtol(arguments[1], nullptr, 10) : 400;
  if (rounds < 1 || rounds > 1'000'000) throw cb::InvalidArgument("usage: launch [ROUNDS], from 1 to 1000000");
  measure(static_cast<int>(rounds));
  return 0;
} catch (const std::exception& error) {
  static_cast<void>(std::fprintf(stderr, "%s\n", error.what()));
  return 1;
}
