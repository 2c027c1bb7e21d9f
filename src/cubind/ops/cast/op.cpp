// Declares the casts: mxfp8.quantize, quantize_gradient, quantize_norm and dequantize, and their typed entries.
#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/cast/api.h"
#include "cubind/ops/cast/rules.h"

namespace cubind::mxfp8 {
namespace {

std::vector<AttributeRule> cast_attributes(Cast cast) {
  using Rule = AttributeRule;
  const Rule layout = Rule::choice("scale_layout", {"plain", "padded", "swizzled"});
  if (cast == Cast::kDequantize) {
    return {layout, Rule::choice("direction", {"rowwise", "colwise"}),
            Rule::choice("dtype", {"float32", "bfloat16", "float16"})};
  }
  std::vector<Rule> rules = {layout, Rule::choice("direction", {"rowwise", "colwise", "both"}),
                             Rule::choice("format", {"e4m3", "e5m2"}), Rule::choice("rounding", {"rceil", "floor"}),
                             Rule::flag("block_2d")};
  add_prologue_attributes(cast, rules);
  return rules;
}

OperandRules cast_operands(Cast cast, const Call& call) {
  const int direction = call.choice("direction");
  const bool has_groups = call.has_input("group_sizes");
  const std::string rows = direction == 0 && !has_groups ? "... m? " : "... m ";
  OperandRules operands{.inputs = cast_inputs(cast, call, rows)};
  std::vector<OperandRule>& outputs = operands.outputs;
  if (cast == Cast::kDequantize) outputs.push_back({"y", rows + "n", {wide_dtypes().at(call.choice("dtype"))}});
  for (const Side& side : {kRows, kColumns}) {
    if (cast == Cast::kDequantize || direction == (side.colwise ? 0 : 1)) continue;
    // A norm's configs sum in different orders, which now and then changes a rounding.
    const bool is_exact = cast != Cast::kNorm;
    const DType dtype = call.text("format") == "e5m2" ? DType::kFloat8E5m2 : DType::kFloat8E4m3;
    outputs.push_back(
        {.name = side.data, .axes = rows + "n", .dtypes = {dtype}, .scales = side.scales, .is_exact = is_exact});
    outputs.push_back({.name = side.scales,
                       .axes = concat("... ", side.scales, "_m? ", side.scales, "_n"),
                       .dtypes = {DType::kFloat8E8m0},
                       .is_exact = is_exact});
  }
  add_prologue_outputs(call, rows, outputs);
  return operands;
}

void check_cast(Cast cast, const Call& call, Sizes& sizes, Guards& guards) {
  const Problem problem = check_inputs(cast, call, sizes, guards);
  if (cast == Cast::kDequantize) {
    const Spec expected = problem.scales_spec(problem.dequantized_side());
    require_shape(guards, call.input("scales"), expected.shape, 0,
                  concat("scales is ", call.input("scales"), ", but data ", call.input("data"), " needs ", expected,
                         "; check the ", problem.options.grouped ? "group_sizes" : "direction",
                         " and scale_layout of the Mxfp8"));
    return;
  }
  for (const Side& side : {kRows, kColumns}) {
    if (!problem.has(side)) continue;
    const Spec scales = problem.scales_spec(side);
    if (problem.padded || !problem.is_vector) sizes.set(concat(side.scales, "_m"), scales.dim(-2));
    sizes.set(concat(side.scales, "_n"), scales.dim(-1));
  }
}

/// A part must hold whole blocks, and whole tiles of padded scales. The columns stay whole: the kernel is chosen by n,
/// and the size of a part is not known while planning.
std::vector<Independent> independent_rows(Cast cast, const Call& call, const Sizes& /*sizes*/) {
  const Problem problem = problem_of(cast, call);
  const Options& options = problem.options;
  // Swizzled colwise scales run down the columns, so a band of rows is not a run of bytes.
  if (problem.is_vector || options.grouped || problem.form.dbias || (options.swizzled && options.colwise)) return {};
  const int block_rows = options.colwise || options.block_2d ? kBlock : 1;
  return {{.axes = {"m", "scales_m", "row_scales_m", "column_scales_m"},
           .unit = problem.padded ? kPaddedSide : block_rows}};
}

bool register_cast(Cast cast, std::string name) {
  return register_op({.name = std::move(name),
                      .attributes = cast_attributes(cast),
                      .operands = std::bind_front(cast_operands, cast),
                      .check = std::bind_front(check_cast, cast),
                      .independent = std::bind_front(independent_rows, cast),
                      .factors = std::bind_front(cast_factors, cast),
                      .run_cpu = std::bind_front(cast == Cast::kDequantize ? dequantize_on_cpu : quantize_on_cpu, cast),
                      .gpu_backends = gpu_backends(cast),
                      .knobs = cast_knobs(cast)});
}

const bool kRegistered =
    register_cast(Cast::kQuantize, "mxfp8.quantize") && register_cast(Cast::kGradient, "mxfp8.quantize_gradient") &&
    register_cast(Cast::kNorm, "mxfp8.quantize_norm") && register_cast(Cast::kDequantize, "mxfp8.dequantize");

Operation quantizing(Call call, const QuantizeOptions& options) {
  call.attributes.insert({{"direction", spelling(options.direction)},
                          {"format", spell(options.format, {"e4m3", "e5m2"})},
                          {"block_2d", options.block_2d},
                          {"scale_layout", spelling(options.scale_layout)},
                          {"rounding", spell(options.rounding, {"rceil", "floor"})}});
  if (options.activation != Activation::kNone) {
    call.attributes["activation"] = spell(options.activation, kActivationNames);
  }
  if (options.gated) call.attributes["gated"] = true;
  if (options.group_sizes) call.inputs.push_back({"group_sizes", *options.group_sizes});
  return {std::move(call), options.backend};
}

}  // namespace

Operation quantize(Spec x, const QuantizeOptions& options) {
  return quantizing(make_call("mxfp8.quantize", {{"x", std::move(x)}}), options);
}

Operation quantize_gradient(Spec g, std::optional<Spec> x, const GradientOptions& options) {
  Call call = make_call("mxfp8.quantize_gradient", {{"g", std::move(g)}, {"x", std::move(x)}});
  call.attributes = {{"return_dbias", options.return_dbias}};
  return quantizing(std::move(call), options.cast);
}

Operation quantize_norm(Spec x, Spec gamma, std::optional<Spec> beta, const NormOptions& options) {
  Call call =
      make_call("mxfp8.quantize_norm", {{"x", std::move(x)}, {"gamma", std::move(gamma)}, {"beta", std::move(beta)}});
  call.attributes = {{"kind", spell(options.kind, {"rms", "layer"})},
                     {"epsilon", options.epsilon},
                     {"return_stats", options.return_stats}};
  return quantizing(std::move(call), options.cast);
}

Operation dequantize(Spec data, Spec scales, const DequantizeOptions& options) {
  Call call =
      make_call("mxfp8.dequantize",
                {{"data", std::move(data)}, {"scales", std::move(scales)}, {"group_sizes", options.group_sizes}});
  call.attributes = {{"direction", spelling(options.direction)},
                     {"scale_layout", spelling(options.scale_layout)},
                     {"dtype", std::string(name_of(options.dtype))}};
  return {std::move(call), options.backend};
}

}  // namespace cubind::mxfp8
