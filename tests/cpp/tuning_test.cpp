// Tuning tables as a C++ program meets them, and the comparison that guards a tuning.
#include <cmath>
#include <random>

#include "cubind/base/files.h"
#include "cubind/base/float16.h"
#include "cubind/dispatch/op.h"
#include "cubind/dispatch/tunings.h"
#include "cubind/driver/device.h"
#include "cubind/ops/cast/api.h"
#include "cubind/tools/mismatch.h"
#include "fixtures.h"

namespace cubind {
namespace {

std::string quantize_plan(Config config = {}) {
  const Spec x{{64, 4096}, DType::kBfloat16};
  return mxfp8::quantize(x, {.backend = {.config = std::move(config)}}).plan().serialize();
}

TEST(Tunings, TheCallComesFirstThenTheCardThenItsArchitecture) {
  const std::filesystem::path folder = fresh_folder();
  const ScopedVariable setting("CUBIND_TUNING_DIR", folder);
  const std::string heuristic = quantize_plan();
  const std::string one = quantize_plan({{"warps_down", 1}});
  ASSERT_NE(heuristic, one);

  // Python has written this file.
  std::filesystem::copy_file(CUBIND_SOURCE_DIR "/tests/tools/tune/golden/tunings_v1.json", folder / "sm_90a.json");
  EXPECT_EQ(quantize_plan(), one);
  EXPECT_EQ(quantize_plan({{"warps_down", 2}}), heuristic);

  TuningTable table = TuningTable::read(folder / "sm_90a.json");
  table.card = device_info(0).name;
  for (auto& [key, tuning] : table.entries) tuning.config.clear();
  save_tunings(table, PlanSettings::from_environment(), true);
  EXPECT_EQ(quantize_plan(), heuristic);
}

/// What the tuner finds, in all the outputs.
std::string mismatches_of(const std::vector<Tensor>& got, const std::vector<Tensor>& expected,
                          const std::optional<Call>& call = {}, std::optional<double> relative = {}) {
  std::vector<Compared> outputs;
  for (const Tolerance& allowed : tuning_tolerances(call, {}, got, relative)) {
    outputs.push_back({got[outputs.size()], expected[outputs.size()], allowed});
  }
  std::string text;
  for (const auto& mismatch : find_mismatches(outputs)) text += mismatch.value_or("");
  return text;
}

class Fp8CodesTest : public testing::Test {
 protected:
  std::string mismatch(const std::optional<Call>& call = Call{.op = "mxfp8.quantize_norm"}) {
    const std::array<int64_t, 1> elements = {std::ssize(data)};
    const std::array<int64_t, 1> blocks = {std::ssize(scales)};
    std::vector<uint8_t> right_data(data.size(), code);
    std::vector<uint8_t> right_scales(scales.size(), 127);
    return mismatches_of(
        {{data.data(), DType::kFloat8E4m3, elements}, {scales.data(), DType::kFloat8E8m0, blocks}},
        {{right_data.data(), DType::kFloat8E4m3, elements}, {right_scales.data(), DType::kFloat8E8m0, blocks}}, call);
  }

  uint8_t code = 0x38;
  std::vector<uint8_t> data = std::vector<uint8_t>(3200, 0x38);
  std::vector<uint8_t> scales = std::vector<uint8_t>(100, 127);
};

TEST(Float32Scales, OneMayRoundTheOtherWayWithItsBlock) {
  const std::array<int64_t, 1> elements = {1280};
  const std::array<int64_t, 1> blocks = {10};
  std::vector<uint8_t> right_data(1280, 0x38);
  std::vector<float> right_scales(10, 1);
  std::vector<uint8_t> data = right_data;
  std::vector<float> scales = right_scales;
  const auto mismatch = [&] {
    return mismatches_of(
        {{data.data(), DType::kFloat8E4m3, elements}, {scales.data(), DType::kFloat32, blocks}},
        {{right_data.data(), DType::kFloat8E4m3, elements}, {right_scales.data(), DType::kFloat32, blocks}},
        Call{.op = "fp8.quantize_norm"});
  };
  scales[0] = 2;
  std::fill_n(data.begin(), 128, 0x30);
  EXPECT_EQ(mismatch(), "");
  scales[0] = 3;
  EXPECT_TRUE(mismatch().find("[0] is 3, not 1") != std::string::npos);
}

TEST_F(Fp8CodesTest, AFewElementsMayBeOneCodeAway) {
  std::fill_n(data.begin(), 8, 0x39);
  EXPECT_EQ(mismatch(), "");
  data[8] = 0x37;
  EXPECT_EQ(mismatch(), "[0] is 1.125, not 1 (9 of 3200 differ)");
  data[8] = 0x3A;
  EXPECT_EQ(mismatch(), "[8] is 1.25, not 1 (1 of 3200 differ)");
}

TEST_F(Fp8CodesTest, AChangedScaleExcusesOneBlockButNoPoison) {
  std::fill_n(data.begin(), 32, 0x30);
  EXPECT_NE(mismatch(), "");
  scales[0] = 128;
  EXPECT_EQ(mismatch(), "");
  data[0] = 0xFF;
  EXPECT_NE(mismatch(), "");
  data[0] = data[32] = 0x30;
  EXPECT_NE(mismatch(), "");
}

TEST_F(Fp8CodesTest, ARescaledBlockMustHaveTheSameValuesUnlessTheySaturated) {
  code = 0x7E;  // 448
  std::ranges::fill(data, code);
  scales[0] = 128;
  std::fill_n(data.begin(), 32, 0x78);  // 256
  EXPECT_EQ(mismatch(), "");
  data[5] = 0x38;
  EXPECT_EQ(mismatch(), "[5] is 1, not 448 (1 of 3200 differ)");
}

TEST_F(Fp8CodesTest, AnExactOpAndAUsersOpMayChangeNone) {
  data[3] = 0x39;
  EXPECT_EQ(mismatch(), "");
  EXPECT_EQ(mismatch(Call{.op = "mxfp8.quantize"}), "[3] is 1.125, not 1 (1 of 3200 differ)");
  EXPECT_EQ(mismatch(std::nullopt), "[3] is 1.125, not 1 (1 of 3200 differ)");
}

class MismatchTest : public testing::Test {
 protected:
  MismatchTest() {
    std::mt19937 generator(0);  // NOLINT(*-random-generator-seed,cert-*)
    std::normal_distribution<float> normal;
    for (size_t at = 0; at < expected.size(); ++at) {
      const float value = normal(generator);
      expected[at] = float_to_bf16(value);
      got[at] = float_to_bf16(value + 0.002F * normal(generator));
    }
  }

  std::string mismatch(DType dtype = DType::kBfloat16) {
    return mismatches_of({{got.data(), dtype, shape}}, {{expected.data(), dtype, shape}});
  }

  std::vector<int64_t> shape = {1000, 101};
  std::vector<uint16_t> got = std::vector<uint16_t>(101000);
  std::vector<uint16_t> expected = got;
};

TEST_F(MismatchTest, RoundingPassesButIntegersMustBeEqual) {
  EXPECT_EQ(mismatch(), "");
  EXPECT_NE(mismatch(DType::kUint16), "");
}

TEST_F(MismatchTest, OneWrongElementIsNamedEvenBesideAHugeOne) {
  got[100998] = expected[100998] = float_to_bf16(-1e30F);
  expected[100999] = float_to_bf16(1);
  got[100999] = float_to_bf16(1.5);
  EXPECT_EQ(mismatch(), "[999, 100] is 1.5, not 1 (1 of 101000 differ)");
}

TEST_F(MismatchTest, NanAndInfinityMustBeInTheSamePlaces) {
  got[0] = 0xFFFF;
  expected[0] = float_to_bf16(NAN);
  got[1] = expected[1] = float_to_bf16(-INFINITY);
  EXPECT_EQ(mismatch(), "");
  got[1] = float_to_bf16(INFINITY);
  got[70000] = 0xFFFF;
  EXPECT_EQ(mismatch(), "[0, 1] is inf, not -inf (2 of 101000 differ)");
}

TEST(Mismatch, Fp8MustBeEqualUnlessAToleranceIsGiven) {
  std::array<uint8_t, 2> got = {0x38, 0xB9};
  std::array<uint8_t, 2> expected = {0x38, 0xB8};
  const std::array<int64_t, 1> shape = {2};
  const auto mismatch = [&](std::optional<double> tolerance) {
    return mismatches_of({{got.data(), DType::kFloat8E4m3, shape}}, {{expected.data(), DType::kFloat8E4m3, shape}}, {},
                         tolerance);
  };
  EXPECT_EQ(mismatch({}), "[1] is -1.125, not -1 (1 of 2 differ)");
  EXPECT_EQ(mismatch(0.125), "");
}

}  // namespace
}  // namespace cubind
