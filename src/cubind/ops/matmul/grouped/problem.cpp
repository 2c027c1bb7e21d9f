#include "cubind/ops/matmul/grouped/problem.h"

#include <algorithm>

#include "cubind/base/text.h"
#include "cubind/dispatch/op_shapes.h"

namespace cubind::grouped {

void add_weights(std::vector<OperandRule>& inputs, const Call& call, const std::string& name, const std::string& lines,
                 const std::string& terms, const std::string& hint) {
  const std::string axes = concat("e ", lines, " ", terms);
  if (!call.has_input(name + "_scales")) {
    inputs.push_back({.name = name, .axes = axes, .dtype_of = "x", .hint = hint});
    return;
  }
  inputs.push_back({.name = name, .axes = axes, .dtypes = {DType::kFloat8E4m3}, .hint = hint});
  inputs.push_back({.name = name + "_scales",
                    .axes = concat("e ", lines, "_tiles ", terms, "_tiles"),
                    .dtypes = {DType::kFloat32},
                    .hint = "quantize the weights with block_2d=True"});
}

void check_weights(const Call& call, const std::string& name, Guards& guards) {
  const Spec* scales = call.find(name + "_scales");
  if (scales == nullptr) return;
  Spec expected{call.input(name).shape, DType::kFloat32};
  for (Expr& size : std::span(expected.shape).last(2)) size = ceil_div(size, kSide);
  require_shape(
      guards, *scales, expected.shape, call.mapped_rank,
      concat(name, ".scales is ", unmapped(call, *scales), ", but ", name, ".data ", unmapped(call, call.input(name)),
             " needs ", unmapped(call, expected), "; quantize the weights with block_2d=True"));
}

void check_limits(const Sizes& sizes, const Expr& rows, const Expr& widest, Guards& guards) {
  const Expr entries = product(sizes.leading());
  guards.require(sizes["e"] >= 1, "there are no groups; pass weights for one or more");
  guards.require(entries * sizes["e"] <= kMaxGroups, "there may be 65536 groups at most; split the call",
                 {{"groups", entries * sizes["e"]}});
  guards.require(max(entries * rows, widest) < kMaxSize, "each size must be below 2^30; split the call",
                 {{"rows", entries * rows}, {"columns", widest}});
}

AttributeRule gradient_types(std::string name, std::vector<std::string> others) {
  others.insert(others.end(), {"bfloat16", "float16", "float32"});
  return AttributeRule::choice(std::move(name), std::move(others));
}

Layer layer_of(const Call& call) {
  const Sizes sizes = sizes_of(call);
  const Expr entries = product(sizes.leading());
  const auto* named =
      std::ranges::find(mxfp8::kActivationNames, call.has("activation") ? call.text("activation") : "silu");
  return {.entries = entries,
          .tokens = entries * sizes["t"],
          .groups = entries * sizes["e"],
          .top_k = sizes["top_k"],
          .d = sizes["d"],
          .h = sizes["h"],
          .dtype = call.input("x").dtype,
          .activation = static_cast<Activation>(named - mxfp8::kActivationNames.begin()),
          .is_fp8 = call.has_input("w_in_scales")};
}

}  // namespace cubind::grouped
