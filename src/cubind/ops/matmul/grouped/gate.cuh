// What an expert computes between its two products, for the host and the device alike. A row of H is [u | w].
#pragma once

#include "cubind/formats/activate.cuh"

namespace cubind::grouped {

/// An element of A.
CUBIND_HOST_DEVICE float gate(mxfp8::Activation activation, float u, float w) {
  return mxfp8::activate(activation, u).value * w;
}

struct GateGradient {
  float du;
  float dw;
  float weighted;  ///< p * A.
  float dp;        ///< One term of it.
};

/// `d` is an element of the cotangent times w_out, and `p` the pair's weight.
CUBIND_HOST_DEVICE GateGradient gate_gradient(mxfp8::Activation activation, float u, float w, float d, float p) {
  const mxfp8::Activated f = mxfp8::activate(activation, u);
  const float a = f.value * w;
  const float da = p * d;
  return {.du = f.slope * da * w, .dw = f.value * da, .weighted = p * a, .dp = d * a};
}

}  // namespace cubind::grouped
