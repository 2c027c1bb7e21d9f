// Compiles an op's portable kernels during the build, so that the build needs no nvcc.
// Usage: cubind_precompile SOURCE INCLUDE_DIR DEPFILE OUTPUT... [-DNAME=VALUE...], where each OUTPUT is named like
// sm_90.cubin or sm_90.ptx, all for one architecture.
#include <algorithm>
#include <iostream>
#include <set>
#include <span>
#include <sstream>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/driver/nvrtc.h"
#include "cubind/jit/source.h"

namespace {

namespace fs = std::filesystem;

/// Adds the file and the headers of ours that it reaches, which NVRTC cannot list.
void add_sources(const fs::path& file, const fs::path& include_dir, std::set<fs::path>& found) {
  if (!found.insert(file).second) return;
  std::istringstream text(cubind::read_file(file, cubind::kMaxSourceBytes));
  for (std::string line; std::getline(text, line);) {
    if (!line.starts_with("#include \"cubind/")) continue;
    const size_t start = line.find('"') + 1;
    add_sources(include_dir / line.substr(start, line.find('"', start) - start), include_dir, found);
  }
}

std::string escaped_for_make(const fs::path& path) {
  std::string text;
  for (const char letter : path.string()) {
    if (letter == ' ' || letter == '#') text += '\\';
    if (letter == '$') text += '$';
    text += letter;
  }
  return text;
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 5) throw cubind::InvalidArgument("usage: cubind_precompile SOURCE INCLUDE_DIR DEPFILE OUTPUT... [-D...]");
  std::vector<std::string> options = {"--std=c++20", std::string("-I") + arguments[2]};
  std::vector<fs::path> outputs;
  for (const std::string_view argument : std::span(arguments + 4, arguments + count)) {
    if (argument.starts_with("-D")) {
      options.emplace_back(argument);
    } else {
      outputs.emplace_back(argument);
    }
  }
  const auto is_ptx = [](const fs::path& output) { return output.extension() == ".ptx"; };
  const std::string sm = outputs.at(0).stem().string().substr(3);
  options.push_back((std::ranges::all_of(outputs, is_ptx) ? "-arch=compute_" : "-arch=sm_") + sm);
  const cubind::NvrtcOutput compiled =
      cubind::run_nvrtc({.text = cubind::read_file(arguments[1], cubind::kMaxSourceBytes),
                         .file_name = "portable.cu",
                         .options = options});
  if (!compiled.succeeded) throw cubind::CompileError(arguments[1], ":\n", compiled.log);
  std::cerr << compiled.log;
  for (const fs::path& output : outputs) cubind::write_file(output, is_ptx(output) ? compiled.ptx : compiled.cubin);

  std::set<fs::path> sources;
  add_sources(arguments[1], arguments[2], sources);
  std::string rule = escaped_for_make(outputs[0]) + ":";
  for (const fs::path& source : sources) rule += " " + escaped_for_make(source);
  cubind::write_file(arguments[3], rule + "\n");
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
