// What the grouped ops' declarations and backends share.
#pragma once

#include "cubind/dispatch/op.h"
#include "cubind/ops/matmul/grouped/rows/params.cuh"

namespace cubind::grouped {

/// Kernels count rows and pairs in 31 bits, with room for the padding of every group.
inline constexpr int64_t kMaxSize = int64_t{1} << 30;
/// Each group's thread block adds up the sizes before its own.
inline constexpr int64_t kMaxGroups = 1 << 16;

/// Declares the weights `name` [e, lines, terms]: in the type of x, or in E4M3 with `name`_scales for 128 x 128 tiles.
void add_weights(std::vector<OperandRule>& inputs, const Call& call, const std::string& name, const std::string& lines,
                 const std::string& terms, const std::string& hint);
/// Checks the shape of their scales, if they have any.
void check_weights(const Call& call, const std::string& name, Guards& guards);
/// Under vmap, the groups and rows of all entries count.
void check_limits(const Sizes& sizes, const Expr& rows, const Expr& widest, Guards& guards);

/// A choice of the types that a gradient of weights may have, after `others`.
AttributeRule gradient_types(std::string name, std::vector<std::string> others);

/// The sizes of moe and of moe.backward. The entries of vmap make one layer, with all their tokens and experts.
struct Layer {
  Expr entries;
  Expr tokens;
  Expr groups;
  Expr top_k;
  Expr d;
  Expr h;
  DType dtype = DType::kBfloat16;
  Activation activation = Activation::kSilu;
  bool is_fp8 = false;

  [[nodiscard]] Expr pairs() const { return tokens * top_k; }
};

Layer layer_of(const Call& call);

void matmul_on_cpu(const Call& call, const HostTensors& tensors);
void outer_on_cpu(const Call& call, const HostTensors& tensors);
void moe_on_cpu(const Call& call, const HostTensors& tensors);
void moe_backward_on_cpu(const Call& call, const HostTensors& tensors);

std::vector<GpuBackend> matmul_backends();
std::vector<GpuBackend> outer_backends();
std::vector<GpuBackend> moe_backends();
std::vector<GpuBackend> moe_backward_backends();
std::vector<Knob> grouped_knobs();
std::vector<Knob> moe_knobs();

}  // namespace cubind::grouped
