// A compiled kernel as a Plan sees it.
#pragma once

#include <array>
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
  /// The last two are shared libraries, by CuTe DSL and by nvcc.
  enum class Kind : uint8_t { kCubin, kPtx, kHostLibrary, kLauncher };

  Kind kind;
  Arch arch;
  std::string bytes;
  std::string digest;

  /// Equal images share their memory, however many Plans hold them.
  static std::shared_ptr<const Image> make(Kind kind, Arch arch, std::string bytes);
  [[nodiscard]] bool runs_on(int sm) const;
  [[nodiscard]] bool is_host_code() const { return kind >= Kind::kHostLibrary; }
};

/// One parameter of a kernel's declaration, or one field of it.
struct Parameter {
  enum class Kind : uint8_t {
    kUnknown,  ///< Only the size is known, as of a union, a struct with bit-fields, or a class in a cubin.
    kScalar,
    kInteger,  ///< Of unknown sign: an enum, or an integer of PTX, which may also be an address.
    kPointer,
    kStruct,  ///< Also an array or a vector.
  };

  Kind kind = Kind::kUnknown;
  int64_t size_bytes = 0;
  std::string type;               ///< As declared, if that is known.
  std::optional<DType> dtype;     ///< Of a scalar, or of the numbers pointed to. Nothing if any will do.
  int64_t vector_bytes = 0;       ///< 16 for a float4*.
  bool points_to_groups = false;  ///< To vectors, arrays or structs of `dtype`.
  bool is_enum = false;           ///< Or points to enums.
  std::string name;               ///< Of a field: ".x" or "[2]", and empty for a base class.
  int64_t offset_bytes = 0;       ///< Of a field, in the struct that has it.
  std::vector<Parameter> fields;
};

/// What a kernel's attributes demand of its launch.
struct LaunchDemands {
  std::optional<std::array<int64_t, 3>> block;
  std::optional<std::array<int64_t, 3>> cluster;
  bool needs_cluster = false;
  int64_t max_cluster_blocks = 16;
};

struct Kernel {
  std::string name;    ///< As the user wrote it.
  std::string symbol;  ///< As the image has it.
  std::shared_ptr<const Image> image;
  std::vector<Parameter> parameters;
  int64_t static_smem_bytes = 0;
  int64_t max_threads = 1024;  ///< By its launch bounds and its registers.

  // The rest is checked when a launch is planned, and is not stored with a Plan.
  LaunchDemands demands;
  std::string why_not_launchable;  ///< Empty if it is.
};

}  // namespace cubind
