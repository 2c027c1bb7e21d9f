#include "cubind/jit/diagnostics.h"

#include <algorithm>
#include <charconv>

#include "cubind/base/error.h"
#include "cubind/driver/toolkit.h"
#include "cubind/jit/kernel_names.h"

namespace cubind {
namespace {

int64_t number_before(std::string_view line, std::string_view label) {
  const std::string_view start = line.substr(0, line.find(label));
  const std::string_view digits = start.substr(start.find_last_not_of("0123456789") + 1);
  int32_t value = 0;  // A longer number is text that the log quotes.
  std::from_chars(digits.data(), digits.data() + digits.size(), value);
  return value;
}

/// A note says only "at line 12" of the file that its diagnostic is in. This adds the name where that is the source.
std::string with_named_lines(std::string_view log) {
  constexpr std::string_view kNote = "at line ";
  std::string result;
  bool in_source = false;
  std::istringstream lines{std::string(log)};
  for (std::string line; std::getline(lines, line); result += line + '\n') {
    if (!line.empty() && line[0] != ' ') in_source = line.starts_with(kProgramName);
    for (size_t at = line.find(kNote); in_source && at != line.npos; at = line.find(kNote, at + 1)) {
      const size_t end = std::min(line.find_first_not_of("0123456789", at + kNote.size()), line.size());
      if (end > at + kNote.size() && line.compare(end, 4, " of ") != 0) line.insert(end, concat(" of ", kProgramName));
    }
  }
  return result;
}

/// As NVRTC or gcc names it.
std::optional<std::string_view> missing_header(std::string_view log) {
  constexpr std::string_view kLabel = "open source file \"";
  if (const size_t at = log.find(kLabel); at != log.npos) {
    log.remove_prefix(at + kLabel.size());
    return log.substr(0, log.find('"'));
  }
  constexpr std::string_view kFatal = "fatal error: ";
  const size_t end = log.find(": No such file or directory");
  const size_t at = log.rfind(kFatal, end);
  if (end == log.npos || at == log.npos) return std::nullopt;
  return log.substr(at + kFatal.size(), end - at - kFatal.size());
}

/// Whether the first error is in the text that names the function, and not in the source.
bool is_about_the_name(std::string_view log) {
  const size_t error = log.find("error");
  if (error == log.npos) return false;
  const std::string_view before = log.substr(0, error);
  return before.find("__nv_name_map") != log.npos || before.substr(before.rfind('\n') + 1).starts_with(kProbeName);
}

std::string failure_text(std::string_view log, const Source& source, std::string_view name) {
  std::string message = concat("cannot compile ", name, ":\n", trim(localize_log(log, source)));
  if (!missing_header(log)) return message;
  return concat(message, "\nPass the header's folder in include_dirs. CUDA's own headers are in the packages ",
                "nvidia-cuda-runtime, nvidia-cuda-crt and nvidia-cuda-cccl, and a library's in its own, such as ",
                "nvidia-cublas");
}

}  // namespace

std::string localize_log(std::string_view raw_log, const Source& source) {
  const std::string named = with_named_lines(raw_log);
  std::string_view log = named;
  std::string result;
  for (size_t at = log.find(kProgramName); at != log.npos; at = log.find(kProgramName)) {
    std::string_view before = log.substr(0, at);
    log.remove_prefix(at + kProgramName.size());
    // NVRTC writes "name(12)", and in the notes of a template "at line 12 of name".
    int64_t line = 0;
    if (log.starts_with('(') && log.find(')') != log.npos) {
      line = number_before(log, ")");
      log.remove_prefix(log.find(')') + 1);
    } else if (const size_t end = log.find_first_not_of("0123456789", 1); log.starts_with(':') && end != log.npos) {
      line = number_before(log.substr(0, end), "\n");  // gcc writes "name:12".
      if (line > 0) log.remove_prefix(end);
    } else if (const size_t note = before.rfind("line "); note != before.npos && before.ends_with(" of ")) {
      line = number_before(before.substr(note), " of ");
      if (line > 0) before = before.substr(0, note);
    }
    result += concat(before, source.file, line > 0 ? concat(":", line + source.first_line - 1) : "");
  }
  return result.append(log);
}

std::string explain_failure(std::string_view log, const Source& source, std::string_view kernel) {
  std::string message = failure_text(log, source, kernel);
  if (!is_about_the_name(log)) return message;
  if (log.find(kProbeName) != log.npos && log.find("overloaded function") != log.npos) {
    message +=
        concat("\nIf a function shares the name, add the kernel's parameters, as in \"", kernel, "(float*, int)\"");
  }
  const std::vector<std::string> known = declared_kernels(source.text);
  return concat(message, "\n\"", kernel, "\" must name one __global__ function of ", source.file,
                ", with its namespace and all its template arguments", known.empty() ? "" : "; it has ", join(known));
}

std::string explain_launcher_failure(std::string_view log, const Source& source, std::string_view launcher) {
  std::string message = failure_text(log, source, launcher);
  if (log.find("undefined reference") != log.npos) {
    return concat(message, "\nInclude the file that defines it, or name its library in options, with -L and -l");
  }
  if (!is_about_the_name(log)) return message;
  return concat(message, "\n\"", launcher, "\" must name one host function of ", source.file,
                ", with its namespace and all its template arguments. For an overload or a method, add a function "
                "that calls it");
}

std::string_view first_error(std::string_view log) {
  log.remove_prefix(std::min(log.find(" error: "), log.size()));
  return log.substr(0, log.find('\n'));
}

bool is_about_host_functions(std::string_view log) { return log.find("not allowed in JIT mode") != log.npos; }

void refuse_missing_cutlass(std::string_view log, const Source& source) {
  const std::string_view header = missing_header(log).value_or("");
  if (!header.starts_with("cute/") && !header.starts_with("cutlass/")) return;
  if (std::ranges::any_of(source.include_dirs, has_cutlass) || cutlass_include_dir()) return;
  throw Unsupported(source.file, " includes CuTe or CUTLASS, whose headers are not installed; run ",
                    "pip install 'cubind[cutlass]', or set CUBIND_CUTLASS_PATH to a checkout of CUTLASS");
}

bool reports_only_after(std::string_view log, int64_t line) {
  std::istringstream lines{std::string(log)};
  for (std::string text; std::getline(lines, text);) {
    if (text.starts_with("__nv_name_map") || text.find("): ") == text.npos || text.starts_with(' ')) continue;
    if (!text.starts_with(kProgramName) || number_before(text, "): ") <= line) return false;
  }
  return true;
}

std::optional<Spills> spills_in_log(std::string_view log, std::string_view symbol) {
  const std::string heading = concat("Function properties for ", symbol, "\n");
  const size_t at = log.find(heading);
  if (at == log.npos) return std::nullopt;
  const std::string_view report = log.substr(at + heading.size());
  return Spills{.store_bytes = number_before(report, " bytes spill stores"),
                .load_bytes = number_before(report, " bytes spill loads")};
}

}  // namespace cubind
