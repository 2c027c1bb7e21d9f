#include "cubind/jit/nvcc_kernels.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/jit/diagnostics.h"
#include "cubind/jit/layouts.h"
#include "cubind/jit/nvcc.h"
#include "cubind/jit/signature.h"

namespace cubind {
namespace {

/// nvcc cannot be asked for a symbol, but it writes those of an array's initializer into the PTX.
std::string symbol_probe(std::string_view addresses) {
  return concat("extern \"C\" { __device__ void* cubind_symbols[] = {", addresses, "}; }\n");
}

/// Takes the array out again, so that the cubin holds no kernel's address.
std::vector<std::string> take_symbols(std::string& ptx) {
  const size_t name = ptx.find(" cubind_symbols[");
  if (name == ptx.npos) return {};
  const size_t start = ptx.rfind('\n', name);
  const size_t opening = ptx.find('{', name) + 1;
  std::istringstream list(ptx.substr(opening, ptx.find('}', name) - opening));
  std::vector<std::string> symbols;
  for (std::string entry; std::getline(list, entry, ',');) {
    std::string_view symbol = trim(entry);
    if (symbol.starts_with("generic(")) symbol = symbol.substr(8, symbol.size() - 9);
    symbols.emplace_back(symbol);
  }
  if (ptx.find(".debug_info") == ptx.npos) ptx.erase(start, ptx.find('\n', name) - start);
  return symbols;
}

struct NamedKernel {
  std::string address;
  std::string type;
};

/// A kernel often shares its name with its launcher, and is then named with its parameters: "gelu(float*, int)".
NamedKernel parse_kernel_name(const std::string& name) {
  const size_t opening = name.find('(');
  if (!name.ends_with(')') || opening == name.npos) return {name, concat("decltype(", name, ")")};
  const std::string parameters = name.substr(opening);
  return {concat("static_cast<void (*)", parameters, ">(", name.substr(0, opening), ")"), "void" + parameters};
}

bool has_option(const Source& source, std::string_view brief, std::string_view full) {
  return std::ranges::any_of(source.options, [&](const auto& option) { return option == brief || option == full; });
}

}  // namespace

std::shared_ptr<const NvrtcOutput> layouts_from_nvcc(const Source& source, std::string_view prelude,
                                                     std::string_view type, Arch arch) {
  const std::string suffix = concat(prelude, kLayoutProbe, symbol_probe(concat("&", kLayoutProbeName, "<", type, ">")));
  return cached_nvcc("layouts", source, suffix, arch, [&](NvccJob& job) {
    std::vector<std::string> arguments = {"--ptx", "-o=out.ptx", std::string(NvccJob::kSource)};
    if (!has_option(source, "-G", "--device-debug")) arguments.emplace_back("-G");
    return NvrtcOutput{.succeeded = true, .ptx = job.run(arguments) ? job.read("out.ptx") : ""};
  });
}

std::shared_ptr<const NvrtcOutput> compile_with_nvcc(const Source& source, const std::string& kernel, Arch arch,
                                                     CompilerProduct product, std::string_view nvrtc_log) {
  const auto [address, type] = parse_kernel_name(kernel);
  if (product == CompilerProduct::kLayouts) return layouts_from_nvcc(source, "", type, arch);
  if (product == CompilerProduct::kLtoIr) throw Unsupported(kernel, " has no IR: nvcc compiles it, for its host code");
  if (!has_nvcc()) {
    const std::string failure = explain_failure(nvrtc_log, source, kernel);
    // After a typo, NVRTC takes the rest of a declaration for host code.
    if (!is_about_host_functions(first_error(nvrtc_log))) {
      throw CompileError(failure, "\nIf nvcc would compile this, ", kNvccWayOut);
    }
    throw Unsupported(source.file, " has host code, and nvcc was not found; ", kNvccWayOut, "\nNVRTC ", failure);
  }
  const std::string suffix =
      concat(kSignatureProbe, symbol_probe(concat("(void*)", address, ", &", kSignatureProbeName, "<", type, ">")));
  const bool adds_lines = arch.is_emulated && !has_option(source, "-G", "--device-debug") &&
                          !has_option(source, "-lineinfo", "--generate-line-info");
  const std::string purpose = adds_lines ? "kernel with lines in " + join(source.include_dirs, "\n") : "kernel";
  return cached_nvcc(purpose, source, suffix, arch, [&](NvccJob& job) {
    const auto run = [&](std::vector<std::string> arguments) {
      if (adds_lines) arguments.emplace_back("-lineinfo");
      if (!job.run(std::move(arguments))) throw CompileError(explain_failure(job.log(), source, kernel));
    };
    run({"--ptx", "-o=out.ptx", std::string(NvccJob::kSource)});
    NvrtcOutput output{.succeeded = true, .ptx = job.read("out.ptx")};
    output.lowered_names = take_symbols(output.ptx);
    if (output.lowered_names.size() != 2 || output.ptx.find(".entry " + output.lowered_names[0]) == std::string::npos) {
      throw CompileError(kernel, " of ", source.file, " is not a __global__ function; a host function goes to call");
    }
    job.write("out.ptx", output.ptx);
    job.write("ptxas_options", "--verbose --entry " + output.lowered_names[0]);
    run({"--cubin", "-o=out.cubin", "out.ptx", "-Xptxas=--options-file,ptxas_options"});
    output.cubin = job.read("out.cubin");
    output.log = job.log();
    return output;
  });
}

}  // namespace cubind
