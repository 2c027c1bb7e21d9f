// A call of quantize or dequantize, validated: what every backend works from.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/ops/mxfp8/contract.cuh"

namespace cubind::mxfp8 {

/// The operands that hold the matrix in one direction.
struct Side {
  const char* data;
  const char* scales;
  bool colwise;
};
inline constexpr Side kRows = {.data = "row_data", .scales = "row_scales", .colwise = false};
inline constexpr Side kColumns = {.data = "column_data", .scales = "column_scales", .colwise = true};

struct Problem {
  Shape shape;  ///< Of the data.
  bool is_vector = false;
  Expr batch;
  Expr m;  ///< Where no block or padding can tell rows from a batch, this counts both, and `batch` is 1.
  Expr n;
  DType wide = DType::kFloat32;  ///< The type that is quantized, or dequantized to.
  Options options;
  bool padded = false;  ///< Swizzled scales are too.

  [[nodiscard]] bool has(const Side& side) const { return side.colwise ? options.colwise : options.rowwise; }
  /// The operands of dequantize.
  [[nodiscard]] Side dequantized_side() const {
    return {.data = "data", .scales = "scales", .colwise = options.colwise};
  }
  /// The size that the scales cover, of a side of the matrix.
  [[nodiscard]] Expr covered(const Expr& size) const { return padded ? round_up(size, kPaddedSide) : size; }
  [[nodiscard]] Expr lines(const Side& side) const { return covered(side.colwise ? n : m); }
  [[nodiscard]] Expr blocks(const Side& side) const { return ceil_div(covered(side.colwise ? m : n), kBlock); }
  [[nodiscard]] Spec data_spec() const;
  [[nodiscard]] Spec scales_spec(const Side& side) const;
};

Problem quantize_problem(const Call& call);
Problem dequantize_problem(const Call& call);

}  // namespace cubind::mxfp8
