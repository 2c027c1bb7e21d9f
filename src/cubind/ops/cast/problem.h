// A call of one of the casts, validated, and the backends that work from it.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/formats/operands.h"
#include "cubind/ops/cast/form.cuh"

namespace cubind::mxfp8 {

enum class Cast : uint8_t { kQuantize, kGradient, kNorm, kDequantize };

struct Problem {
  Shape shape;  ///< Of the data.
  bool is_vector = false;
  Expr batch;
  Expr m;  ///< Where no block or padding can tell rows from a batch, this counts both, and `batch` is 1.
  Expr n;
  DType wide = DType::kFloat32;  ///< The type of the operands, or the one that is dequantized to.
  Options options;
  std::optional<Blockwise> blockwise;  ///< Nothing for MXFP8.
  bool padded = false;                 ///< Swizzled scales are too.
  Form form;
  Expr groups;      ///< In each matrix, if `options.grouped`.
  Expr gammas = 1;  ///< The rows of gamma, which only vmap makes more than one.
  double epsilon = 0;

  /// It writes what the prologue gives to the output y, and quantizes nothing.
  [[nodiscard]] bool stays_wide() const { return !options.rowwise && !options.colwise; }
  [[nodiscard]] bool is_norm() const { return form.norm != Normalization::kNone; }
  [[nodiscard]] bool has_prologue() const { return form.activation != Activation::kNone || form.dbias || is_norm(); }
  /// The operand of the plain cast, or the one that a prologue takes as x.
  [[nodiscard]] const char* source() const { return form.backward && form.activation == Activation::kNone ? "g" : "x"; }
  [[nodiscard]] int block() const { return blockwise ? cubind::fp8::kBlock : kBlock; }
  /// The runs of up to a block of rows that a matrix can have. With groups, the last ones may be unused.
  [[nodiscard]] Expr strips() const { return ceil_div(m, block()) + groups; }
  [[nodiscard]] Expr transposed_length() const { return blockwise && blockwise->pads ? round_up(m, 16) : m; }

  [[nodiscard]] bool has(const Side& side) const { return side.colwise ? options.colwise : options.rowwise; }
  /// The operands of dequantize.
  [[nodiscard]] Side dequantized_side() const {
    return {.data = "data", .scales = "scales", .colwise = options.colwise};
  }
  /// The size that the scales cover, of a side of the matrix.
  [[nodiscard]] Expr covered(const Expr& size) const { return padded ? round_up(size, kPaddedSide) : size; }
  [[nodiscard]] ScaleShape scales(const Side& side) const {
    ScaleShape plain = side.colwise ? ScaleShape{n, strips()} : ScaleShape{m, ceil_div(n, block())};
    if (blockwise && options.block_2d) plain.lines = ceil_div(plain.lines, block());
    return padded ? plain.padded() : plain;
  }
  [[nodiscard]] Spec scales_spec(const Side& side) const;
};

inline constexpr std::string_view kWideGradient = "fp8.activation_gradient";
inline bool is_blockwise(const Call& call) { return call.op.starts_with("fp8."); }
Problem problem_of(Cast cast, const Call& call);

void quantize_on_cpu(Cast cast, const Call& call, const HostTensors& tensors);
void dequantize_on_cpu(Cast cast, const Call& call, const HostTensors& tensors);
void quantize_blockwise_on_cpu(Cast cast, const Call& call, const HostTensors& tensors);
void dequantize_blockwise_on_cpu(Cast cast, const Call& call, const HostTensors& tensors);
std::vector<GpuBackend> gpu_backends(Cast cast);
std::vector<Knob> cast_knobs(Cast cast, bool is_blockwise = false);

}  // namespace cubind::mxfp8
