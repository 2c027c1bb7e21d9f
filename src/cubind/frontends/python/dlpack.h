// The parts of the DLPack ABI by which we read and lend arrays, with no link to any framework.
#pragma once

#include <nanobind/ndarray.h>

#include <optional>

#include "cubind/plan/spec.h"

namespace cubind::python::dlpack {

using View = nanobind::dlpack::dltensor;

inline constexpr int32_t kCuda = nanobind::device::cuda::value;
inline constexpr const char* kCapsuleName = "dltensor";

/// What a capsule of that name holds.
struct Managed {
  View view;
  void* owner;
  void (*deleter)(Managed*);
};

/// A framework's table of C functions, in the capsule `__dlpack_c_exchange_api__`. They give 0, or set a Python error.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* older;
  std::array<const void*, 3> unused;
  int (*view_of)(void* array, View* view);
  int (*current_stream)(int32_t device_type, int32_t device, void** stream);
};

nanobind::dlpack::dtype from_dtype(DType dtype);
/// Nothing for a type that cubind does not have.
std::optional<DType> to_dtype(nanobind::dlpack::dtype dtype);

inline void* data_of(const View& view) { return static_cast<char*>(view.data) + view.byte_offset; }
inline std::span<const int64_t> shape_of(const View& view) { return {view.shape, static_cast<size_t>(view.ndim)}; }

/// True if the elements lie in row-major order with no gaps.
bool is_dense(const View& view);

}  // namespace cubind::python::dlpack
