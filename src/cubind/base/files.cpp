#include "cubind/base/files.h"

#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <fstream>
#include <random>
#include <utility>

#include "cubind/base/error.h"

namespace cubind {

std::string read_file(const std::filesystem::path& path, size_t limit_bytes) {
  const auto unreadable = [&](const std::error_code& why) {
    return InvalidArgument("cannot read ", path.string(), ": ", why.message());
  };
  // This refuses all but a regular file. Opening a pipe would wait.
  std::error_code failure;
  static_cast<void>(std::filesystem::file_size(path, failure));
  if (failure) throw unreadable(failure);
  // The size comes from the open file, since a writer may put another at its path at any time.
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = file.tellg();
  if (size < 0) throw unreadable({errno, std::generic_category()});
  if (std::cmp_greater(size, limit_bytes)) {
    throw InvalidArgument(path.string(), " has ", size, " bytes, and the limit is ", limit_bytes);
  }
  std::string bytes(size, '\0');
  if (!file.seekg(0).read(bytes.data(), size)) throw unreadable({errno, std::generic_category()});
  return bytes;
}

void write_file(const std::filesystem::path& path, std::string_view bytes) {
  // The process id alone is not unique on a folder that containers share.
  const std::filesystem::path aside = concat(path.string(), ".", getpid(), "-", std::random_device()(), ".tmp");
  std::ofstream file(aside, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
  std::error_code failure(file ? 0 : errno, std::generic_category());
  if (file) std::filesystem::rename(aside, path, failure);
  if (file && !failure) return;
  std::error_code ignored;
  std::filesystem::remove(aside, ignored);
  throw Error("cannot write ", path.string(), ": ", failure.message());
}

void remove_abandoned_writes(const std::filesystem::path& folder,
                             const std::function<bool(const std::filesystem::path&)>& is_ours) {
  namespace fs = std::filesystem;
  const auto too_old = fs::file_time_type::clock::now() - std::chrono::hours(1);
  std::error_code failure;
  for (fs::directory_iterator at(folder, failure); !failure && at != fs::end(at); at.increment(failure)) {
    const fs::path& aside = at->path();
    if (aside.extension() != ".tmp" || !is_ours(folder / aside.stem().stem())) continue;
    std::error_code ignored;
    if (at->is_regular_file(ignored) && at->last_write_time(ignored) < too_old) fs::remove(aside, ignored);
  }
}

}  // namespace cubind
