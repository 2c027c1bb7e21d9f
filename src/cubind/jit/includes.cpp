#include "cubind/jit/includes.h"

#include <algorithm>
#include <deque>
#include <map>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/base/hash.h"
#include "cubind/driver/toolkit.h"
#include "cubind/jit/embedded.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

/// Skips blanks, spliced line ends and block comments.
std::string_view skip_blanks(std::string_view text) {
  while (true) {
    if (text.starts_with(' ') || text.starts_with('\t') || text.starts_with("\\\n") || text.starts_with("\\\r\n")) {
      text.remove_prefix(text.front() == '\\' ? text.find('\n') + 1 : 1);
    } else if (const size_t end = text.starts_with("/*") ? text.find("*/", 2) : text.npos; end != text.npos) {
      text.remove_prefix(end + 2);
    } else {
      return text;
    }
  }
}

/// What follows each `#include`, `#include_next` and `__has_include(`.
std::vector<std::string_view> include_operands(std::string_view text) {
  std::vector<std::string_view> operands;
  for (size_t at = text.find('#'); at != text.npos; at = text.find('#', at + 1)) {
    std::string_view rest = skip_blanks(text.substr(at + 1));
    if (!rest.starts_with("include")) continue;
    const std::string_view before = trim(text.substr(0, at).substr(text.rfind('\n', at) + 1));
    if (!before.empty() && !before.ends_with("*/") && before != "\xEF\xBB\xBF") continue;
    rest.remove_prefix(rest.starts_with("include_next") ? 12 : 7);
    operands.push_back(skip_blanks(rest));
  }
  constexpr std::string_view kTest = "__has_include";
  for (size_t at = text.find(kTest); at != text.npos; at = text.find(kTest, at + 1)) {
    const std::string_view rest = skip_blanks(text.substr(at + kTest.size()));
    if (rest.starts_with('(')) operands.push_back(skip_blanks(rest.substr(1)));
  }
  return operands;
}

class Scanner {
 public:
  explicit Scanner(const Source& source) : own_dirs_(source.include_dirs.size()) {
    result_.search_dirs = source.include_dirs;
    scan(source.text, {});
  }

  Includes finish() && {
    for (; !pending_.empty(); pending_.pop_front()) {
      const File file = pending_.front();
      const std::string text =
          file.embedded ? std::string(file.embedded->bytes) : read_file(file.path, kMaxSourceBytes);
      record_ += digest_of(text);
      scan(text, file);
    }
    result_.digest = digest_of(record_);
    return std::move(result_);
  }

 private:
  struct File {
    fs::path path;
    const EmbeddedFile* embedded = nullptr;
    bool in_toolkit = false;
  };

  void scan(std::string_view text, const File& parent) {
    for (const std::string_view operand : include_operands(text)) {
      const bool quoted = operand.starts_with('"');
      const size_t end = operand.find_first_of(quoted ? "\"\n" : ">\n", 1);
      if ((quoted || operand.starts_with('<')) && end != operand.npos) {
        follow(std::string(operand.substr(1, end - 1)), quoted, parent);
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
      if (visit({.path = name, .embedded = &*found}, name)) {
        result_.embedded.push_back({.name = found->name.data(), .text = found->bytes.data()});
      }
      return;
    }
    if (!toolkit_added_) std::ranges::copy(toolkit_include_dirs(), std::back_inserter(result_.search_dirs));
    toolkit_added_ = true;
    // NVRTC looks beside the includer for a quoted name, and for the main source that is the working folder.
    if (quoted || name.starts_with('/')) try_file(parent.path.parent_path() / name, parent.in_toolkit);
    for (size_t dir = 0; dir < result_.search_dirs.size(); ++dir) {
      try_file(result_.search_dirs[dir] / name, dir >= own_dirs_);
    }
  }

  void try_file(const fs::path& path, bool in_toolkit) {
    std::error_code failure;
    if (!fs::is_regular_file(path, failure)) return;
    visit({.path = path, .in_toolkit = in_toolkit}, fs::canonical(path, failure));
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
};

}  // namespace

Includes scan_includes(const Source& source) { return Scanner(source).finish(); }

}  // namespace cubind
