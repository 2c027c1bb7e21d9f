#include "cubind/jit/cache.h"

#include <sys/resource.h>

#include <csignal>
#include <latch>
#include <thread>

#include "cubind/base/files.h"
#include "cubind/driver/toolkit.h"
#include "fixtures.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

class CacheTest : public testing::Test {
 protected:
  void SetUp() override { clear_memory_cache(); }

  /// Asks as a new process would. True if it had to compile.
  static bool misses() {
    clear_memory_cache();
    bool compiled = false;
    const auto entry = cached("key", [&] {
      compiled = true;
      return NvrtcOutput{.succeeded = true, .log = "log", .ptx = "ptx", .cubin = "cubin", .lowered_names = {"name"}};
    });
    EXPECT_EQ(concat(entry->log, entry->ptx, entry->cubin, join(entry->lowered_names)), "logptxcubinname");
    return compiled;
  }

  [[nodiscard]] fs::path entry() const { return fs::directory_iterator(folder / "kernels")->path(); }

  /// The value that a kernel which includes "outer.h" stores.
  [[nodiscard]] bool stores(std::string_view value, const fs::path& headers) const {
    const Source source{.text = "#include \"outer.h\"\n__global__ void run(int* out) { *out = VALUE; }",
                        .include_dirs = {headers}};
    return Module(source).compile("run", kSm90).ptx().find(value) != std::string::npos;
  }

  const fs::path folder = fresh_folder();
  const ScopedVariable setting{"CUBIND_CACHE_DIR", folder};
};

TEST_F(CacheTest, AnEntryIsPrivateAndServesTheNextProcess) {
  EXPECT_TRUE(misses());
  EXPECT_FALSE(misses());
  EXPECT_EQ(fs::status(folder / "kernels").permissions() & fs::perms::all, fs::perms::owner_all);
  fs::permissions(entry(), fs::perms::others_write, fs::perm_options::add);
  EXPECT_TRUE(misses()) << "anybody could have changed it";
  EXPECT_FALSE(misses());
}

TEST_F(CacheTest, EveryDamagedEntryIsMadeAgain) {
  misses();
  const std::string bytes = read_file(entry(), 1000);
  for (size_t at = 0; at < bytes.size(); ++at) {
    std::string flipped = bytes;
    flipped[at] = static_cast<char>(flipped[at] ^ 1);
    for (const std::string& damaged : {flipped, bytes.substr(0, at)}) {
      write_file(entry(), damaged);
      ASSERT_TRUE(misses()) << at;
      ASSERT_EQ(read_file(entry(), 1000), bytes);
    }
  }
}

TEST_F(CacheTest, AFullDiskLeavesNoPartOfAnEntry) {
  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit tiny = {.rlim_cur = 20, .rlim_max = before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &tiny);
  const bool missed = misses();
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);
  EXPECT_TRUE(missed);
  EXPECT_TRUE(fs::is_empty(folder / "kernels"));
}

TEST_F(CacheTest, AFailureIsNotRemembered) {
  EXPECT_THROW(cached("key", []() -> NvrtcOutput { throw CompileError("no"); }), CompileError);
  EXPECT_EQ(cached("key", [] { return NvrtcOutput{.ptx = "yes"}; })->ptx, "yes");
}

TEST_F(CacheTest, ThreadsShareOneCompilation) {
  const int64_t before = cache_stats().compilations;
  std::latch start(8);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&] {
      start.arrive_and_wait();
      EXPECT_EQ(kernel_taking("int").parameters.size(), 1);
    });
  }
  threads.clear();
  EXPECT_EQ(cache_stats().compilations, before + 1);
}

TEST_F(CacheTest, TheKeyCoversWhatChangesTheBinaryAndNoPath) {
  const auto compiles = [](const Source& source, const char* kernel = "run<1>", Arch arch = kSm90) {
    const int64_t before = cache_stats().compilations;
    static_cast<void>(Module(source).compile(kernel, arch));
    return cache_stats().compilations > before;
  };
  const std::string text = "template <int> __global__ void run() {}";
  EXPECT_TRUE(compiles({.text = text}));
  EXPECT_FALSE(compiles({.text = text, .file = "other.cu", .first_line = 9, .include_dirs = {folder}}));
  EXPECT_TRUE(compiles({.text = text + " "}));
  EXPECT_TRUE(compiles({.text = text, .defines = {{"A", "1"}}}));
  EXPECT_TRUE(compiles({.text = text, .defines = {{"A", "2"}}}));
  EXPECT_TRUE(compiles({.text = text, .options = {"--use_fast_math"}}));
  EXPECT_TRUE(compiles({.text = text}, "run<2>"));
  EXPECT_TRUE(compiles({.text = text}, "run<1>", {.sm = 90}));
}

TEST_F(CacheTest, AnEditIsSeenHoweverTheHeaderIsIncluded) {
  int value = 1000;
  for (const char* line : {"#include <inner.h>", "#include \"inner.h\"", "  #  include/* why */<inner.h>\r",
                           "#include \\\n<inner.h>", "/* why */ #include <inner.h>", "\xEF\xBB\xBF#include <inner.h>",
                           "#define NAME <inner.h>\n#include NAME", "// old Mac\r#include <inner.h>\r"}) {
    const fs::path headers = fresh_folder();
    write_file(headers / "outer.h", concat(line, "\n"));
    for (int edit = 0; edit < 2; ++edit) {
      write_file(headers / "inner.h", concat("#define VALUE ", ++value));
      EXPECT_TRUE(stores(concat(value), headers)) << line;
    }
  }
}

TEST_F(CacheTest, AHeaderThatAppearsIsSeen) {
  write_file(folder / "outer.h", "#if __has_include(<new.h>)\n#define VALUE 2222\n#else\n#define VALUE 1111\n#endif");
  EXPECT_TRUE(stores("1111", folder));
  write_file(folder / "new.h", "");
  EXPECT_TRUE(stores("2222", folder));
}

TEST_F(CacheTest, AHeaderSavedDuringACompilationIsNotStoredUnderItsOldKey) {
  static fs::path header;
  header = folder / "outer.h";
  const std::string old_text = "#define VALUE 1111\n";
  write_file(header, old_text);
  // Each scan asks for CUDA's headers before it reads ours. The second scan is the one after the compilation.
  set_toolkit_locator([](const std::string& part) {
    static int scans = 0;
    if (part == "include" && ++scans == 2) write_file(header, "#define VALUE 2222\n");
    return std::vector<fs::path>();
  });
  EXPECT_TRUE(stores("2222", folder));
  set_toolkit_locator(nullptr);
  EXPECT_FALSE(fs::exists(folder / "kernels"));
  write_file(header, old_text);
  EXPECT_TRUE(stores("1111", folder));
}

}  // namespace
}  // namespace cubind
