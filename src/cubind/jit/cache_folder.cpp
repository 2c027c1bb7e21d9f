#include "cubind/jit/cache_folder.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "cubind/base/archive.h"
#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/fork.h"
#include "cubind/base/hash.h"
#include "cubind/jit/image_reader.h"
#include "cubind/jit/signature.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;
using std::chrono::seconds;

constexpr Format kEntryFormat = {.magic = "cubind-cache\n", .version = 1, .title = "cache entry"};
constexpr size_t kMaxEntryBytes = size_t{1} << 30;
constexpr std::chrono::minutes kUseResolution{1};  // A hit on a network's folder should seldom be a write.

seconds now() { return std::chrono::floor<seconds>(std::chrono::system_clock::now().time_since_epoch()); }

std::string file_name(const std::string& key) { return to_hex(key) + ".bin"; }

bool is_entry(const fs::path& path) {
  const std::string name = path.filename();
  const size_t digits = name.find_first_not_of("0123456789abcdef");
  return digits == 2 * kDigestBytes && name.substr(digits) == ".bin";
}

std::optional<CacheFile> file_at(const fs::path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  CacheFile file{.path = path, .bytes = status.st_size, .last_used = seconds(status.st_mtime)};
  // An entry is code that we will run, so it must be our own or the administrator's, and nobody else's to change.
  if (status.st_uid != geteuid() && status.st_uid != 0) {
    file.why_ignored = concat("it belongs to user ", status.st_uid);
  } else if ((status.st_mode & S_IWOTH) != 0) {
    file.why_ignored = "others can write to it";
  } else if (status.st_uid != geteuid() && faccessat(AT_FDCWD, path.c_str(), R_OK, AT_EACCESS) != 0) {
    file.why_ignored = "it cannot be read";
  }
  return file;
}

std::vector<CacheFile> entries_in(const fs::path& folder) {
  std::vector<CacheFile> files;
  std::error_code failure;
  for (fs::directory_iterator at(folder, failure); !failure && at != fs::end(at); at.increment(failure)) {
    if (!is_entry(at->path())) continue;
    if (auto file = file_at(at->path())) files.push_back(std::move(*file));
  }
  if (failure && failure != std::errc::no_such_file_or_directory) {
    throw Error("cannot read ", folder.string(), ": ", failure.message());
  }
  return files;
}

/// Throws InvalidArgument if it is damaged.
NvrtcOutput read_entry(const fs::path& path) {
  const std::string bytes = read_file(path, kMaxEntryBytes);
  ArchiveReader in(kEntryFormat, bytes);
  if (file_name(in.text()) != path.filename()) in.refuse("it has another's name");
  NvrtcOutput output{.succeeded = true, .log = in.text(), .ptx = in.text(), .cubin = in.text(), .lto_ir = in.text()};
  for (size_t left = in.count(16); left > 0; --left) output.lowered_names.push_back(in.text());
  in.finish();
  return output;
}

/// Another compiler's entry has its artifacts in place of the names.
std::optional<ImageContents> cubin_in(const NvrtcOutput& output) {
  for (const std::string& part : output.cubin.empty() ? output.lowered_names : std::vector{output.cubin}) {
    try {
      return read_cubin(part);
    } catch (const InvalidArgument&) {
      continue;
    }
  }
  return std::nullopt;
}

int64_t bytes_of(const std::vector<CacheFile>& files) {
  int64_t bytes = 0;
  for (const CacheFile& file : files) bytes += file.bytes;
  return bytes;
}

}  // namespace

std::optional<NvrtcOutput> CacheFolder::load(const std::string& key) const {
  const auto file = file_at(kernels_ / file_name(key));
  if (!file || !file->why_ignored.empty()) return std::nullopt;
  try {
    NvrtcOutput output = read_entry(file->path);
    if (now() - file->last_used > kUseResolution) utimensat(AT_FDCWD, file->path.c_str(), nullptr, 0);
    return output;
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

void CacheFolder::store(const std::string& key, const NvrtcOutput& output, std::optional<int64_t> limit_bytes) const {
  ArchiveWriter out(kEntryFormat);
  for (const std::string* field : {&key, &output.log, &output.ptx, &output.cubin, &output.lto_ir}) out.text(*field);
  out.count(output.lowered_names.size());
  for (const std::string& name : output.lowered_names) out.text(name);
  const std::string bytes = std::move(out).finish();
  const fs::path path = kernels_ / file_name(key);
  std::error_code ignored;
  fs::create_directories(kernels_.parent_path(), ignored);
  mkdir(kernels_.c_str(), S_IRWXU);
  try {
    write_file(path, bytes);
    fs::permissions(path, fs::perms::others_write, fs::perm_options::remove, ignored);
    if (limit_bytes) enforce(*limit_bytes, static_cast<int64_t>(bytes.size()));
  } catch (const Error&) {
    return;
  }
}

// Measuring the folder takes a system call for each file, so a process does it at its first write, and again once it
// has used up the room that it saw. Others write too, so it never counts on more than a tenth of the limit.
void CacheFolder::enforce(int64_t limit_bytes, int64_t added_bytes) const {
  struct Rooms {
    ForkSafeMutex mutex;
    std::map<std::pair<fs::path, int64_t>, int64_t> bytes;
  };
  static auto* rooms = new Rooms;
  const std::scoped_lock lock(rooms->mutex);
  int64_t& room_bytes = rooms->bytes[{kernels_, limit_bytes}];
  room_bytes -= added_bytes;
  if (room_bytes >= 0) return;
  const int64_t step_bytes = limit_bytes / 10;
  const int64_t used_bytes = bytes_of(files());
  room_bytes = used_bytes > limit_bytes ? step_bytes : std::min(step_bytes, limit_bytes - used_bytes);
  remove(used_bytes > limit_bytes ? surplus({.keep_bytes = limit_bytes - step_bytes}) : std::vector<CacheFile>());
}

std::vector<CacheFile> CacheFolder::files() const {
  std::vector<CacheFile> files = entries_in(kernels_);
  std::ranges::sort(files, [](const CacheFile& left, const CacheFile& right) {
    return std::tie(right.last_used, left.path) < std::tie(left.last_used, right.path);
  });
  return files;
}

CacheContents CacheFolder::contents(const CacheFile& file) {
  if (!file.why_ignored.empty()) return {.why_ignored = file.why_ignored};
  NvrtcOutput output;
  try {
    output = read_entry(file.path);
  } catch (const InvalidArgument& error) {
    return {.why_ignored = error.what()};
  }
  const auto image = cubin_in(output);
  const bool from_nvrtc = !output.cubin.empty() && !output.lowered_names.empty();
  if (!image && from_nvrtc) return {.kernel = "(host launcher)"};
  if (!image) return {.kernel = output.lto_ir.empty() ? "" : "(LTO-IR)"};
  std::vector<std::string> names;
  for (const auto& [symbol, entry] : image->kernels) {
    if (!from_nvrtc || symbol == output.lowered_names.front()) names.push_back(plain_name(symbol));
  }
  return {.kernel = join(names), .arch = image->arch.name()};
}

std::vector<CacheFile> CacheFolder::surplus(const PruneRule& rule) const {
  std::vector<CacheFile> surplus;
  int64_t newer_bytes = 0;
  for (CacheFile& file : files()) {
    newer_bytes += file.bytes;
    const bool too_old = rule.unused_for && now() - file.last_used >= *rule.unused_for;
    if (too_old || (rule.keep_bytes && newer_bytes > *rule.keep_bytes)) surplus.push_back(std::move(file));
  }
  return surplus;
}

void CacheFolder::remove(const std::vector<CacheFile>& files) const {
  remove_abandoned_writes(kernels_, is_entry);
  std::error_code failure;
  std::string stuck;
  for (const CacheFile& file : files) {
    fs::remove(file.path, failure);
    if (failure) stuck = concat(file.path.string(), ": ", failure.message());
  }
  if (!stuck.empty()) throw Error("cannot remove ", stuck);
}

}  // namespace cubind
