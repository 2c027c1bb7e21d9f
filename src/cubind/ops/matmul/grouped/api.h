// The typed entries of the grouped products and of the layer of experts.
#pragma once

#include "cubind/dispatch/operation.h"
#include "cubind/formats/activation.cuh"

namespace cubind::grouped {

/// A matrix for each group: in the type of x, or in E4M3 with a float32 scale for each 128 x 128 tile. It stands for
/// the data, and then any scales. With scales, the other factor is cast to blockwise fp8 too.
struct Weights {
  Spec data;
  std::optional<Spec> scales{};
};

struct MatmulOptions {
  bool transposed = false;  ///< w is [e, k, n], as for the gradient of x. Not in fp8.
  BackendOptions backend{};
};

/// Takes x [m, k], w [e, n, k] and group_sizes [e]. Gives y [m, n].
Operation matmul(Spec x, const Weights& w, Spec group_sizes, const MatmulOptions& options = {});

struct OuterOptions {
  DType dtype = DType::kBfloat16;
  bool fp8 = false;  ///< Casts both factors, in blocks of rows that start anew with each group.
  BackendOptions backend{};
};

/// Takes d_y [m, n], x [m, k] and group_sizes [e]. Gives the gradient of matmul's w, [e, n, k].
Operation outer(Spec d_y, Spec x, Spec group_sizes, const OuterOptions& options = {});

/// In the order of their tensors.
struct MoeOperands {
  Spec x;         ///< [t, d]
  Weights w_in;   ///< [e, 2h, d], with the gate first.
  Weights w_out;  ///< [e, d, h]
  Spec experts;   ///< [t, top_k]
  Spec weights;   ///< [t, top_k]
};

struct MoeOptions {
  mxfp8::Activation activation = mxfp8::Activation::kSilu;
  bool return_hidden = false;
  BackendOptions backend{};
};

/// Gives y [t, d], and then if asked H [t, top_k, 2h], which the backward pass needs.
Operation moe(const MoeOperands& operands, const MoeOptions& options = {});

struct MoeBackwardOptions {
  mxfp8::Activation activation = mxfp8::Activation::kSilu;
  std::optional<DType> d_w_in{};  ///< The type of that gradient, if it is wanted.
  std::optional<DType> d_w_out{};
  BackendOptions backend{};
};

/// Takes moe's operands, H and the cotangent of y. Weights in fp8 come transposed, as [e, d, 2h] and [e, h, d]. Gives
/// the gradients of x and of `weights`, and then those of w_in and w_out that are wanted.
Operation moe_backward(const MoeOperands& operands, Spec hidden, const MoeBackwardOptions& options = {});

}  // namespace cubind::grouped
