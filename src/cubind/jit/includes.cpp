#include "cubind/jit/includes.h"

#include <algorithm>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <utility>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/hash.h"
#include "cubind/driver/toolkit.h"
#include "cubind/jit/directives.h"
#include "cubind/jit/embedded.h"
#include "cubind/jit/standard_headers.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

bool needs_recoding(std::string text) {
  const std::string normal = normalize_source(text);
  std::erase(text, '\r');
  return text != normal;
}

class Scanner {
 public:
  explicit Scanner(const Source& source, const std::optional<fs::path>& cutlass = {})
      : own_dirs_(source.include_dirs.size()) {
    result_.search_dirs = source.include_dirs;
    if (cutlass) result_.search_dirs.push_back(*cutlass);
    scan(source.text, {});
  }

  Includes finish() && {
    for (; !pending_.empty(); pending_.pop_front()) {
      File file = pending_.front();
      std::string text = file.embedded ? std::string(file.embedded->bytes) : read_file(file.path, kMaxSourceBytes);
      record_ += digest_of(text);
      if (!file.embedded && !file.in_toolkit) result_.own_files.push_back(file.path);
      if (!file.embedded && !file.in_toolkit && needs_recoding(text)) {
        text = normalize_source(text);
        file.recoded = true;
        std::error_code ignored;
        recoded_[fs::canonical(file.path, ignored)] = text;
      }
      scan(text, file);
    }
    serve_recoded();
    result_.digest = digest_of(record_);
    return std::move(result_);
  }

 private:
  struct File {
    fs::path path;
    const EmbeddedFile* embedded = nullptr;
    bool in_toolkit = false;
    bool recoded = false;
  };

  void scan(std::string_view text, const File& parent) {
    using enum Inclusion::Form;
    for (const auto& [form, name] : inclusions_in(text)) {
      if (form == kQuoted || form == kAngled) {
        follow(std::string(name), form == kQuoted, parent);
      } else if (form == kStandard && result_.cutlass == Includes::Cutlass::kFound) {
        follow(concat("cuda/std/", name), false, parent);
      } else if (!parent.in_toolkit) {
        result_.complete = false;
      }
    }
  }

  /// Every file of that name on the path counts, which covers `#include_next`.
  void follow(const std::string& name, bool quoted, const File& parent) {
    record_ += name + '\n';
    const auto headers = embedded_headers();
    if (const auto found = std::ranges::find(headers, name, &EmbeddedFile::name); found != headers.end()) {
      return serve(*found);
    }
    if (!std::exchange(toolkit_added_, true)) {
      for (const fs::path& dir : toolkit_include_dirs()) result_.search_dirs.push_back(fs::absolute(dir));
    }
    if (result_.cutlass == Includes::Cutlass::kUnused && (name.starts_with("cute/") || name.starts_with("cutlass/"))) {
      const bool found = std::ranges::any_of(result_.search_dirs, has_cutlass);
      result_.cutlass = found ? Includes::Cutlass::kFound : Includes::Cutlass::kMissing;
    }
    // NVRTC looks beside the includer for a quoted name. The main source and embedded headers are in no folder.
    const bool on_disk = parent.path.is_absolute();
    if ((quoted && on_disk) || name.starts_with('/')) {
      const bool found = try_file(parent.path.parent_path(), name, parent.in_toolkit);
      if (found && parent.recoded) beside_recoded_.insert(name);
    }
    for (size_t dir = 0; dir < result_.search_dirs.size(); ++dir) {
      try_file(result_.search_dirs[dir], name, dir >= own_dirs_);
    }
    // CUDA's own headers name standard ones only for the host, and following them all would slow every scan.
    if (!parent.in_toolkit) follow_standard(name, parent);
  }

  void follow_standard(const std::string& name, const File& parent) {
    if (name == "cuda.h") {
      result_.has_driver_header = true;
      for (const char* needed : {"stdint.h", "stdlib.h"}) follow(needed, false, parent);
    }
    const EmbeddedFile* standard = files_by_name_.contains(name) ? nullptr : standard_header(name);
    if (standard == nullptr) return;
    result_.has_standard_headers = true;
    serve(*standard);
  }

  void serve(const EmbeddedFile& file) {
    if (visit({.path = file.name, .embedded = &file}, std::string(file.name))) {
      result_.embedded.push_back({.name = file.name.data(), .text = file.bytes.data()});
    }
  }

  bool try_file(const fs::path& dir, const std::string& name, bool in_toolkit) {
    std::error_code failure;
    if (!fs::is_regular_file(dir / name, failure)) return false;
    const std::string identity = fs::canonical(dir / name, failure);
    files_by_name_[name].insert(identity);
    visit({.path = dir / name, .in_toolkit = in_toolkit}, identity);
    return true;
  }

  /// NVRTC knows a header in memory by its name alone, and gives it no folder in which to find its neighbours.
  void serve_recoded() {
    for (const auto& [name, files] : files_by_name_) {
      const auto file = std::ranges::find_if(files, [&](const std::string& path) { return recoded_.contains(path); });
      if (file == files.end() && !beside_recoded_.contains(name)) continue;
      if (files.size() > 1) {
        throw CompileError(name, " can mean ", join(files, " or "), ", which NVRTC can tell apart only if ",
                           recoded_.begin()->first, " is saved as UTF-8 with no byte order mark, and LF or CRLF");
      }
      result_.recoded[name] = file != files.end() ? recoded_[*file] : concat("#include \"", *files.begin(), "\"\n");
    }
  }

  /// Records which file a name led to, by the order in which files were first met. True if it is new.
  bool visit(File file, const std::string& identity) {
    const auto [entry, fresh] = numbers_.emplace(identity, numbers_.size());
    record_ += std::to_string(entry->second) + ',';
    if (numbers_.size() > kMaxIncludedFiles)
      throw InvalidArgument("a source may include ", kMaxIncludedFiles, " files");
    if (fresh) pending_.push_back(std::move(file));
    return fresh;
  }

  Includes result_;
  size_t own_dirs_;
  bool toolkit_added_ = false;
  std::string record_;
  std::deque<File> pending_;
  std::map<std::string, size_t> numbers_;
  std::map<std::string, std::set<std::string>> files_by_name_;
  std::map<std::string, std::string> recoded_;  ///< The text, by file.
  std::set<std::string> beside_recoded_;
};

}  // namespace

Includes scan_includes(const Source& source) {
  Includes includes = Scanner(source).finish();
  if (includes.cutlass != Includes::Cutlass::kMissing) return includes;
  const auto cutlass = cutlass_include_dir();
  return cutlass ? Scanner(source, cutlass).finish() : includes;
}

}  // namespace cubind
