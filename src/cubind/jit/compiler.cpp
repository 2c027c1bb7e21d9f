#include "cubind/jit/compiler.h"

#include <algorithm>
#include <cctype>

#include "cubind/base/archive.h"
#include "cubind/base/error.h"
#include "cubind/base/hash.h"
#include "cubind/jit/cache.h"
#include "cubind/jit/diagnostics.h"
#include "cubind/jit/includes.h"
#include "cubind/jit/layouts.h"
#include "cubind/jit/precompiled.h"
#include "cubind/jit/signature.h"
#include "cubind/jit/source_tokens.h"

namespace cubind {
namespace {

constexpr Format kKeyFormat = {.magic = "cubind-key\n", .version = 2, .title = "cache key"};
constexpr size_t kMaxNameBytes = 65536;

bool is_one_line(std::string_view text) { return text.find_first_of(std::string_view("\n\r\0", 3)) == text.npos; }

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

void check_option(std::string_view option) {
  if (!is_one_line(option)) throw InvalidArgument("an NVRTC option must be one line, not \"", option, "\"");
  // These would bring in files that the cache key does not cover, or change what the compiler gives.
  if (starts_with_any(option, {"-I", "--include-path", "-include", "--pre-include"})) {
    throw InvalidArgument("the option ", option, " is not allowed; use include_dirs, and #include in the source");
  }
  if (starts_with_any(option, {"-pch", "--pch", "-create-pch", "--create-pch", "-use-pch", "--use-pch"})) {
    throw InvalidArgument("the option ", option, " is not allowed; cubind precompiles CuTe's headers by itself");
  }
  if (starts_with_any(option, {"-fdevice-syntax-only", "--fdevice-syntax-only"})) {
    throw InvalidArgument("the option ", option, " is not allowed, since it gives no code; leave it out");
  }
  if (starts_with_any(option, {"-arch", "--gpu-architecture", "-dlto", "--dlink-time-opt", "-optix", "--optix"})) {
    throw InvalidArgument("the option ", option,
                          " is not allowed; cubind sets the target, from the card or CUBIND_ARCH");
  }
}

void check_define(const std::string& name, const std::string& value) {
  const auto is_letter = [](unsigned char letter) { return std::isalnum(letter) != 0 || letter == '_'; };
  if (name.empty() || std::isdigit(static_cast<unsigned char>(name[0])) != 0 || !std::ranges::all_of(name, is_letter)) {
    throw InvalidArgument("defines: \"", name, "\" is not a macro name; use letters, digits and underscores");
  }
  if (!is_one_line(value) || value.ends_with('\\')) {
    throw InvalidArgument("defines: the value of ", name, " must be one line; put longer text in the source");
  }
}

/// ptxas refuses any byte that is not ASCII, even in a comment, and the text of an asm statement reaches it unchanged.
void make_inline_ptx_ascii(std::string& text) {
  const auto is_foreign = [](unsigned char letter) { return letter >= 0x80; };
  if (std::ranges::none_of(text, is_foreign)) return;
  bool in_asm = false;
  for (std::string_view rest = text; !rest.empty();) {
    const auto start = text.end() - std::ssize(rest);
    const std::string_view token = take_token(rest);
    if (in_asm && *start == '"') std::replace_if(start, text.end() - std::ssize(rest), is_foreign, '?');
    in_asm = token == "asm" || token == "__asm__" || (in_asm && token != ";");
  }
}

std::vector<std::string> options_for(const Source& source, Arch arch, CompilerProduct product, bool with_cutlass) {
  const bool for_layouts = product == CompilerProduct::kLayouts;
  std::vector<std::string> options = {"--gpu-architecture=" + arch.name()};
  options.emplace_back(product == CompilerProduct::kLtoIr ? "-dlto" : "--ptxas-options=-v");
  if (for_layouts) options = {"--gpu-architecture=compute" + arch.name().substr(2), "-G"};
  if (product == CompilerProduct::kPtx) options = {"--gpu-architecture=compute" + arch.name().substr(2)};
  const auto sets = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::any_of(source.options, [&](std::string_view option) { return starts_with_any(option, names); });
  };
  if (!sets({"-std", "--std"})) options.emplace_back("--std=c++20");
  if (arch.is_emulated) options.emplace_back("-DCUBIND_EMULATED=1");
  if (arch.is_emulated && !for_layouts && !sets({"-G", "--device-debug", "-lineinfo", "--generate-line-info"})) {
    options.emplace_back("-lineinfo");
  }
  if (with_cutlass) {
    // Some functions of CUTLASS have no execution space, and NVRTC refuses host functions.
    if (!sets({"-default-device", "--device-as-default-execution-space"})) options.emplace_back("-default-device");
    // Otherwise NVRTC makes the names of internal symbols from the process id and the options, precompiling's included.
    if (!sets({"-frandom-seed", "--frandom-seed"})) options.emplace_back("--frandom-seed=1");
  }
  for (const auto& [name, value] : source.defines) options.push_back(concat("-D", name, "=", value));
  std::ranges::copy_if(source.options, std::back_inserter(options), [&](std::string_view option) {
    return !for_layouts || !starts_with_any(option, {"-G", "--device-debug", "-dopt", "--dopt", "-lineinfo",
                                                     "--generate-line-info", "-Ofc", "--Ofast-compile"});
  });
  return options;
}

std::string cache_key(const NvrtcInput& input, const Includes& includes) {
  ArchiveWriter key(kKeyFormat);
  const NvrtcInfo& compiler = nvrtc_info();
  key.text(concat("nvrtc ", compiler.major, ".", compiler.minor, " ", compiler.file_bytes));
  key.text(input.text);
  key.text(includes.digest);
  key.text(input.name_expressions.front());
  for (const std::string& option : input.options) key.text(option);
  const std::string sealed = std::move(key).finish();
  return sealed.substr(sealed.size() - kDigestBytes);
}

/// A header was saved during the compilation, so the binary may not be what its key describes.
struct HeadersChanged : std::exception {};

NvrtcOutput run_compiler(const NvrtcInput& input, const Source& source, const Includes& includes) {
  const bool precompile = includes.cutlass == Includes::Cutlass::kFound && includes.complete && !input.is_unoptimized();
  return precompile ? run_nvrtc_precompiled(input, source, includes) : run_nvrtc(input);
}

[[noreturn]] void report_failure(NvrtcInput input, std::string log, const Source& source, const Includes& includes,
                                 Arch arch) {
  const auto lacks = [&](const char* folder) { return log.find(concat("open source file \"", folder)) != log.npos; };
  if (includes.cutlass == Includes::Cutlass::kMissing && (lacks("cute/") || lacks("cutlass/"))) {
    throw Unsupported(source.file, " includes CuTe or CUTLASS, whose headers are not installed; run ",
                      "pip install 'cubind[cutlass]', or set CUBIND_CUTLASS_PATH to a checkout of CUTLASS");
  }
  if (log.find("invalid value for --gpu-architecture") != std::string::npos) {
    throw Unsupported("NVRTC ", nvrtc_info().major, ".", nvrtc_info().minor, " cannot compile for ", arch.name(),
                      "; if that card exists, upgrade the package nvidia-cuda-nvrtc");
  }
  const std::string kernel = input.name_expressions.front();
  // A fault such as a missing brace spills into the probe, which the user did not write.
  if (log.find(kSignatureProbeName) != std::string::npos) {
    input.text = source.text;
    for (const size_t names : {0, 1}) {
      input.name_expressions.assign(names, kernel);
      if (const NvrtcOutput plain = run_compiler(input, source, includes); !plain.succeeded) {
        log = plain.log;
        break;
      }
    }
  }
  throw CompileError(explain_failure(log, source, kernel));
}

}  // namespace

Source checked_source(Source source) {
  if (source.text.size() > kMaxSourceBytes) {
    throw InvalidArgument(source.file, " has ", source.text.size(), " bytes, and the limit is ", kMaxSourceBytes);
  }
  source.text = normalize_source(source.text);
  if (source.text.find('\0') != std::string::npos) {
    throw InvalidArgument(source.file, " is not CUDA C++ text: it has a NUL byte; a cubin goes to from_cubin");
  }
  make_inline_ptx_ascii(source.text);
  for (const auto& [name, value] : source.defines) check_define(name, value);
  for (const std::string& option : source.options) check_option(option);
  for (std::filesystem::path& dir : source.include_dirs) {
    std::error_code ignored;
    if (!std::filesystem::is_directory(dir, ignored)) {
      throw InvalidArgument("include_dirs: ", dir.string(), " is not a folder");
    }
    dir = std::filesystem::absolute(dir);
  }
  return source;
}

std::shared_ptr<const NvrtcOutput> compile_source(const Source& source, const std::string& kernel, Arch arch,
                                                  CompilerProduct product) {
  if (trim(kernel).empty() || !is_one_line(kernel) || kernel.size() > kMaxNameBytes) {
    throw InvalidArgument("\"", kernel.substr(0, 80), "\" is not a kernel's name; pass one such as scale<float>");
  }
  Includes includes = scan_includes(source);
  NvrtcInput input{.text = source.text + std::string(kSignatureProbe),
                   .file_name = std::string(kProgramName),
                   .headers = includes.embedded,
                   .options = options_for(source, arch, product, includes.cutlass == Includes::Cutlass::kFound),
                   .name_expressions = {kernel, signature_expression(kernel)}};
  if (product == CompilerProduct::kLayouts) {
    input.text = source.text + std::string(kLayoutProbe);
    input.name_expressions = {layout_expression(kernel)};
  }
  for (const auto& [name, text] : includes.recoded) input.headers.push_back({name.c_str(), text.c_str()});
  // Line information has the paths of the user's headers, which the key otherwise leaves out.
  const bool has_paths = arch.is_emulated && product != CompilerProduct::kLayouts && !source.include_dirs.empty();
  const std::string key =
      has_paths ? digest_of(cache_key(input, includes) + join(source.include_dirs, "\n")) : cache_key(input, includes);
  for (const auto& dir : includes.search_dirs) input.options.push_back("-I" + dir.string());
  const auto compile = [&] {
    NvrtcOutput output = run_compiler(input, source, includes);
    if (!output.succeeded && product == CompilerProduct::kLayouts) return NvrtcOutput{.succeeded = true};
    if (!output.succeeded) report_failure(input, output.log, source, includes, arch);
    return output;
  };
  if (includes.complete) {
    try {
      return cached(key, [&] {
        NvrtcOutput output = compile();
        if (scan_includes(source).digest != includes.digest) throw HeadersChanged();
        return output;
      });
    } catch (const HeadersChanged&) {
      includes.complete = false;
    }
  }
  return std::make_shared<const NvrtcOutput>(compile());
}

}  // namespace cubind
