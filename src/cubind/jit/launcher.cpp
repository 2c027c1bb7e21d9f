#include "cubind/jit/launcher.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/jit/compiler.h"
#include "cubind/jit/diagnostics.h"
#include "cubind/jit/embedded.h"
#include "cubind/jit/image_reader.h"
#include "cubind/jit/layouts.h"
#include "cubind/jit/nvcc.h"
#include "cubind/jit/nvcc_kernels.h"
#include "cubind/jit/signature.h"

namespace cubind {
namespace {

constexpr std::string_view kLauncherPrelude = "#include <cubind/jit/launcher/entry.cuh>\n";

/// The options that send the source's calls to each wrapper that guards.cuh defines.
std::string wrapping_options() {
  constexpr std::string_view kOpening = "\nCUBIND_WRAP(";
  const std::string_view text =
      std::ranges::find(embedded_headers(), "cubind/jit/launcher/guards.cuh", &EmbeddedFile::name)->bytes;
  std::string options = "--wrap=exit,--wrap=abort,--wrap=__assert_fail";
  for (size_t at = text.find(kOpening); at != text.npos; at = text.find(kOpening, at)) {
    at += kOpening.size();
    options += concat(",--wrap=", text.substr(at, text.find(',', at) - at));
  }
  return options;
}

/// The library takes the place of the cubin. The names are the symbol of the kernel that has the function's parameters,
/// and their sizes.
NvrtcOutput build_launcher(NvccJob& job, const Source& source, const std::string& name) {
  // Nothing else is exported, so libraries share no static variable, and what the function does not reach is dropped.
  job.write("exports", "{ global: cubind_start; cubind_launch; local: *; };");
  job.write("kept/ptx", "");
  std::vector<std::string> arguments = {
      "--shared",
      "-o=out.so",
      std::string(NvccJob::kSource),
      "--keep",
      "--keep-dir=kept",
      "-Xcompiler=-O2,-fPIC,-ffunction-sections,-fdata-sections",
      "-Xlinker=--version-script=exports,--gc-sections,--no-undefined,--strip-all,--trace," + wrapping_options()};
  const auto needs_device_link = [](std::string_view option) {
    return option.starts_with("-rdc") || option.starts_with("--relocatable-device-code");
  };
  if (std::ranges::none_of(source.options, needs_device_link)) arguments.emplace_back("--no-device-link");
  if (!job.run(arguments)) throw CompileError(explain_launcher_failure(job.log(), source, name));
  const ImageContents contents = read_ptx(job.read("kept/cubind_source.ptx"));
  // Its address is that of a stub, which C++ would call with no grid.
  if (std::ranges::any_of(contents.kernels, [&](const auto& kernel) { return plain_name(kernel.first) == name; })) {
    throw CompileError(name, " is a kernel; pass it to plan.launch");
  }
  for (const auto& [symbol, entry] : contents.kernels) {
    if (symbol.find("cubind_parameters") == symbol.npos) continue;
    return {.succeeded = true,
            .log = job.log(),
            .cubin = job.read("out.so"),
            .lowered_names = {symbol, join(entry.parameter_bytes, " ")}};
  }
  throw CompileError("nvcc does not tell the parameters of ", name, "; declare it for the device's pass too");
}

/// A shared library's work cannot be moved off the default stream, where it would race with the caller's.
void refuse_default_streams(const std::string& library, const std::string& name) {
  const auto imports = [&](std::string_view symbol) { return library.find(concat(symbol, '\0')) != library.npos; };
  for (const auto& [use, remedy] : {std::pair("cublasCreate_v2", "cublasSetStream_v2"),
                                    {"cudnnCreate", "cudnnSetStream"},
                                    {"cufftPlan1d", "cufftSetStream"},
                                    {"cufftPlan2d", "cufftSetStream"},
                                    {"cufftPlan3d", "cufftSetStream"},
                                    {"cufftPlanMany", "cufftSetStream"},
                                    {"cufftCreate", "cufftSetStream"},
                                    {"curandCreateGenerator", "curandSetStream"},
                                    {"cusolverDnCreate", "cusolverDnSetStream"},
                                    {"cusparseCreate", "cusparseSetStream"}}) {
    if (!imports(use) || imports(remedy)) continue;
    throw CompileError(name, " calls ", use, " but never ", remedy,
                       ", so that work would race with the caller's; take a cudaStream_t, and pass it on");
  }
}

}  // namespace

bool may_wait(const Image& library) {
  return library.kind == Image::Kind::kLauncher &&
         library.bytes.find("which a CUDA graph cannot hold") != std::string::npos;
}

Kernel compile_launcher(const Source& source, const std::string& name, Arch arch) {
  check_function_name(name);
  const std::string suffix = concat(kLauncherPrelude, "CUBIND_EXPORT_LAUNCHER(", name, ")\n");
  const auto built =
      cached_nvcc("launcher", source, suffix, arch, [&](NvccJob& job) { return build_launcher(job, source, name); });
  refuse_default_streams(built->cubin, name);
  Kernel launcher{.name = name, .image = Image::make(Image::Kind::kLauncher, arch, built->cubin)};
  std::istringstream sizes(built->lowered_names.at(1));
  for (int64_t bytes = 0; sizes >> bytes;) launcher.parameters.push_back({.size_bytes = bytes});
  if (!add_mangled_types(launcher.parameters, built->lowered_names.at(0))) {
    const std::string type = concat("cubind_launcher::Signature<decltype(", name, ")>::Passed");
    add_layouts(launcher.parameters, layouts_from_nvcc(source, kLauncherPrelude, type, arch)->ptx);
  }
  return launcher;
}

}  // namespace cubind
