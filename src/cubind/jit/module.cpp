#include "cubind/jit/module.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/base/files.h"
#include "cubind/jit/compiler.h"
#include "cubind/jit/kernel_names.h"
#include "cubind/jit/launcher.h"

namespace cubind {
namespace {

/// Image::make checks too, but only once the bytes have been copied and read.
void check_image_size(std::string_view what, size_t bytes) {
  if (bytes > kMaxImageBytes) throw InvalidArgument(what, " has ", bytes, " bytes, and the limit is ", kMaxImageBytes);
}

}  // namespace

Module::Module(Source source) : source_(std::make_shared<const Source>(checked_source(std::move(source)))) {}

Module::Module(Image::Kind kind, std::string bytes)
    : contents_(kind == Image::Kind::kPtx ? read_ptx(bytes) : read_cubin(bytes)) {
  image_ = Image::make(kind, contents_.arch, std::move(bytes));
}

Module Module::from_file(const std::filesystem::path& path, Source settings) {
  settings.text = read_file(path, kMaxSourceBytes);
  settings.file = path;
  settings.first_line = 1;
  settings.include_dirs.insert(settings.include_dirs.begin(), std::filesystem::absolute(path).parent_path());
  return Module(std::move(settings));
}

Module Module::from_ptx(std::string_view text) {
  check_image_size("this PTX", text.size());
  std::string ptx = normalize_source(text);
  // NVRTC's output ends in a NUL, and the driver reads no further than the first.
  ptx.erase(ptx.find_last_not_of('\0') + 1);
  if (ptx.find('\0') != std::string::npos) {
    throw InvalidArgument("this is not PTX: it has a NUL byte; a cubin goes to from_cubin");
  }
  // ptxas refuses any byte that is not ASCII, even in a comment or a file's name, where it changes nothing.
  std::ranges::replace_if(ptx, [](unsigned char letter) { return letter >= 0x80; }, '?');
  return {Image::Kind::kPtx, std::move(ptx)};
}

Module Module::from_cubin(std::string bytes) {
  check_image_size("this cubin", bytes.size());
  return {Image::Kind::kCubin, std::move(bytes)};
}

std::vector<std::string> Module::declared_kernels() const {
  return cubind::declared_kernels(source_ ? source_->text : "");
}

Kernel Module::compile_launcher(const std::string& name, Arch arch) const {
  if (!source_) throw InvalidArgument(name, " is of PTX or a cubin, which has no host function; launch its kernels");
  if (arch.is_emulated) throw Unsupported(name, " is host code, which the emulator cannot run; run it on a GPU");
  return cubind::compile_launcher(*source_, name, arch);
}

Binary Module::compile(const std::string& kernel, Arch arch, Author author) const {
  if (source_) return Binary::compile(source_, kernel, arch, author);
  Binary binary = Binary::from_image(image_, contents_, kernel, arch, author);
  if (!image_->runs_on(arch.sm)) {
    throw Unsupported(kernel, " is compiled for ", image_->arch.name(), ", which does not run on ", arch.name());
  }
  return binary;
}

}  // namespace cubind
