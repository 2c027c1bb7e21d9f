// Element types.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <string_view>

namespace cubind {

/// The values are stored in serialized Plans: only append.
enum class DType : uint8_t {
  kBool,
  kInt8,
  kUint8,
  kInt16,
  kUint16,
  kInt32,
  kUint32,
  kInt64,
  kUint64,
  kFloat16,
  kBfloat16,
  kFloat32,
  kFloat64,
  kComplex64,
  kComplex128,
  kFloat8E4m3,
  kFloat8E5m2,
  kFloat8E8m0,
};
inline constexpr DType kLastDType = DType::kFloat8E8m0;

/// NumPy's name for the type.
std::string_view name_of(DType dtype);
DType parse_dtype(std::string_view name);
int64_t item_bytes(DType dtype);

/// True for bool too.
bool is_integer(DType dtype);

struct IntegerRange {
  int64_t lowest;
  int64_t highest;
};
/// The values of an integer type that an int64_t can hold.
IntegerRange integer_range(DType dtype);

std::ostream& operator<<(std::ostream& stream, DType dtype);

}  // namespace cubind
