#include "cubind/jit/cache.h"

#include <sys/stat.h>
#include <unistd.h>

#include <future>
#include <map>
#include <mutex>

#include "cubind/base/archive.h"
#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/hash.h"
#include "cubind/base/settings.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

using Entry = std::shared_ptr<const NvrtcOutput>;

constexpr Format kEntryFormat = {.magic = "cubind-cache\n", .version = 1, .title = "cache entry"};
constexpr size_t kMaxEntryBytes = size_t{1} << 30;

struct Memory {
  std::mutex mutex;
  std::map<std::string, std::shared_future<Entry>> entries;
  CacheStats stats;

  void count(int64_t CacheStats::* counter) {
    const std::scoped_lock lock(mutex);
    ++(stats.*counter);
  }
};

Memory& memory() {
  static auto* shared = new Memory;
  return *shared;
}

std::optional<fs::path> entry_path(const std::string& key) {
  const auto dir = cache_dir_setting();
  return dir ? std::optional(*dir / "kernels" / (to_hex(key) + ".bin")) : std::nullopt;
}

/// An entry is code that we will run, so it must be our own or the administrator's, and nobody else's to change.
bool is_trusted(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0) return false;
  return (status.st_uid == geteuid() || status.st_uid == 0) && (status.st_mode & S_IWOTH) == 0;
}

Entry load(const fs::path& path, const std::string& key) {
  if (!is_trusted(path)) return nullptr;
  try {
    const std::string bytes = read_file(path, kMaxEntryBytes);
    ArchiveReader in(kEntryFormat, bytes);
    if (in.text() != key) return nullptr;
    NvrtcOutput output{.succeeded = true, .log = in.text(), .ptx = in.text(), .cubin = in.text(), .lto_ir = in.text()};
    for (size_t left = in.count(16); left > 0; --left) output.lowered_names.push_back(in.text());
    in.finish();
    return std::make_shared<const NvrtcOutput>(std::move(output));
  } catch (const InvalidArgument&) {
    return nullptr;
  }
}

void store(const fs::path& path, const std::string& key, const NvrtcOutput& output) {
  ArchiveWriter out(kEntryFormat);
  for (const std::string* field : {&key, &output.log, &output.ptx, &output.cubin, &output.lto_ir}) out.text(*field);
  out.count(output.lowered_names.size());
  for (const std::string& name : output.lowered_names) out.text(name);
  std::error_code ignored;
  fs::create_directories(path.parent_path().parent_path(), ignored);
  mkdir(path.parent_path().c_str(), S_IRWXU);
  try {
    write_file(path, std::move(out).finish());
  } catch (const Error&) {
    return;
  }
  fs::permissions(path, fs::perms::others_write, fs::perm_options::remove, ignored);
}

Entry load_or_compile(const std::string& key, const std::function<NvrtcOutput()>& compile) {
  const auto path = entry_path(key);
  if (Entry entry = path ? load(*path, key) : nullptr) {
    memory().count(&CacheStats::disk_hits);
    return entry;
  }
  auto entry = std::make_shared<const NvrtcOutput>(compile());
  memory().count(&CacheStats::compilations);
  if (path) store(*path, key, *entry);
  return entry;
}

}  // namespace

Entry cached(const std::string& key, const std::function<NvrtcOutput()>& compile) {
  std::unique_lock lock(memory().mutex);
  if (const auto found = memory().entries.find(key); found != memory().entries.end()) {
    ++memory().stats.memory_hits;
    const std::shared_future<Entry> result = found->second;
    lock.unlock();
    return result.get();
  }
  std::promise<Entry> promise;
  memory().entries.emplace(key, promise.get_future());
  lock.unlock();
  try {
    Entry entry = load_or_compile(key, compile);
    promise.set_value(entry);
    return entry;
  } catch (...) {
    promise.set_exception(std::current_exception());
    lock.lock();
    memory().entries.erase(key);
    throw;
  }
}

CacheStats cache_stats() {
  const std::scoped_lock lock(memory().mutex);
  return memory().stats;
}

void clear_memory_cache() {
  const std::scoped_lock lock(memory().mutex);
  memory().entries.clear();
}

}  // namespace cubind
