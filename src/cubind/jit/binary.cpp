#include "cubind/jit/binary.h"

#include "cubind/base/error.h"
#include "cubind/base/hash.h"
#include "cubind/driver/jit_link.h"
#include "cubind/jit/cache.h"
#include "cubind/jit/compiler.h"
#include "cubind/jit/constants.h"
#include "cubind/jit/diagnostics.h"
#include "cubind/jit/disassembler.h"
#include "cubind/jit/layouts.h"
#include "cubind/jit/ptx_places.h"
#include "cubind/jit/signature.h"

namespace cubind {
namespace {

std::string find_symbol(const ImageContents& contents, const std::string& name) {
  if (contents.kernels.contains(name)) return name;
  std::vector<std::string> names;
  std::vector<std::string> matches;
  for (const auto& [symbol, entry] : contents.kernels) {
    names.push_back(plain_name(symbol));
    if (names.back() == name) matches.push_back(symbol);
  }
  if (matches.size() == 1) return matches.front();
  if (!matches.empty()) throw InvalidArgument(name, " is overloaded; pass one of the symbols ", join(matches));
  throw InvalidArgument("the module has no kernel ", name, "; it has ", names.empty() ? "none" : join(names));
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Resources& resources) {
  return stream << resources.registers << " registers, " << resources.smem_bytes << " bytes of static shared memory, "
                << resources.stack_bytes << " of stack, " << resources.spill_store_bytes << " of spill stores, "
                << resources.spill_load_bytes << " of spill loads";
}

Binary::Binary(std::string name, std::string symbol, std::shared_ptr<const Image> image, KernelEntry entry)
    : kernel_{.name = std::move(name),
              .symbol = std::move(symbol),
              .image = std::move(image),
              .static_smem_bytes = entry.smem_bytes,
              .max_threads = entry.max_threads,
              .demands = entry.demands},
      entry_(std::move(entry)) {
  for (const int64_t bytes : entry_.parameter_bytes) kernel_.parameters.push_back({.size_bytes = bytes});
}

Binary Binary::compile(std::shared_ptr<const Source> source, const std::string& name, Arch arch, Author author) {
  if (arch.is_emulated) source = std::make_shared<const Source>(source_to_emulate(*source));
  auto output = compile_source(*source, name, arch, CompilerProduct::kCubin);
  const ImageContents contents = read_cubin(output->cubin);
  const auto entry = contents.kernels.find(output->lowered_names.at(0));
  if (entry == contents.kernels.end()) throw CompileError(name, " of ", source->file, " is not a __global__ function");
  // An emulated kernel keeps the limits that ptxas has found for it.
  auto image = arch.is_emulated ? image_to_emulate(output->ptx, *source, arch)
                                : Image::make(Image::Kind::kCubin, arch, output->cubin);
  Binary binary(name, entry->first, std::move(image), entry->second);
  binary.assemble_for_ = arch;
  Kernel& kernel = binary.kernel_;
  const bool names_tell_all = add_parameter_types(kernel.parameters, output->lowered_names.at(1));
  if (author == Author::kUser) {
    if (!names_tell_all) {
      add_layouts(kernel.parameters, compile_source(*source, name, arch, CompilerProduct::kLayouts)->ptx);
    }
    if (!contents.zero_constants.empty())
      kernel.why_not_launchable = unset_constant_in(kernel, output->ptx, source->text);
  }
  binary.source_ = std::move(source);
  binary.output_ = std::move(output);
  return binary;
}

Binary Binary::from_image(std::shared_ptr<const Image> image, const ImageContents& contents, const std::string& name,
                          Arch arch, Author author) {
  const std::string symbol = find_symbol(contents, name);
  Binary binary(name, symbol, std::move(image), contents.kernels.at(symbol));
  binary.assemble_for_ = arch;
  Kernel& kernel = binary.kernel_;
  if (author == Author::kLibrary) return binary;
  for (const auto& [position, type] : binary.entry_.ptx_types) add_ptx_type(kernel.parameters.at(position), type);
  add_mangled_types(kernel.parameters, symbol);
  kernel.why_not_launchable =
      binary.is_ptx() ? unset_constant_in(kernel, kernel.image->bytes) : unset_constant_in(kernel, contents);
  return binary;
}

Binary Binary::with_image(std::shared_ptr<const Image> image) const {
  Binary binary = *this;
  binary.kernel_.image = std::move(image);
  return binary;
}

std::shared_ptr<const NvrtcOutput> Binary::assembled() const {
  const std::string key = digest_of(concat(jit_link_identity(), " ", assemble_for_.name(), " ", kernel_.image->digest));
  return cached(key, [&] {
    AssembledPtx result = assemble_ptx(kernel_.image->bytes, assemble_for_);
    return NvrtcOutput{.succeeded = true, .log = std::move(result.log), .cubin = std::move(result.cubin)};
  });
}

void Binary::need(bool available, std::string_view artifact) const {
  if (available) return;
  throw Unsupported(kernel_.name, " has no ", artifact, ": it was given as ",
                    is_ptx() ? "PTX, which is compiled already" : "a cubin, which holds only machine code",
                    "; make the module from CUDA C++ to get every artifact");
}

const std::string& Binary::ptx() const {
  need(output_ || is_ptx(), "PTX");
  return output_ ? output_->ptx : kernel_.image->bytes;
}

std::string Binary::cubin() const { return is_ptx() ? assembled()->cubin : kernel_.image->bytes; }

std::string Binary::sass() const { return disassemble(cubin(), kernel_.symbol); }

std::string Binary::ir() const {
  need(source_ != nullptr, "IR");
  return compile_source(*source_, kernel_.name, kernel_.image->arch, CompilerProduct::kLtoIr)->lto_ir;
}

std::string Binary::log() const {
  if (is_ptx()) return assembled()->log;
  need(output_ != nullptr, "compiler log");
  return localize_log(output_->log, *source_);
}

Resources Binary::resources() const {
  const auto output = is_ptx() ? assembled() : output_;
  KernelEntry entry = entry_;
  if (is_ptx()) {
    const ImageContents contents = read_cubin(output->cubin);
    entry = contents.kernels.at(find_symbol(contents, kernel_.symbol));
  }
  const Spills bound = {.store_bytes = entry.stack_bytes, .load_bytes = entry.stack_bytes};
  const Spills spills = output ? spills_in_log(output->log, kernel_.symbol).value_or(bound) : bound;
  return {.registers = entry.registers,
          .smem_bytes = entry.smem_bytes,
          .stack_bytes = entry.stack_bytes,
          .spill_store_bytes = spills.store_bytes,
          .spill_load_bytes = spills.load_bytes};
}

}  // namespace cubind
