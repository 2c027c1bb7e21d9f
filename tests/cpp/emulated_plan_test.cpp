// Plans and library ops in the emulator, through the public header.
#include "cubind/cubind.h"
#include "fixtures.h"

namespace cubind {
namespace {

constexpr const char* kClusterSizeSource = R"(
__global__ void cluster_size(const float* x, float* out) { out[blockIdx.x] = x[blockIdx.x] * __clusterSizeInBlocks(); })";

/// For any length that the cluster divides. `extra_blocks` overrun the buffers.
Plan cluster_size_plan(int cluster, int extra_blocks = 0) {
  const Module module(Source{.text = kClusterSizeSource, .file = "sizes.cu", .first_line = 40});
  Plan plan("sizes");
  const Buffer& x = plan.add_input("x", {{Expr::dim(0, 0)}});
  const Buffer& out = plan.add_output("out", x);
  plan.launch({.kernel = module.compile("cluster_size", Emulation{}.gpu().arch).kernel(),
               .grid = {x.size() + extra_blocks},
               .cluster = {cluster},
               .args = {x, out}});
  return plan;
}

std::vector<float> emulated_on_ones(const Plan& plan, int64_t length, const Emulation& emulation = {}) {
  std::vector<float> x(length, 1);
  std::vector<float> out(length);
  const std::span<const int64_t> shape(&length, 1);
  EmulatedPlan(plan, emulation).run({{x.data(), DType::kFloat32, shape}, {out.data(), DType::kFloat32, shape}});
  return out;
}

TEST(EmulatedPlan, TakesTheFirstAlternativeThatFitsItsSms) {
  Plan plan = cluster_size_plan(8);
  plan.add_alternative(cluster_size_plan(4));
  plan.add_alternative(cluster_size_plan(2));
  EXPECT_EQ(emulated_on_ones(plan, 16), std::vector<float>(16, 8));
  EXPECT_EQ(emulated_on_ones(plan, 8, {.sm_count = 7}), std::vector<float>(8, 4));
  EXPECT_EQ(emulated_on_ones(plan, 8, {.sm_count = 2}), std::vector<float>(8, 2));
}

TEST(EmulatedPlan, ChecksWhatALaunchChecks) {
  const Plan plan = cluster_size_plan(2);
  EXPECT_TRUE(throws("cluster", [&] { emulated_on_ones(plan, 3); }));
  EXPECT_TRUE(throws("sm_count is", [&] { emulated_on_ones(plan, 2, {.sm_count = 0}); }));
  const std::array<int64_t, 1> shape = {2};
  const Tensor null{nullptr, DType::kFloat32, shape};
  EXPECT_TRUE(throws("x is a null pointer", [&] { EmulatedPlan(plan, {}).run({null, null}); }));
  EXPECT_TRUE(throws("but got 1", [&] { EmulatedPlan(plan, {}).run({null}); }));
}

TEST(EmulatedPlan, AFaultNamesTheLineWhereTheSourceWasWritten) {
  EXPECT_TRUE(throws<KernelFault>("sizes.cu:41", [] { emulated_on_ones(cluster_size_plan(1, 1), 4); }));
}

TEST(EmulatedPlan, RefusesHostCodeByName) {
  Plan plan("launcher");
  plan.add_step(HostCallStep{.name = "dsl_entry", .library = Image::make(Image::Kind::kHostLibrary, kSm90, "code")});
  EXPECT_TRUE(throws<Unsupported>("dsl_entry is a call of host code", [&] { EmulatedPlan(plan, {}); }));
}

TEST(EmulationScope, MakesALibraryOpRunItsKernelOnHostMemory) {
  const std::array<int64_t, 2> shape = {1, 2};
  const std::array<int64_t, 2> scales_shape = {1, 1};
  std::array<float, 2> x = {450, 1};
  const auto quantized = [&] {
    std::array<uint8_t, 3> bytes{};
    mxfp8::quantize({{1, 2}}).run_on_cpu({{x.data(), DType::kFloat32, shape},
                                          {bytes.data(), DType::kFloat8E4m3, shape},
                                          {&bytes[2], DType::kFloat8E8m0, scales_shape}});
    return bytes;
  };
  const auto expected = quantized();
  {
    const EmulationScope stopped_at_once(Emulation{.max_instructions = 1});
    EXPECT_TRUE(throws<KernelFault>("mxfp8.quantize: ", quantized));
    const EmulationScope ada(Emulation{.arch = Arch::parse("sm_89")});
    EXPECT_EQ(quantized(), expected);
  }
  EXPECT_FALSE(emulation_setting());
}

}  // namespace
}  // namespace cubind
