// The activations of the fused casts and of the layer of experts. activate.cuh computes them.
#pragma once

#ifndef __CUDACC__
#include <initializer_list>
#endif

namespace cubind::mxfp8 {

enum class Activation : unsigned char { kNone, kGelu, kSilu, kRelu, kQuickGelu, kSquaredRelu };

#ifndef __CUDACC__
inline constexpr auto kActivationNames = {"none", "gelu", "silu", "relu", "quick_gelu", "squared_relu"};
#endif

}  // namespace cubind::mxfp8
