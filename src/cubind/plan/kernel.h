// A compiled kernel as a Plan sees it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cubind/base/arch.h"
#include "cubind/base/dtype.h"

namespace cubind {

inline constexpr size_t kMaxImageBytes = size_t{256} << 20;

/// GPU code that the driver can load, or a shared library that holds some and launches it.
struct Image {
  enum class Kind : uint8_t { kCubin, kPtx, kHostLibrary };

  Kind kind;
  Arch arch;
  std::string bytes;
  std::string digest;

  /// Equal images share their memory, however many Plans hold them.
  static std::shared_ptr<const Image> make(Kind kind, Arch arch, std::string bytes);
  [[nodiscard]] bool runs_on(int sm) const;
};

/// One parameter of a kernel's declaration.
struct Parameter {
  enum class Kind : uint8_t {
    kUnknown,  ///< From a cubin or PTX, or a class or enum: only the size is known.
    kScalar,
    kPointer,
  };

  Kind kind = Kind::kUnknown;
  int64_t size_bytes = 0;
  std::string type;            ///< As declared, if that is known.
  std::optional<DType> dtype;  ///< Of a scalar, or of the elements pointed to. Nothing for void, bytes and classes.
  int64_t vector_bytes = 0;    ///< 16 for a float4 or a float4*.
};

struct Kernel {
  std::string name;    ///< As the user wrote it.
  std::string symbol;  ///< As the image has it.
  std::shared_ptr<const Image> image;
  std::vector<Parameter> parameters;
  int64_t static_smem_bytes = 0;
  int64_t max_threads = 1024;  ///< By its launch bounds and its registers.
};

}  // namespace cubind
