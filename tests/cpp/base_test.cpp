#include <sys/stat.h>

#include <atomic>
#include <cfenv>
#include <cmath>
#include <thread>

#include "cubind/base/files.h"
#include "cubind/base/float16.h"
#include "cubind/base/hash.h"
#include "cubind/base/parallel.h"
#include "cubind/base/settings.h"
#include "fixtures.h"

namespace cubind {
namespace {

// The digests are those of Python's hashlib.blake2b(digest_size=32).
TEST(Hash, MatchesBlake2bOnEitherSideOfEachBlockEnd) {
  EXPECT_EQ(to_hex(digest_of("")), "0e5751c026e543b2e8ab2eb06099daa1d1e5df47778f7787faab45cdf12fe3a8");
  EXPECT_EQ(to_hex(digest_of("abc")), "bddd813c634239723171ef3fee98579b94964e3bb1cb3e427262c8c068d52319");
  std::string bytes;
  std::string digests;
  for (int length = 0; length < 520; ++length) {
    digests += digest_of(bytes);
    bytes += static_cast<char>(length * 7);
  }
  EXPECT_EQ(to_hex(digest_of(digests)), "d56e268fb2e50f6cfcf78c5c2a34057300ed34db446835a2d5b6de73f1b7c32c");
}

struct HalfType {
  int mantissa_bits;
  float (*to_float)(uint16_t);
  uint16_t (*from_float)(float);

  [[nodiscard]] int infinity() const { return 0x7FFF >> mantissa_bits << mantissa_bits; }
  /// By the definition, as if the exponent had no special value.
  [[nodiscard]] double value(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - (0x3FFF >> mantissa_bits) - mantissa_bits);
  }
};
constexpr std::array<HalfType, 2> kHalfTypes = {
    {{10, fp16_to_float, float_to_fp16}, {7, bf16_to_float, float_to_bf16}}};

TEST(Float16, EveryValueConvertsExactlyAndEveryTieGoesToEven) {
  for (const HalfType& type : kHalfTypes) {
    for (int bits = 0; bits < type.infinity(); ++bits) {
      const auto value = static_cast<float>(type.value(bits));
      const auto tie = static_cast<float>((type.value(bits) + type.value(bits + 1)) / 2);
      ASSERT_EQ(type.to_float(bits), value);
      ASSERT_EQ(type.from_float(type.to_float(bits | 0x8000)), bits | 0x8000);
      ASSERT_EQ(type.from_float(value), bits);
      ASSERT_EQ(type.from_float(tie), bits + bits % 2);
      ASSERT_EQ(type.from_float(std::nextafter(tie, 0.0F)), bits);
      ASSERT_EQ(type.from_float(std::nextafter(tie, INFINITY)), bits + 1);
    }
  }
}

TEST(Float16, InfinityAndNanStayWhatTheyAre) {
  for (const HalfType& type : kHalfTypes) {
    EXPECT_EQ(type.to_float(type.from_float(-INFINITY)), -INFINITY);
    for (int bits = type.infinity() + 1; bits < 0x8000; ++bits) ASSERT_TRUE(std::isnan(type.to_float(bits)));
    for (const uint32_t nan : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU}) {
      EXPECT_GT(type.from_float(std::bit_cast<float>(nan)) & 0x7FFF, type.infinity());
    }
  }
}

TEST(Arch, ParsesWhatPeopleWrite) {
  for (const char* text : {"sm_90a", "SM90A", " 90a\r", "9.0a", "compute_90a", "'sm-90a'"}) {
    EXPECT_EQ(Arch::parse(text), kSm90) << text;
  }
  for (const char* text : {"", "sm_", "hopper", "sm_70", "sm_80a", "sm_90f", "sm_90,sm_80", "sm_99999999999"}) {
    EXPECT_TRUE(throws("is not a GPU architecture", [&] { Arch::parse(text); })) << text;
  }
}

TEST(Settings, PathsLoseQuotesAndExpandTheHome) {
  const ScopedVariable home("HOME", "/home/ada");
  const auto cache_dir = [](const char* own, const char* xdg) {
    const ScopedVariable first("CUBIND_CACHE_DIR", own);
    const ScopedVariable second("XDG_CACHE_HOME", xdg);
    return cache_dir_setting();
  };
  EXPECT_EQ(cache_dir("\"~/My Cache\"\r", "/xdg"), "/home/ada/My Cache");
  EXPECT_EQ(cache_dir("\"\"", "/xdg"), "/xdg/cubind");
  EXPECT_EQ(cache_dir("", "relative"), "/home/ada/.cache/cubind");
}

TEST(Files, AWriteReplacesTheFileOrLeavesNothing) {
  const auto folder = fresh_folder();
  write_file(folder / "file", "a longer text");
  write_file(folder / "file", std::string("a\0b", 3));
  EXPECT_EQ(read_file(folder / "file", 3), std::string("a\0b", 3));
  EXPECT_TRUE(throws("the limit is 2", [&] { read_file(folder / "file", 2); }));
  EXPECT_TRUE(throws("cannot read", [&] { read_file(folder, 100); }));
  std::filesystem::create_directory(folder / "taken");
  EXPECT_TRUE(throws<Error>("cannot write", [&] { write_file(folder / "taken", "text"); }));
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(folder), {}), 2);
}

TEST(Files, AnEmptyOneIsReadAndAPipeIsRefused) {
  const auto folder = fresh_folder();
  write_file(folder / "empty", "");
  EXPECT_EQ(read_file(folder / "empty", 0), "");
  ASSERT_EQ(mkfifo((folder / "pipe").c_str(), S_IRWXU), 0);
  EXPECT_TRUE(throws("cannot read", [&] { read_file(folder / "pipe", 100); }));
}

TEST(Parallel, RunsEachTaskOnceFromManyThreadsAndFromTasks) {
  std::vector<std::atomic<int>> runs(40 * 25);
  const auto nested = [&] {
    parallel_for(40, [&](int64_t row) { parallel_for(25, [&](int64_t column) { ++runs[row * 25 + column]; }); });
  };
  {
    const std::array threads = {std::jthread(nested), std::jthread(nested), std::jthread(nested)};
  }
  for (const auto& count : runs) ASSERT_EQ(count, 3);
  EXPECT_TRUE(throws("task 7", [] {
    parallel_for(100, [](int64_t task) {
      if (task == 7) throw InvalidArgument("task ", task);
    });
  }));
}

TEST(Parallel, TasksDoNotInheritTheCallersRounding) {
  std::fesetround(FE_UPWARD);
  for (const int count : {1, 50}) parallel_for(count, [](int64_t) { EXPECT_EQ(std::fegetround(), FE_TONEAREST); });
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
}

}  // namespace
}  // namespace cubind
