// The key covers what the scan of includes reaches. Which other files nvcc reads is known only once it has run, so each
// entry lists those with a digest of their sizes and times. An entry that no longer matches leads to the next key.
#include <algorithm>
#include <set>

#include "cubind/base/error.h"
#include "cubind/base/hash.h"
#include "cubind/base/settings.h"
#include "cubind/driver/toolkit.h"
#include "cubind/jit/cache.h"
#include "cubind/jit/nvcc.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

/// Raise it when the same key would give another entry.
constexpr int kNvccEntryVersion = 2;

/// A file that is missing has one too.
std::string stamp_of(const fs::path& file) {
  std::error_code ignored;
  return concat(file, " ", fs::file_size(file, ignored), " ",
                fs::last_write_time(file, ignored).time_since_epoch().count(), "\n");
}

std::string compiler_identity(const fs::path& nvcc) {
  const fs::path bin = nvcc.parent_path();
  const std::vector<fs::path> dirs = program_dirs_setting();
  std::error_code ignored;
  const auto gcc = std::ranges::find_if(dirs, [&](const fs::path& dir) { return fs::exists(dir / "gcc", ignored); });
  return concat(stamp_of(nvcc), stamp_of(bin / "ptxas"), stamp_of(bin / "../nvvm/bin/cicc"),
                gcc != dirs.end() ? stamp_of(*gcc / "gcc") : "", nvcc_variables_setting());
}

std::string nvcc_key(std::string_view purpose, const Source& source, const Includes& includes, std::string_view suffix,
                     Arch arch) {
  const auto nvcc = find_toolkit_program("nvcc");
  if (!nvcc) throw Unsupported(source.file, " has host code, and nvcc was not found; ", kNvccWayOut);
  std::string key = concat("nvcc ", kNvccEntryVersion, " ", purpose, " ", arch.name(), digest_of(source.text),
                           digest_of(suffix), includes.digest, digest_of(compiler_identity(*nvcc)));
  for (const auto& [name, value] : source.defines) key += concat("\ndefine ", name, "=", value);
  for (const std::string& option : source.options) key += "\noption " + option;
  return digest_of(key);
}

/// Of the files, one on each line. A new namesake in the source's own folders may hide one, so that counts too.
std::string state_of(const std::string& files, const Source& source) {
  std::string state;
  std::istringstream lines(files);
  for (std::string file; std::getline(lines, file);) {
    state += stamp_of(file);
    std::error_code ignored;
    for (const fs::path& dir : source.include_dirs) {
      state += fs::exists(dir / fs::path(file).filename(), ignored) ? '1' : '0';
    }
  }
  return digest_of(state);
}

std::vector<fs::path> unscanned_files(const NvccJob& job, const Includes& includes) {
  std::error_code ignored;
  std::set<fs::path> seen;
  for (const fs::path& file : includes.own_files) seen.insert(fs::canonical(file, ignored));
  std::vector<fs::path> files;
  for (const fs::path& file : job.files_read()) {
    if (seen.insert(fs::canonical(file, ignored)).second) files.push_back(file);
  }
  return files;
}

/// A file was saved during the compilation, so the result may not be what an entry would describe.
struct FilesChanged : std::exception {};

}  // namespace

std::shared_ptr<const NvrtcOutput> cached_nvcc(std::string_view purpose, const Source& source, std::string_view suffix,
                                               Arch arch, const std::function<NvrtcOutput(NvccJob&)>& compile) {
  Source whole = source;
  whole.text += concat("\n\n", suffix);
  const Includes includes = scan_includes(whole);
  std::string key = nvcc_key(purpose, source, includes, suffix, arch);
  std::shared_ptr<const NvrtcOutput> fresh;
  const auto make_entry = [&] {
    const auto start = fs::file_time_type::clock::now();
    NvccJob job(source, includes, suffix, arch);
    NvrtcOutput output = compile(job);
    fresh = std::make_shared<const NvrtcOutput>(output);
    std::string files;
    bool changed = !includes.complete || scan_includes(whole).digest != includes.digest;
    for (const fs::path& file : unscanned_files(job, includes)) {
      std::error_code failure;
      const auto written = fs::last_write_time(file, failure);
      changed = changed || failure || (written >= start && written <= fs::file_time_type::clock::now());
      files += file.string() + '\n';
    }
    if (changed) throw FilesChanged();
    output.lowered_names.insert(output.lowered_names.end(), {files, state_of(files, source)});
    return output;
  };
  while (!fresh) {
    try {
      const auto entry = cached(key, make_entry);
      const std::vector<std::string>& names = entry->lowered_names;
      const std::string state = state_of(names.at(names.size() - 2), source);
      if (state == names.back()) return entry;
      key = digest_of(key + state);
    } catch (const FilesChanged&) {  // NOLINT(bugprone-empty-catch): a thread that only waited for it tries again.
    }
  }
  return fresh;
}

}  // namespace cubind
