// Buffers, and the values that a launch passes to a kernel.
#pragma once

#include <concepts>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "cubind/plan/spec.h"

namespace cubind {

struct Buffer : Spec {
  enum class Role : uint8_t { kInput, kOutput, kScratch };

  int index = 0;  ///< Inputs come first, then outputs, then scratch.
  Role role = Role::kInput;
  std::string name;
  std::optional<int> alias;     ///< The input whose memory this output is.
  int64_t alignment_bytes = 1;  ///< Checked at launch.
};

/// An address inside a buffer.
struct Pointer {
  int buffer = 0;
  Expr offset_bytes;
  DType dtype = DType::kUint8;  ///< What is checked against the kernel's declaration.
};

struct NullPointer {};

/// A number with a type of its own. The fields of a Struct need one where the kernel does not declare theirs.
struct Scalar {
  DType dtype = DType::kInt32;
  std::variant<Expr, double> value;
};

/// The widest that has no more than `bytes`.
DType integer_dtype(int64_t bytes, bool is_signed);

inline Scalar i32(const Expr& value) { return {DType::kInt32, value}; }
inline Scalar i64(const Expr& value) { return {DType::kInt64, value}; }
inline Scalar f32(double value) { return {DType::kFloat32, value}; }

/// An integer from 2^63 up, which no Expr holds.
struct LargeUnsigned {
  uint64_t value = 0;
};

/// For a struct of two floats, such as cuda::std::complex or float2.
struct Complex {
  double real = 0;
  double imaginary = 0;
  std::optional<DType> part;  ///< The type of each, if the number has its own.
};

/// A tiled TMA descriptor, encoded at launch. Dimensions are listed outermost first, as in a shape; the kernel gives
/// coordinates in the hardware's order, which is the reverse.
struct TensorMap {
  Pointer base;
  Shape shape;
  std::vector<Expr> strides_bytes;  ///< Of all dimensions but the last. Empty means dense.
  std::vector<int64_t> box;
  int64_t swizzle_bytes = 0;         ///< 0, 32, 64 or 128.
  int64_t l2_promotion_bytes = 128;  ///< 0, 64, 128 or 256.
  bool fill_nan = false;             ///< What a load gives outside the tensor, if not zero.
  /// Lets the shape reach past the buffer, as a last block that is short does. The kernel must never address that part.
  bool overhangs = false;
};

inline constexpr int64_t kTensorMapBytes = 128;

/// The address `offset` elements into a buffer.
inline Pointer pointer_to(const Buffer& buffer, const Expr& offset = 0) {
  return {.buffer = buffer.index, .offset_bytes = offset * item_bytes(buffer.dtype), .dtype = buffer.dtype};
}

/// An argument as a Plan stores it: so many bytes, zero but for its fields.
struct PackedArgument {
  struct Field {
    int64_t offset_bytes = 0;
    std::variant<Pointer, Scalar, TensorMap> value;
  };

  int64_t size_bytes = 0;
  std::vector<Field> fields;
};

struct Argument;

/// A struct passed by value. Its numbers and pointers go to the declared fields in order. Where those are not known,
/// they are laid out by the rules of C.
struct Struct {
  std::vector<Argument> fields;
  std::vector<std::string> names;  ///< Optional. They only serve to find fields that are out of order.
};

/// Untyped numbers (Expr, double) convert to the type that the kernel declares.
struct Argument {
  std::variant<Pointer, NullPointer, Expr, double, Scalar, TensorMap, Struct, LargeUnsigned, Complex, PackedArgument>
      value;

  // NOLINTBEGIN(google-explicit-constructor)
  Argument(const Buffer& buffer) : value(pointer_to(buffer)) {}
  Argument(Pointer pointer) : value(std::move(pointer)) {}
  Argument(std::nullptr_t) : value(NullPointer{}) {}
  Argument(Expr number) : value(std::move(number)) {}
  template <std::integral Integer>
  Argument(Integer number) : value(Expr(number)) {
    const auto bits = static_cast<uint64_t>(+number);
    if (std::is_unsigned_v<Integer> && bits > INT64_MAX) value = LargeUnsigned{bits};
  }
  Argument(Complex number) : value(number) {}
  Argument(double number) : value(number) {}
  Argument(Scalar number) : value(std::move(number)) {}
  Argument(TensorMap map) : value(std::move(map)) {}
  Argument(PackedArgument packed) : value(std::move(packed)) {}
  Argument(Struct fields) : value(std::move(fields)) {}
  // NOLINTEND(google-explicit-constructor)
};

int64_t size_bytes(const PackedArgument::Field& field);
/// Itself, or the base of a tensor map. Null for a number.
const Pointer* pointer_in(const PackedArgument::Field& field);

/// The bits of a scalar, in the low bytes. Throws InvalidArgument if the value does not fit the type.
uint64_t encode_scalar(const Scalar& scalar, const Bindings& bindings);

}  // namespace cubind
