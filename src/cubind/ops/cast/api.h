// The typed entries of the casts, for MXFP8 and for blockwise fp8.
#pragma once

#include "cubind/dispatch/operation.h"
#include "cubind/formats/activation.cuh"
#include "cubind/formats/format.cuh"

namespace cubind::mxfp8 {

enum class NormKind : uint8_t { kRms, kLayer };

struct QuantizeOptions {
  Direction direction = Direction::kRowwise;
  Format format = Format::kE4m3;
  bool block_2d = false;
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  Rounding rounding = Rounding::kRceil;
  Activation activation = Activation::kNone;
  bool gated = false;
  std::optional<Spec> group_sizes{};  ///< If it is given, it is the last input.
  BackendOptions backend{};
};

/// Takes x. Gives data and scales; for both directions, the rowwise pair and then the colwise one.
Operation quantize(Spec x, const QuantizeOptions& options = {});

struct GradientOptions {
  QuantizeOptions cast{};
  bool return_dbias = false;
};

/// Takes g, and with an activation its input x. Gives what quantize does, and then the bias gradient if asked.
Operation quantize_gradient(Spec g, std::optional<Spec> x, const GradientOptions& options = {});

struct NormOptions {
  QuantizeOptions cast{};  ///< Without an activation.
  NormKind kind = NormKind::kRms;
  double epsilon = 1e-6;
  bool return_stats = false;
};

/// Takes x, gamma and any beta. Gives what quantize does, and then if asked LayerNorm's mean, and rstd.
Operation quantize_norm(Spec x, Spec gamma, std::optional<Spec> beta, const NormOptions& options = {});

struct DequantizeOptions {
  Direction direction = Direction::kRowwise;
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  DType dtype = DType::kFloat32;
  std::optional<Spec> group_sizes{};  ///< If it is given, it is the last input.
  BackendOptions backend{};
};

/// Takes data and scales. Gives their product.
Operation dequantize(Spec data, Spec scales, const DequantizeOptions& options = {});

}  // namespace cubind::mxfp8

namespace cubind::fp8 {

using mxfp8::Activation;
using mxfp8::NormKind;

struct QuantizeOptions {
  Direction direction = Direction::kRowwise;
  bool block_2d = false;
  Rounding rounding = Rounding::kRceil;
  Activation activation = Activation::kNone;
  bool gated = false;
  BackendOptions backend{};
};

/// Takes x. Gives data and scales; for both directions, the rowwise pair and then the transposed one.
Operation quantize(Spec x, const QuantizeOptions& options = {});

struct GradientOptions {
  QuantizeOptions cast{};
  bool return_dbias = false;
};

/// Takes g, and with an activation its input x. Gives what quantize does, and then the bias gradient if asked.
Operation quantize_gradient(Spec g, std::optional<Spec> x, const GradientOptions& options = {});

struct NormOptions {
  QuantizeOptions cast{};  ///< Without an activation.
  NormKind kind = NormKind::kRms;
  double epsilon = 1e-6;
  bool return_stats = false;
};

/// Takes x, gamma and any beta. Gives what quantize does, and then if asked LayerNorm's mean, and rstd.
Operation quantize_norm(Spec x, Spec gamma, std::optional<Spec> beta, const NormOptions& options = {});

struct DequantizeOptions {
  bool block_2d = false;
  DType dtype = DType::kFloat32;
  BackendOptions backend{};
};

/// Takes data and scales. Gives their product.
Operation dequantize(Spec data, Spec scales, const DequantizeOptions& options = {});

/// Takes data and scales with 2D blocks. Gives those of the transpose.
Operation transpose(Spec data, Spec scales, const BackendOptions& backend = {});

struct ConversionOptions {
  bool block_2d = false;  ///< Of the input of to_mxfp8.
  mxfp8::ScaleLayout scale_layout = mxfp8::ScaleLayout::kPlain;
  BackendOptions backend{};
};

/// Takes data and scales. Gives rowwise MXFP8 scales for the same data, which are NaN for any but a power of two.
Operation to_mxfp8(Spec data, Spec scales, const ConversionOptions& options = {});

/// Takes rowwise MXFP8 data and scales. Gives data and scales with blocks of 1 x 128.
Operation from_mxfp8(Spec data, Spec scales, const ConversionOptions& options = {});

}  // namespace cubind::fp8
