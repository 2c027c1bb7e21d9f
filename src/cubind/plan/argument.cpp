#include "cubind/plan/argument.h"

#include <cmath>

#include "cubind/base/error.h"
#include "cubind/base/float16.h"

namespace cubind {
namespace {

uint64_t encode_real(DType dtype, double value) {
  if (dtype == DType::kFloat64) return std::bit_cast<uint64_t>(value);
  auto stored = static_cast<float>(value);
  uint64_t bits = std::bit_cast<uint32_t>(stored);
  if (dtype == DType::kFloat16) {
    bits = float_to_fp16(stored);
    stored = fp16_to_float(static_cast<uint16_t>(bits));
  } else if (dtype == DType::kBfloat16) {
    bits = float_to_bf16(stored);
    stored = bf16_to_float(static_cast<uint16_t>(bits));
  } else if (dtype != DType::kFloat32) {
    throw InvalidArgument("the value ", value, " does not convert to ", dtype,
                          "; pass its bits as an unsigned integer");
  }
  if (std::isinf(stored) && !std::isinf(value)) throw InvalidArgument("the value ", value, " is too large for ", dtype);
  return bits;
}

}  // namespace

DType integer_dtype(int64_t bytes, bool is_signed) {
  return parse_dtype(concat(is_signed ? "int" : "uint", bytes >= 8 ? 64 : (bytes >= 4 ? 32 : (bytes == 2 ? 16 : 8))));
}

int64_t size_bytes(const PackedArgument::Field& field) {
  if (const auto* scalar = std::get_if<Scalar>(&field.value)) return item_bytes(scalar->dtype);
  return std::holds_alternative<Pointer>(field.value) ? 8 : kTensorMapBytes;
}

const Pointer* pointer_in(const PackedArgument::Field& field) {
  const auto* map = std::get_if<TensorMap>(&field.value);
  return map != nullptr ? &map->base : std::get_if<Pointer>(&field.value);
}

uint64_t encode_scalar(const Scalar& scalar, const Bindings& bindings) {
  if (const auto* real = std::get_if<double>(&scalar.value)) {
    if (is_integer(scalar.dtype))
      throw InvalidArgument("the value ", *real, " is a float, and ", scalar.dtype, " takes an integer");
    return encode_real(scalar.dtype, *real);
  }
  const int64_t value = std::get<Expr>(scalar.value).evaluate(bindings);
  if (!is_integer(scalar.dtype)) return encode_real(scalar.dtype, static_cast<double>(value));
  const auto [lowest, highest] = integer_range(scalar.dtype);
  if (value < lowest || value > highest) {
    throw InvalidArgument("the value ", value, " does not fit ", scalar.dtype, ", which holds ", lowest, "..", highest);
  }
  return static_cast<uint64_t>(value);
}

}  // namespace cubind
