// The typed entries of the MXFP8 casts.
#pragma once

#include "cubind/dispatch/operation.h"
#include "cubind/formats/format.cuh"
#include "cubind/formats/activation.cuh"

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
