// Declares grouped.matmul, grouped.outer, moe and moe.backward, and their typed entries.
#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/matmul/grouped/api.h"
#include "cubind/ops/matmul/grouped/problem.h"

namespace cubind::grouped {
namespace {

OperandRule rows_rule(std::string axes) { return {"x", std::move(axes), {DType::kBfloat16, DType::kFloat16}}; }

OperandRule sizes_rule() {
  return {
      .name = "group_sizes", .axes = "e", .dtypes = {DType::kInt32, DType::kInt64}, .hint = "pass one for each group"};
}

OperandRules grouped_matmul_operands(const Call& call) {
  OperandRules operands{{rows_rule("m k")}, {{.name = "y", .axes = "m n", .dtype_of = "x"}}};
  const bool transposed = call.flag("transposed");
  add_weights(operands.inputs, call, "w", transposed ? "k" : "n", transposed ? "n" : "k",
              transposed ? "w is [e, k, n]" : "w is [e, n, k], so pass it untransposed");
  operands.inputs.push_back(sizes_rule());
  return operands;
}

void check_grouped_matmul(const Call& call, Sizes& sizes, Guards& guards) {
  if (call.flag("transposed") && call.has_input("w_scales")) {
    throw InvalidArgument(call.op, ": transposed is True, but w is in fp8; transpose its bytes and scales instead");
  }
  check_weights(call, "w", guards);
  check_limits(sizes, sizes["m"], max(sizes["n"], sizes["k"]), guards);
}

std::vector<Independent> width_factors(const Call& call) {
  const int unit = call.has_input("w_scales") ? kSide : 1;
  return {{.axes = {"n", "n_tiles"}, .unit = unit}, {.axes = {"k", "k_tiles"}, .unit = unit}};
}

OperandRules outer_operands(const Call& call) {
  return {{rows_rule("m k"), {.name = "d_y", .axes = "m n", .dtype_of = "x"}, sizes_rule()},
          {{"d_w", "e n k", {parse_dtype(call.has("dtype") ? call.text("dtype") : "bfloat16")}}}};
}

void check_outer(const Call& /*call*/, Sizes& sizes, Guards& guards) {
  check_limits(sizes, sizes["m"], max(sizes["n"], sizes["k"]), guards);
}

std::vector<OperandRule> layer_inputs(const Call& call, bool transposed) {
  if (call.has_input("w_in_scales") != call.has_input("w_out_scales")) {
    throw InvalidArgument(call.op, ": only one of w_in and w_out is in fp8; quantize both or neither");
  }
  std::vector<OperandRule> inputs = {rows_rule("t d")};
  const std::string hint = transposed ? "in fp8, w_in is [e, d, 2h] and w_out is [e, h, d]"
                                      : "w_in is [e, 2h, d], with the gate first, and w_out is [e, d, h]";
  add_weights(inputs, call, "w_in", transposed ? "d" : "two_h", transposed ? "two_h" : "d", hint);
  add_weights(inputs, call, "w_out", transposed ? "h" : "d", transposed ? "d" : "h", hint);
  inputs.push_back({"experts", "t top_k", {DType::kInt32, DType::kInt64}});
  inputs.push_back({"weights", "t top_k", {DType::kFloat32, DType::kBfloat16, DType::kFloat16}});
  return inputs;
}

/// H is in the order of the pairs, and not sorted, so that any run of tokens is a call of its own.
OperandRule hidden_rule() { return {.name = "hidden", .axes = "t top_k two_h", .dtype_of = "x"}; }

OperandRules moe_operands(const Call& call) {
  OperandRules operands{layer_inputs(call, false),
                        {{.name = "y", .axes = "t d", .dtype_of = "x", .sums_fp8 = call.has_input("w_in_scales")}}};
  if (call.flag("return_hidden")) operands.outputs.push_back(hidden_rule());
  return operands;
}

OperandRules moe_backward_operands(const Call& call) {
  OperandRules operands{layer_inputs(call, call.has_input("w_in_scales")),
                        {{.name = "d_x", .axes = "t d", .dtype_of = "x"},
                         {.name = "d_weights", .axes = "t top_k", .dtype_of = "weights"}}};
  operands.inputs.push_back(hidden_rule());
  operands.inputs.push_back({.name = "d_y", .axes = "t d", .dtype_of = "x"});
  for (const auto& [name, axes] : {std::pair("d_w_in", "e two_h d"), std::pair("d_w_out", "e d h")}) {
    if (call.choice(name) != 0) operands.outputs.push_back({name, axes, {parse_dtype(call.text(name))}});
  }
  for (OperandRule& output : operands.outputs) output.sums_fp8 = call.has_input("w_in_scales");
  return operands;
}

void check_layer(const Call& call, Sizes& sizes, Guards& guards) {
  guards.require(sizes["two_h"] == 2 * sizes["h"],
                 "w_in must have twice the h of w_out; they are [e, 2h, d], with the gate first, and [e, d, h]",
                 {{"2h", sizes["two_h"]}, {"h", sizes["h"]}});
  guards.require((sizes["h"] >= 1) & (sizes["d"] >= 1), "the experts have no weights; pass d and h of 1 or more",
                 {{"d", sizes["d"]}, {"h", sizes["h"]}});
  check_weights(call, "w_in", guards);
  check_weights(call, "w_out", guards);
  check_limits(sizes, sizes["t"] * max(sizes["top_k"], 1), max(sizes["d"], sizes["two_h"]), guards);
}

std::vector<Independent> token_factor(const Call& /*call*/) { return {{.axes = {"t"}}}; }
std::vector<Independent> independent_tokens(const Call& call, const Sizes& /*sizes*/) { return token_factor(call); }

AttributeRule activation_rule() {
  std::vector<std::string> names(mxfp8::kActivationNames.begin(), mxfp8::kActivationNames.end());
  std::iter_swap(names.begin(), std::ranges::find(names, "silu"));
  return AttributeRule::choice("activation", std::move(names));
}

const bool kGroupedMatmulIsRegistered = register_op({
    .name = "grouped.matmul",
    .attributes = {AttributeRule::flag("transposed")},
    .operands = grouped_matmul_operands,
    .check = check_grouped_matmul,
    .factors = width_factors,
    .run_cpu = matmul_on_cpu,
    .gpu_backends = matmul_backends(),
    .knobs = grouped_knobs(),
});

const bool kOuterIsRegistered = register_op({
    .name = "grouped.outer",
    .attributes = {gradient_types("dtype", {}), AttributeRule::flag("fp8")},
    .operands = outer_operands,
    .check = check_outer,
    .factors = width_factors,
    .run_cpu = outer_on_cpu,
    .gpu_backends = outer_backends(),
    .knobs = grouped_knobs(),
});

const bool kMoeIsRegistered = register_op({
    .name = "moe",
    .attributes = {activation_rule(), AttributeRule::flag("return_hidden")},
    .operands = moe_operands,
    .check = check_layer,
    .independent = independent_tokens,
    .factors = token_factor,
    .run_cpu = moe_on_cpu,
    .gpu_backends = moe_backends(),
    .knobs = moe_knobs(),
});

const bool kMoeBackwardIsRegistered = register_op({
    .name = "moe.backward",
    .attributes = {activation_rule(), gradient_types("d_w_in", {"none"}), gradient_types("d_w_out", {"none"})},
    .operands = moe_backward_operands,
    .check = check_layer,
    .independent = independent_tokens,
    .factors = token_factor,
    .run_cpu = moe_backward_on_cpu,
    .gpu_backends = moe_backward_backends(),
    .knobs = moe_knobs(),
});

Call layer_call(std::string op, const MoeOperands& operands, Activation activation) {
  Call call = make_call(std::move(op), {{"x", operands.x},
                                        {"w_in", operands.w_in.data},
                                        {"w_in_scales", operands.w_in.scales},
                                        {"w_out", operands.w_out.data},
                                        {"w_out_scales", operands.w_out.scales},
                                        {"experts", operands.experts},
                                        {"weights", operands.weights}});
  call.set("activation", spell(activation, mxfp8::kActivationNames));
  return call;
}

}  // namespace

Operation matmul(Spec x, const Weights& w, Spec group_sizes, const MatmulOptions& options) {
  Call call =
      make_call("grouped.matmul",
                {{"x", std::move(x)}, {"w", w.data}, {"w_scales", w.scales}, {"group_sizes", std::move(group_sizes)}});
  if (options.transposed) call.set("transposed", true);
  return {std::move(call), options.backend};
}

Operation outer(Spec d_y, Spec x, Spec group_sizes, const OuterOptions& options) {
  Call call = make_call("grouped.outer",
                        {{"d_y", std::move(d_y)}, {"x", std::move(x)}, {"group_sizes", std::move(group_sizes)}});
  call.set("dtype", std::string(name_of(options.dtype)));
  if (options.fp8) call.set("fp8", true);
  return {std::move(call), options.backend};
}

Operation moe(const MoeOperands& operands, const MoeOptions& options) {
  Call call = layer_call("moe", operands, options.activation);
  if (options.return_hidden) call.set("return_hidden", true);
  return {std::move(call), options.backend};
}

Operation moe_backward(const MoeOperands& operands, Spec hidden, const MoeBackwardOptions& options) {
  Call call = layer_call("moe.backward", operands, options.activation);
  call.inputs.push_back({"hidden", std::move(hidden)});
  call.inputs.push_back({"d_y", operands.x});
  if (options.d_w_in) call.set("d_w_in", std::string(name_of(*options.d_w_in)));
  if (options.d_w_out) call.set("d_w_out", std::string(name_of(*options.d_w_out)));
  return {std::move(call), options.backend};
}

}  // namespace cubind::grouped
