// The shape and type of a dense, row-major tensor.
#pragma once

#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#include "cubind/base/dtype.h"
#include "cubind/plan/expr.h"

namespace cubind {

inline constexpr int kMaxRank = 32;

using Shape = std::vector<Expr>;

struct Spec {
  Shape shape;
  DType dtype = DType::kFloat32;

  [[nodiscard]] int rank() const { return static_cast<int>(shape.size()); }
  /// A negative axis counts from the end.
  [[nodiscard]] const Expr& dim(int axis) const;
  [[nodiscard]] Expr size() const;
  [[nodiscard]] Expr bytes() const { return size() * item_bytes(dtype); }
};

Expr product(std::span<const Expr> dims);

/// Prints as bfloat16[4, 128].
std::ostream& operator<<(std::ostream& stream, const Spec& spec);

/// Memory that the caller owns: on the device for a launch, on the host for a CPU backend.
struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  std::span<const int64_t> shape;

  [[nodiscard]] Spec spec() const { return {.shape = {shape.begin(), shape.end()}, .dtype = dtype}; }
};

}  // namespace cubind
