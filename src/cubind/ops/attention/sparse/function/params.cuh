// What a main kernel takes besides Params, if its call has a function. planned.cpp fills it.
#pragma once

#include "cubind/ops/attention/sparse/params.cuh"

namespace cubind::attention {

/// The captured arrays of two functions, and the few that a call's other options bring.
inline constexpr int kMostArrays = 42;
inline constexpr int kMostArrayAxes = 4;

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
struct FunctionArray : Input<void> {
  int sizes[kMostArrayAxes];
  long long elements;  ///< Of one entry of vmap's dimensions.
  float* sums;         ///< Its gradient.
};

struct FunctionParams {
  device::TensorMap staged;  ///< [matrices, queries, keys], of the array that comes through shared memory.
  FunctionArray arrays[kMostArrays];
  Input<unsigned> whole_blocks;
  float* max_logit;
  float score_factor;  ///< Above 0. Turns what Rule::score gives into the function's score.
  float kept_scale;
};
// NOLINTEND(modernize-avoid-c-arrays)

struct ParamsWithFunction : Params {
  FunctionParams function;
};

}  // namespace cubind::attention
