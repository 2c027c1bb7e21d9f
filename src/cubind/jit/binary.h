// A compiled kernel with its artifacts.
#pragma once

#include <iosfwd>
#include <memory>
#include <string>

#include "cubind/driver/nvrtc.h"
#include "cubind/jit/image_reader.h"
#include "cubind/jit/source.h"
#include "cubind/plan/kernel.h"

namespace cubind {

struct Resources {
  int64_t registers = 0;
  int64_t smem_bytes = 0;  ///< Static shared memory.
  int64_t stack_bytes = 0;
  /// A ready-made cubin has no report on spills; its stack then bounds both.
  int64_t spill_store_bytes = 0;
  int64_t spill_load_bytes = 0;
};

std::ostream& operator<<(std::ostream& stream, const Resources& resources);

/// The library's planners are tested with their kernels, which therefore skip the checks that cost a compilation.
enum class Author : uint8_t { kUser, kLibrary };

/// An artifact that the module's form cannot give throws Unsupported, and says why.
class Binary {
 public:
  static Binary compile(std::shared_ptr<const Source> source, const std::string& name, Arch arch, Author author);
  /// `name` is a symbol of the image, or the plain name of a C++ kernel if only one has it. PTX is assembled for `arch`
  /// when its machine code is asked for.
  static Binary from_image(std::shared_ptr<const Image> image, const ImageContents& contents, const std::string& name,
                           Arch arch, Author author = Author::kUser);

  [[nodiscard]] const Kernel& kernel() const { return kernel_; }
  /// The same kernel and limits, with its code taken from another image of the same source.
  [[nodiscard]] Binary with_image(std::shared_ptr<const Image> image) const;

  [[nodiscard]] const std::string& ptx() const;
  [[nodiscard]] std::string cubin() const;
  [[nodiscard]] std::string sass() const;
  /// NVRTC's LTO-IR, made on demand.
  [[nodiscard]] std::string ir() const;
  /// The compiler's warnings and ptxas's report.
  [[nodiscard]] std::string log() const;
  [[nodiscard]] Resources resources() const;

 private:
  Binary(std::string name, std::string symbol, std::shared_ptr<const Image> image, KernelEntry entry);
  void need(bool available, std::string_view artifact) const;
  [[nodiscard]] bool is_ptx() const { return kernel_.image->kind == Image::Kind::kPtx; }
  /// What nvJitLink makes of PTX. The driver makes its own for a launch.
  [[nodiscard]] std::shared_ptr<const NvrtcOutput> assembled() const;

  Kernel kernel_;
  KernelEntry entry_;
  Arch assemble_for_;
  std::shared_ptr<const Source> source_;
  std::shared_ptr<const NvrtcOutput> output_;
};

}  // namespace cubind
