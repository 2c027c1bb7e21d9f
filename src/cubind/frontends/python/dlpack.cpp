#include "cubind/frontends/python/dlpack.h"

#include <algorithm>

namespace cubind::python::dlpack {
namespace {

uint8_t code_of(DType dtype) {
  switch (dtype) {
    case DType::kBool: return 6;
    case DType::kBfloat16: return 4;
    case DType::kComplex64:
    case DType::kComplex128: return 5;
    case DType::kFloat8E4m3: return 10;
    case DType::kFloat8E5m2: return 12;
    case DType::kFloat8E8m0: return 14;
    default: break;
  }
  if (!is_integer(dtype)) return 2;
  return integer_range(dtype).lowest == 0 ? 1 : 0;
}

}  // namespace

nanobind::dlpack::dtype from_dtype(DType dtype) {
  return {code_of(dtype), static_cast<uint8_t>(8 * item_bytes(dtype)), 1};
}

std::optional<DType> to_dtype(nanobind::dlpack::dtype dtype) {
  for (int index = 0; index <= static_cast<int>(kLastDType); ++index) {
    if (from_dtype(static_cast<DType>(index)) == dtype) return static_cast<DType>(index);
  }
  return std::nullopt;
}

bool is_dense(const View& view) {
  if (view.strides == nullptr) return true;
  int64_t stride = 1;
  for (int32_t axis = view.ndim - 1; axis >= 0; --axis) {
    if (view.shape[axis] != 1 && view.strides[axis] != stride) return std::ranges::min(shape_of(view)) == 0;
    stride *= view.shape[axis];
  }
  return true;
}

}  // namespace cubind::python::dlpack
