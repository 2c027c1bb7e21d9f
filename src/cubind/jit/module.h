// Kernels in CUDA C++, PTX or a cubin. Making a module compiles nothing and needs no driver.
#pragma once

#include "cubind/jit/binary.h"

namespace cubind {

class Module {
 public:
  explicit Module(Source source);
  /// Takes the text from the file, and the rest from `settings`. The file's folder is searched for headers first.
  static Module from_file(const std::filesystem::path& path, Source settings = {});
  static Module from_ptx(std::string_view text);
  static Module from_cubin(std::string bytes);

  /// Throws Unsupported if the module is PTX or a cubin that cannot run on `arch`.
  [[nodiscard]] Binary compile(const std::string& kernel, Arch arch, Author author = Author::kUser) const;

  /// A host function, for `Plan::call`. It needs nvcc.
  [[nodiscard]] Kernel compile_launcher(const std::string& name, Arch arch) const;

  /// One of these two is null.
  [[nodiscard]] const Source* source() const { return source_.get(); }
  [[nodiscard]] const Image* image() const { return image_.get(); }

  /// What PTX or a cubin holds. CUDA C++ has no kernels here, since they are known only once they are compiled.
  [[nodiscard]] const ImageContents& contents() const { return contents_; }

  /// For messages: the names that the text of CUDA C++ seems to declare, with "<...>" after that of a template.
  [[nodiscard]] std::vector<std::string> declared_kernels() const;

 private:
  Module(Image::Kind kind, std::string bytes);

  std::shared_ptr<const Source> source_;
  std::shared_ptr<const Image> image_;
  ImageContents contents_;
};

}  // namespace cubind
