// The emulator's host threads and its numbers. tests/emulator has its instructions and its faults.
#include "cubind/emulator/emulator.h"

#include <random>
#include <thread>

#include "cubind/emulator/types.h"
#include "fixtures.h"

namespace cubind::emulator {
namespace {

TEST(Emulator, CountsRightlyFromManyBlocksAndManyCallers) {
  const Module module = Module::from_ptx(R"(.version 8.0 .target sm_80 .address_size 64
    .global .u32 all;
    .entry count(.param .u64 out) {
      .reg .b64 %out; .reg .b32 %seen;
      ld.param.u64 %out, [out];
      red.global.add.u32 [%out], 1;
      atom.global.add.u32 %seen, [all], 1;
      red.global.max.u32 [%out + 4], %seen;
    })");
  const Kernel kernel = module.compile("count", kSm90).kernel();
  std::array<std::array<uint32_t, 2>, 2> results{};
  const auto count = [&](int caller) {
    Gpu gpu(DeviceInfo::typical(kSm90), {});
    void* out = gpu.map("out", results.at(caller).data(), 8, true);
    void* argument = static_cast<void*>(&out);
    gpu.launch(load(kernel), {.grid = {5, 4, 1}, .block = {50, 1, 1}, .cluster = {1, 1, 1}}, &argument);
  };
  std::thread other(count, 0);
  count(1);
  other.join();
  EXPECT_EQ(results[0][0], 1000);
  EXPECT_EQ(results[1][0], 1000);
  EXPECT_EQ(std::max(results[0][1], results[1][1]), 1999);
}

TEST(Emulator, RoundsToTheNeighboursOfANumber) {
  std::mt19937_64 generator(0);
  for (const char* name : {"e4m3", "e5m2", "f16", "bf16", "tf32", "f32"}) {
    const Type type = *find_type(name);
    for (int round = 0; round < 2000; ++round) {
      const double number = std::ldexp(static_cast<int32_t>(generator()), -23 - static_cast<int>(generator() % 40));
      const auto rounded = [&](Rounding rounding) { return value_of(round_to(type, number, rounding), type); };
      const double below = rounded(Rounding::kDown);
      const double above = rounded(Rounding::kUp);
      ASSERT_TRUE(below <= number && number <= above) << name << " " << number;
      ASSERT_EQ(rounded(Rounding::kZero), number < 0 ? above : below);
      ASSERT_EQ(std::abs(rounded(Rounding::kNearest) - number), std::min(number - below, above - number));
      const double middle = value_of(round_to(type, (below + above) / 2), type);
      ASSERT_TRUE(middle == below || middle == above) << name << " " << number;
    }
  }
}

}  // namespace
}  // namespace cubind::emulator
