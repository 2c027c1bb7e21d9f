#include "cubind/base/settings.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "cubind/base/error.h"

namespace cubind {
namespace {

/// As Emulation::parse takes it. Empty outside any EmulationScope.
thread_local std::string scoped_emulation;

/// Env files and service units pass quotes through as they are.
std::optional<std::string> variable(const char* name) {
  const char* value = std::getenv(name);
  if (value == nullptr || unquote(value).empty()) return std::nullopt;
  return std::string(unquote(value));
}

std::string choice(const char* name, const std::vector<std::string>& choices, const std::string& otherwise) {
  const auto value = variable(name);
  if (!value) return otherwise;
  std::string chosen = normalize_choice(*value);
  if (std::ranges::find(choices, chosen) == choices.end()) {
    throw InvalidArgument(name, "=", *value, " is unknown; the choices are ", join(choices));
  }
  return chosen;
}

std::optional<std::filesystem::path> path_variable(const char* name) {
  const auto value = variable(name);
  if (!value) return std::nullopt;
  const auto home = variable("HOME");
  if (home && (*value == "~" || value->starts_with("~/"))) return *home + value->substr(1);
  return *value;
}

/// Each "NAME=value", with its terminating zero, and then the thread's own setting.
template <class Visitor>
void for_each_raw_setting(const Visitor& visit) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const char* text = *entry;
    if (text[0] == 'C' && text[1] == 'U' && text[2] == 'B') visit(std::string_view(text, std::strlen(text) + 1));
  }
  visit(scoped_emulation);
}

}  // namespace

PlanSettings PlanSettings::from_environment() {
  PlanSettings settings;
  settings.backend = choice("CUBIND_BACKEND", {"auto", "tuned", "portable"}, "auto");
  const std::string policy = choice("CUBIND_ON_FALLBACK", {"ignore", "warn", "error"}, "warn");
  if (policy == "ignore") settings.on_fallback = FallbackPolicy::kIgnore;
  if (policy == "error") settings.on_fallback = FallbackPolicy::kError;
  if (const auto arch = variable("CUBIND_ARCH")) {
    try {
      settings.arch = Arch::parse(*arch);
    } catch (const InvalidArgument& error) {
      throw InvalidArgument("CUBIND_ARCH: ", error.what());
    }
  }
  settings.use_tunings = choice("CUBIND_TUNINGS", {"on", "off"}, "on") == "on";
  settings.tuning_dir = path_variable("CUBIND_TUNING_DIR");
  settings.emulation = emulation_setting();
  return settings;
}

PlanSettings PlanSettings::for_emulator() const {
  PlanSettings settings = *this;
  if (emulation) settings.arch = emulation->gpu().arch;
  return settings;
}

std::optional<Emulation> emulation_setting() {
  if (!scoped_emulation.empty()) return Emulation::parse(scoped_emulation);
  const auto value = variable("CUBIND_EMULATE");
  try {
    return value ? Emulation::parse(*value) : std::nullopt;
  } catch (const InvalidArgument& error) {
    throw InvalidArgument("CUBIND_EMULATE: ", error.what());
  }
}

EmulationScope::EmulationScope(const std::optional<Emulation>& emulation)
    : outer_(std::exchange(scoped_emulation, emulation ? emulation->text() : "off")) {}

EmulationScope::~EmulationScope() { scoped_emulation = std::move(outer_); }

std::string raw_settings() {
  std::string raw;
  for_each_raw_setting([&](std::string_view entry) { raw += entry; });
  return raw;
}

bool raw_settings_are(std::string_view raw) {
  bool same = true;
  for_each_raw_setting([&](std::string_view entry) {
    same = same && raw.starts_with(entry);
    if (same) raw.remove_prefix(entry.size());
  });
  return same && raw.empty();
}

std::optional<std::filesystem::path> cache_dir_setting() {
  if (auto dir = path_variable("CUBIND_CACHE_DIR")) return dir;
  if (const auto dir = path_variable("XDG_CACHE_HOME"); dir && dir->is_absolute()) return *dir / "cubind";
  if (const auto home = path_variable("HOME")) return *home / ".cache" / "cubind";
  return std::nullopt;
}

std::optional<int64_t> cache_limit_setting() {
  const std::string value = variable("CUBIND_CACHE_LIMIT").value_or("2GiB");
  if (normalize_choice(value) == "none") return std::nullopt;
  try {
    return parse_bytes(value, "CUBIND_CACHE_LIMIT");
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(error.what(), ", or none for no limit");
  }
}

// A bare number is refused: whoever writes 0 for "no limit", or 5 for gigabytes, would empty the cache.
int64_t parse_bytes(std::string_view text, std::string_view what) {
  const std::string size = normalize_choice(text);
  const char* end = size.data() + size.size();
  double count = -1;
  const std::string_view unit = trim({std::from_chars(size.data(), end, count, std::chars_format::fixed).ptr, end});
  double unit_bytes = unit == "b" ? 1 : 0;
  int power = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    if (unit == prefix || unit == prefix + "b") unit_bytes = std::pow(1000.0, power);
    if (unit == prefix + "i" || unit == prefix + "ib") unit_bytes = std::pow(1024.0, power);
    ++power;
  }
  if (unit_bytes > 0 && count >= 0 && count * unit_bytes < 0x1p62) return std::llround(count * unit_bytes);
  throw InvalidArgument(what, " is \"", text, "\"; write a size with its unit, such as 500MB or 2GiB");
}

std::optional<std::filesystem::path> nvrtc_path_setting() { return path_variable("CUBIND_NVRTC_PATH"); }

std::optional<std::filesystem::path> cutlass_path_setting() { return path_variable("CUBIND_CUTLASS_PATH"); }

std::filesystem::path temporary_dir_setting() { return path_variable("TMPDIR").value_or("/tmp"); }

std::vector<std::filesystem::path> toolkit_roots_setting() {
  std::vector<std::filesystem::path> roots;
  for (const char* name : {"CUDA_HOME", "CUDA_PATH"}) {
    if (const auto root = path_variable(name)) roots.push_back(*root);
  }
  if (roots.empty()) roots.emplace_back("/usr/local/cuda");
  return roots;
}

std::string nvcc_variables_setting() {
  std::string text;
  for (const char* name : {"NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "CPATH", "CPLUS_INCLUDE_PATH",
                           "LIBRARY_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "PTXAS_FLAGS", "CUDAFE_FLAGS"}) {
    text += concat(name, "=", variable(name).value_or(""), "\n");
  }
  return text;
}

std::vector<std::filesystem::path> program_dirs_setting() {
  std::vector<std::filesystem::path> dirs;
  std::istringstream list(variable("PATH").value_or(""));
  for (std::string dir; std::getline(list, dir, ':');) {
    if (!dir.empty()) dirs.emplace_back(dir);
  }
  return dirs;
}

}  // namespace cubind
