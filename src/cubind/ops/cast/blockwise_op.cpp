// Declares blockwise fp8's casts: fp8.quantize, quantize_gradient, quantize_norm and dequantize, with their typed
// entries, and the gradient of an activation that fp8.linear has fused.
#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/cast/api.h"
#include "cubind/ops/cast/rules.h"

namespace cubind::mxfp8 {
namespace {

std::vector<AttributeRule> blockwise_attributes(Cast cast, std::string_view name) {
  using Rule = AttributeRule;
  if (name == kWideGradient) {
    return {Rule::choice("activation", {kActivationNames.begin(), kActivationNames.end()}), Rule::flag("gated")};
  }
  if (cast == Cast::kDequantize) {
    return {Rule::flag("block_2d"), Rule::choice("dtype", {"float32", "bfloat16", "float16"})};
  }
  std::vector<Rule> rules = {Rule::flag("block_2d"),
                             Rule::choice("direction", {"rowwise", "transposed", "both"}),
                             Rule::choice("rounding", {"rceil", "none"}),
                             Rule::flag("shows_infinity"),
                             Rule::flag("pads"),
                             Rule::flag("shares_scales")};
  add_prologue_attributes(cast, rules);
  return rules;
}

OperandRules blockwise_operands(Cast cast, const Call& call) {
  const int direction = call.choice("direction");
  const bool may_be_vector = direction == 0 && !call.flag("block_2d");
  const std::string rows = may_be_vector ? "... m? " : "... m ";
  OperandRules operands{.inputs = cast_inputs(cast, call, rows)};
  std::vector<OperandRule>& outputs = operands.outputs;
  if (cast == Cast::kDequantize) {
    outputs.push_back({"y", rows + "n", {wide_dtypes().at(call.choice("dtype"))}});
    return operands;
  }
  if (call.op == kWideGradient) {
    outputs.push_back({.name = "y", .axes = rows + "n", .dtype_of = "g"});
    return operands;
  }
  for (const Side& side : {kRows, kColumns}) {
    if (direction == (side.colwise ? 0 : 1)) continue;
    const bool is_exact = cast != Cast::kNorm;
    outputs.push_back({.name = side.data,
                       .axes = side.colwise ? "... n transposed_m" : rows + "n",
                       .dtypes = {DType::kFloat8E4m3},
                       .scales = side.scales,
                       .is_exact = is_exact});
    // Each axis is named for the side of x that it runs along.
    outputs.push_back({.name = side.scales,
                       .axes = !side.colwise ? concat("... ", side.scales, "_m? ", side.scales, "_n")
                                             : concat("... ", side.scales, "_n ", side.scales, "_m"),
                       .dtypes = {DType::kFloat32},
                       .is_exact = is_exact});
  }
  add_prologue_outputs(call, rows, outputs);
  return operands;
}

void check_blockwise(Cast cast, const Call& call, Sizes& sizes, Guards& guards) {
  const Problem problem = check_inputs(cast, call, sizes, guards);
  if (problem.stays_wide() && !problem.has_prologue()) {
    throw InvalidArgument(call.op, ": there is no activation; pass one, such as \"silu\"");
  }
  if (cast == Cast::kDequantize) {
    const Spec expected = problem.scales_spec(problem.dequantized_side());
    require_shape(guards, call.input("scales"), expected.shape, 0,
                  concat("scales is ", call.input("scales"), ", but data ", call.input("data"), " needs ", expected,
                         "; check the block_2d of the Fp8"));
    return;
  }
  sizes.set("transposed_m", problem.transposed_length());
  for (const Side& side : {kRows, kColumns}) {
    const auto [lines, blocks] = problem.scales(side);
    const bool counts_rows = !side.colwise && !problem.options.block_2d;
    if (!problem.is_vector)
      sizes.set(concat(side.scales, "_m"), counts_rows ? sizes["m"] : side.colwise ? blocks : lines);
    sizes.set(concat(side.scales, "_n"), side.colwise ? lines : blocks);
  }
}

/// A part must hold whole blocks.
std::vector<Independent> blockwise_splits(Cast cast, const Call& call, const Sizes& /*sizes*/) {
  const Problem problem = problem_of(cast, call);
  const Options& options = problem.options;
  if (problem.is_vector || problem.form.dbias) return {};
  return {{.axes = {"m", "transposed_m", "scales_m", "row_scales_m", "column_scales_m"},
           .unit = options.colwise || options.block_2d ? problem.block() : 1}};
}

bool register_blockwise(Cast cast, const std::string& name) {
  const auto run_cpu = cast == Cast::kDequantize ? dequantize_blockwise_on_cpu : quantize_blockwise_on_cpu;
  return register_op({.name = name,
                      .attributes = blockwise_attributes(cast, name),
                      .operands = std::bind_front(blockwise_operands, cast),
                      .check = std::bind_front(check_blockwise, cast),
                      .independent = std::bind_front(blockwise_splits, cast),
                      .factors = std::bind_front(cast_factors, cast),
                      .run_cpu = std::bind_front(run_cpu, cast),
                      .gpu_backends = gpu_backends(cast),
                      .knobs = cast_knobs(cast, true)});
}

const bool kBlockwiseRegistered = register_blockwise(Cast::kQuantize, "fp8.quantize") &&
                                  register_blockwise(Cast::kGradient, "fp8.quantize_gradient") &&
                                  register_blockwise(Cast::kGradient, std::string(kWideGradient)) &&
                                  register_blockwise(Cast::kNorm, "fp8.quantize_norm") &&
                                  register_blockwise(Cast::kDequantize, "fp8.dequantize");

}  // namespace
}  // namespace cubind::mxfp8

namespace cubind::fp8 {
namespace {

Operation quantizing_blockwise(Call call, const QuantizeOptions& options) {
  call.attributes.insert({{"direction", spell(options.direction, {"rowwise", "transposed", "both"})},
                          {"block_2d", options.block_2d},
                          {"rounding", spell(options.rounding, {"rceil", "none"})}});
  if (options.activation != Activation::kNone) {
    call.attributes["activation"] = spell(options.activation, mxfp8::kActivationNames);
  }
  if (options.gated) call.attributes["gated"] = true;
  return {std::move(call), options.backend};
}

}  // namespace

Operation quantize(Spec x, const QuantizeOptions& options) {
  return quantizing_blockwise(make_call("fp8.quantize", {{"x", std::move(x)}}), options);
}

Operation quantize_gradient(Spec g, std::optional<Spec> x, const GradientOptions& options) {
  Call call = make_call("fp8.quantize_gradient", {{"g", std::move(g)}, {"x", std::move(x)}});
  call.attributes = {{"return_dbias", options.return_dbias}};
  return quantizing_blockwise(std::move(call), options.cast);
}

Operation quantize_norm(Spec x, Spec gamma, std::optional<Spec> beta, const NormOptions& options) {
  Call call =
      make_call("fp8.quantize_norm", {{"x", std::move(x)}, {"gamma", std::move(gamma)}, {"beta", std::move(beta)}});
  call.attributes = {{"kind", spell(options.kind, {"rms", "layer"})},
                     {"epsilon", options.epsilon},
                     {"return_stats", options.return_stats}};
  return quantizing_blockwise(std::move(call), options.cast);
}

Operation dequantize(Spec data, Spec scales, const DequantizeOptions& options) {
  Call call = make_call("fp8.dequantize", {{"data", std::move(data)}, {"scales", std::move(scales)}});
  call.attributes = {{"block_2d", options.block_2d}, {"dtype", std::string(name_of(options.dtype))}};
  return {std::move(call), options.backend};
}

}  // namespace cubind::fp8
