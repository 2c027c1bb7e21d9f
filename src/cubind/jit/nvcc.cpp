#include "cubind/jit/nvcc.h"

#include <algorithm>
#include <cctype>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/driver/toolkit.h"
#include "cubind/jit/diagnostics.h"
#include "cubind/jit/standard_headers.h"
#include "cubind/plan/kernel.h"

namespace cubind {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kWrongNvcc = "cubind needs nvcc 13";

/// nvcc puts its arguments into commands for a shell. Those in a file go to gcc alone, which reads them as text.
std::string gcc_arguments(const std::vector<std::string>& arguments) {
  std::string text;
  for (const std::string& argument : arguments) {
    for (const char letter : argument) text += {'\\', letter};
    text += '\n';
  }
  return text;
}

void check_nvcc_option(std::string_view option) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_=+.,/: ").find(static_cast<char>(letter)) != std::string::npos;
  };
  if (!std::ranges::all_of(option, is_plain)) {
    throw InvalidArgument("nvcc would give the option ", option, " to a shell; use letters, digits and -_=+.,/:");
  }
  // The cache would not see the file, and a launcher's default stream is the Plan's.
  for (const char* refused : {"-optf", "--options-file", "-default-stream", "--default-stream"}) {
    if (option.starts_with(refused)) throw InvalidArgument("the option ", option, " is not allowed; leave it out");
  }
}

/// The prerequisites in a rule for make.
std::vector<std::string> prerequisites_in(std::string_view rule) {
  std::vector<std::string> names;
  std::istringstream lines{std::string(rule.substr(std::min(rule.find('\n'), rule.size())))};
  for (std::string line; std::getline(lines, line);) {
    if (line.ends_with(" \\")) line.resize(line.size() - 2);
    for (size_t at = line.find("\\ "); at != line.npos; at = line.find("\\ ", at)) line.erase(at, 1);
    names.emplace_back(trim(line));
  }
  return names;
}

}  // namespace

bool has_nvcc() { return find_toolkit_program("nvcc").has_value(); }

NvccJob::NvccJob(const Source& source, const Includes& includes, std::string_view suffix, Arch arch)
    : source_(&source), nvcc_(find_toolkit_program("nvcc").value_or("nvcc")) {
  write(kSource, concat("#if __CUDACC_VER_MAJOR__ != 13\n#error ", kWrongNvcc, "\n#endif\n#line 1 \"", kProgramName,
                        "\"\n", source.text, "\n\n#line 1 \"", kProbeName, "\"\n", suffix));
  for (const auto& [name, text] : includes.embedded) {
    if (standard_header(name) == nullptr) write(concat("embedded/", name), text);
  }
  // NVIDIA's wheel has `lib` where nvcc looks for `lib64`.
  std::vector<std::string> for_gcc = {"-Iembedded", "-L" + (nvcc_.parent_path().parent_path() / "lib").string()};
  // nvcc's own headers must come before those of another CUDA.
  const std::vector<fs::path> toolkit = toolkit_include_dirs();
  for (const fs::path& dir : includes.search_dirs) {
    const bool is_toolkit = std::ranges::find(toolkit, dir) != toolkit.end();
    for_gcc.push_back((is_toolkit ? "-idirafter" : "-I") + dir.string());
  }
  for (const auto& [name, value] : source.defines) for_gcc.push_back(concat("-D", name, "=", value));
  const std::string target = concat("-gencode=arch=compute", arch.name().substr(2), ",code=", arch.name());
  options_ = {target, "--expt-relaxed-constexpr", "--extended-lambda", "-Xcompiler=@gcc_arguments"};
  for (const std::string& option : source.options) {
    if (option.starts_with("-D") && option.size() > 2) {
      for_gcc.push_back(option);
    } else if (option != "-default-device" && option != "--device-as-default-execution-space") {
      check_nvcc_option(option);
      options_.push_back(option);
    }
  }
  write("gcc_arguments", gcc_arguments(for_gcc));
}

bool NvccJob::run(std::vector<std::string> arguments) {
  if (std::ranges::find(arguments, kSource) == arguments.end()) return run_once(std::move(arguments));
  arguments.insert(arguments.end(), {"-MD", "-MF=rule"});
  const auto is_dialect = [](std::string_view option) {
    return option.starts_with("-std") || option.starts_with("--std");
  };
  if (std::ranges::any_of(options_, is_dialect)) return run_once(std::move(arguments));
  // Files are written for nvcc's own default, and some clash with C++20's library, as by a `lerp` of their own.
  arguments.emplace_back("--std=c++17");
  if (run_once(arguments)) return true;
  if (log_.find("): error") == std::string::npos) return false;
  log_.clear();
  arguments.back() = "--std=c++20";
  return run_once(std::move(arguments));
}

bool NvccJob::run_once(std::vector<std::string> arguments) {
  arguments.insert(arguments.end(), options_.begin(), options_.end());
  const ProgramOutput output = folder_.run(nvcc_, std::move(arguments));
  std::istringstream lines(output.text);
  for (std::string line; std::getline(lines, line);) {
    std::error_code ignored;
    if (!line.starts_with('/') || !fs::is_regular_file(line, ignored)) {
      log_ += line + '\n';
    } else if (line.ends_with(".a") || line.ends_with(".o")) {  // The linker lists its inputs, if asked to.
      libraries_.emplace_back(line);
    }
  }
  if (output.succeeded) return true;
  refuse_missing_cutlass(log_, *source_);
  for (const std::string_view sign :
       {kWrongNvcc, {"host compiler properties"}, {"unsupported GNU version"}, {"Unsupported gpu architecture"}}) {
    if (log_.find(sign) == log_.npos) continue;
    throw Unsupported(nvcc_.string(), " cannot be used: ", trim(log_), "\nTo compile host code, ", kNvccWayOut);
  }
  return false;
}

std::string NvccJob::read(std::string_view name) const { return read_file(folder_ / name, kMaxImageBytes); }

void NvccJob::write(std::string_view name, std::string_view bytes) const {
  fs::create_directories((folder_ / name).parent_path());
  write_file(folder_ / name, bytes);
}

std::vector<fs::path> NvccJob::files_read() const {
  std::vector<fs::path> files = libraries_;
  for (const std::string& name : prerequisites_in(fs::exists(folder_ / "rule") ? read("rule") : "")) {
    if (name.starts_with('/') && name != kProgramName) files.emplace_back(name);
  }
  return files;
}

}  // namespace cubind
