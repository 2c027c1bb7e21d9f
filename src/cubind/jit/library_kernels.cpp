#include "cubind/jit/library_kernels.h"

#include <algorithm>
#include <mutex>

#include "cubind/base/error.h"
#include "cubind/base/fork.h"
#include "cubind/jit/compiler.h"
#include "cubind/jit/embedded.h"
#include "cubind/jit/module.h"
#include "cubind/jit/ptx_places.h"

namespace cubind {
namespace {

Module module_of(const EmbeddedFile& file) {
  static ForkSafeMutex mutex;
  static auto* modules = new std::map<std::string_view, Module>;
  const std::scoped_lock lock(mutex);
  if (const auto found = modules->find(file.name); found != modules->end()) return found->second;
  const bool is_ptx = file.name.ends_with(".ptx");
  Module module = is_ptx ? Module::from_ptx(file.bytes) : Module::from_cubin(std::string(file.bytes));
  return modules->emplace(file.name, std::move(module)).first->second;
}

/// The build keeps no line information, and no PTX beside a cubin, so the image is compiled again from its source.
std::shared_ptr<const Image> emulated_twin(std::string_view op_folder, Arch arch) {
  const auto file = std::ranges::find(embedded_portable_sources(), concat(op_folder, ".cu"), &EmbeddedFile::name);
  // A compilation is cached under one kernel's name, and this one serves all the others.
  const Source source = source_to_emulate({.text = concat(file->bytes, "__global__ void portable_kernels() {}\n")});
  arch.is_emulated = true;
  return image_to_emulate(compile_source(source, "portable_kernels", arch, CompilerProduct::kPtx)->ptx, source, arch);
}

}  // namespace

Constants& Constants::add(std::string_view type, std::string_view name, int64_t value) {
  members_ += concat("  static constexpr ", type, " ", name, " = ", value, ";\n");
  assignments_ += concat("    all.", name, " = static_cast<decltype(all.", name, ")>(", name, ");\n");
  return *this;
}

std::string Constants::source() const {
  return concat("namespace cubind::generated {\nstruct ", name_, " {\n", members_,
                "  template <class Type>\n  static __device__ constexpr Type as() {\n    Type all{};\n", assignments_,
                "    return all;\n  }\n};\n}\n");
}

Binary tuned_binary(std::string_view header, const std::string& kernel, Arch arch,
                    const std::vector<Constants>& constants, std::string_view definitions) {
  Source source;
  for (const Constants& each : constants) source.text += each.source();
  source.text += concat(definitions, "#include \"", header, "\"");
  return Module(source).compile(kernel, arch, Author::kLibrary);
}

Binary portable_binary(std::string_view op_folder, const std::string& kernel, Arch arch) {
  const EmbeddedFile* best = nullptr;
  std::pair<bool, int> best_rank;
  for (const EmbeddedFile& file : embedded_images()) {
    const std::filesystem::path name = file.name;
    if (name.parent_path() != op_folder) continue;
    const bool is_cubin = name.extension() == ".cubin";
    const Image image{.kind = is_cubin ? Image::Kind::kCubin : Image::Kind::kPtx,
                      .arch = Arch::parse(name.stem().string())};
    const std::pair rank(is_cubin, image.arch.sm);
    if (!image.runs_on(arch.sm) || rank < best_rank) continue;
    best = &file;
    best_rank = rank;
  }
  if (best == nullptr) throw Unsupported("needs sm_80 or later, found sm_", arch.sm);
  const Binary binary = module_of(*best).compile(kernel, arch, Author::kLibrary);
  return arch.is_emulated ? binary.with_image(emulated_twin(op_folder, binary.kernel().image->arch)) : binary;
}

}  // namespace cubind
