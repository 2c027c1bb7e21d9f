// The typed entries of MXFP8. docs/mxfp8.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::mxfp8 {

enum class Direction : uint8_t { kRowwise, kColwise, kBoth };
enum class Format : uint8_t { kE4m3, kE5m2 };
enum class ScaleLayout : uint8_t { kPlain, kPadded, kSwizzled };
enum class Rounding : uint8_t { kRceil, kFloor };

struct QuantizeOptions {
  Direction direction = Direction::kRowwise;
  Format format = Format::kE4m3;
  bool block_2d = false;
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  Rounding rounding = Rounding::kRceil;
  BackendOptions backend{};
};

/// Takes x. Gives data and scales; for both directions, the rowwise pair and then the colwise one.
Operation quantize(Spec x, const QuantizeOptions& options = {});

struct DequantizeOptions {
  Direction direction = Direction::kRowwise;
  ScaleLayout scale_layout = ScaleLayout::kPlain;
  DType dtype = DType::kFloat32;
  BackendOptions backend{};
};

/// Takes data and scales. Gives their product.
Operation dequantize(Spec data, Spec scales, const DequantizeOptions& options = {});

}  // namespace cubind::mxfp8
