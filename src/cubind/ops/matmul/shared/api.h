// What the products' typed entries share.
#pragma once

#include "cubind/dispatch/operation.h"
#include "cubind/formats/format.cuh"

namespace cubind::mxfp8 {

/// The specs of a quantized array, and how to read it. It stands for two tensors: the data, then the scales.
struct QuantizedSpec {
  Spec data;
  Spec scales;
  Direction direction = Direction::kRowwise;
  ScaleLayout scale_layout = ScaleLayout::kPlain;
};

}  // namespace cubind::mxfp8

namespace cubind::fp8 {

/// The specs of an array of blockwise fp8. It stands for two tensors: the data, then the scales.
struct QuantizedSpec {
  Spec data;
  Spec scales;
  bool block_2d = false;  ///< A scale serves 128 rows, and not one.
};

}  // namespace cubind::fp8
