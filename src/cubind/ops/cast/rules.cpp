#include "cubind/ops/cast/rules.h"

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"

namespace cubind::mxfp8 {
namespace {

std::vector<OperandRule> array_inputs(Cast cast, const Call& call, const std::string& rows) {
  const bool gated = call.flag("gated");
  switch (cast) {
    case Cast::kQuantize: return {{"x", rows + (gated ? "twice_n" : "n"), wide_dtypes()}};
    case Cast::kGradient:
      return {{"g", rows + (gated ? "half_n" : "n"), wide_dtypes()},
              {.name = "x",
               .axes = rows + "n",
               .dtype_of = "g",
               .optional = true,
               .hint = "pass g in the shape of the activation's result"}};
    case Cast::kNorm:
      return {{"x", rows + "n", wide_dtypes()},
              {.name = "gamma", .axes = "n", .dtypes = wide_dtypes(), .hint = "pass one value for each column"},
              {.name = "beta",
               .axes = "n",
               .dtypes = wide_dtypes(),
               .optional = true,
               .hint = "pass one value for each column"}};
    default:
      if (is_blockwise(call)) {
        return {{"data", rows + "n", {DType::kFloat8E4m3}}, {"scales", "... scales_m? scales_n", {DType::kFloat32}}};
      }
      return {{"data", rows + "n", {DType::kFloat8E4m3, DType::kFloat8E5m2}},
              {"scales", "... scales_m? scales_n", {DType::kFloat8E8m0}}};
  }
}

void check_activation(const Call& call, bool is_gradient) {
  const bool has_activation = call.choice("activation") != 0;
  if (call.flag("gated") && !has_activation) {
    throw InvalidArgument(call.op, ": gated is True, but there is no activation; pass one, such as \"silu\"");
  }
  if (!is_gradient || call.has_input("x") == has_activation) return;
  throw InvalidArgument(call.op, has_activation ? ": x is missing; with an activation, pass the input that it had"
                                                : ": x is given, but no activation; name one, or leave x out");
}

}  // namespace

std::vector<DType> wide_dtypes() { return {DType::kFloat32, DType::kBfloat16, DType::kFloat16}; }

void add_prologue_attributes(Cast cast, std::vector<AttributeRule>& rules) {
  using Rule = AttributeRule;
  if (cast == Cast::kNorm) {
    rules.insert(rules.end(),
                 {Rule::choice("kind", {"rms", "layer"}), Rule::flag("return_stats"),
                  Rule::real("epsilon", 0, std::numeric_limits<float>::max(), "a finite number from 0 up")});
  } else {
    rules.insert(rules.end(),
                 {Rule::choice("activation", {kActivationNames.begin(), kActivationNames.end()}), Rule::flag("gated")});
  }
  if (cast == Cast::kGradient) rules.push_back(Rule::flag("return_dbias"));
}

std::vector<OperandRule> cast_inputs(Cast cast, const Call& call, const std::string& rows) {
  std::vector<OperandRule> inputs = array_inputs(cast, call, rows);
  if (is_blockwise(call)) return inputs;
  inputs.push_back(
      {.name = "group_sizes", .axes = "... groups", .dtypes = {DType::kInt32, DType::kInt64}, .optional = true});
  return inputs;
}

void add_prologue_outputs(const Call& call, const std::string& rows, std::vector<OperandRule>& outputs) {
  const bool has_groups = call.has_input("group_sizes");
  if (call.flag("return_dbias")) outputs.push_back({"dbias", has_groups ? "... groups n" : "... n", {DType::kFloat32}});
  if (call.flag("return_stats")) {
    if (call.text("kind") == "layer") outputs.push_back({"mean", rows, {DType::kFloat32}});
    outputs.push_back({"rstd", rows, {DType::kFloat32}});
  }
}

Problem check_inputs(Cast cast, const Call& call, Sizes& sizes, Guards& guards) {
  check_activation(call, cast == Cast::kGradient);
  const Problem problem = problem_of(cast, call);
  sizes.set("n", problem.n);
  if (call.flag("gated")) {
    const Spec& x = call.input("x");
    guards.require(x.dim(-1) % 2 == 0, concat("x is ", x, "; with gated=True its rows are [u | w], of even length"));
  }
  if (sizes.has("half_n")) {
    guards.require(sizes["half_n"] == problem.n / 2, concat("g is ", call.input("g"), " and x is ", call.input("x"),
                                                            "; pass g in the shape of the activation's result"));
  }
  if (sizes.has("groups")) {
    guards.require((sizes["groups"] >= 1) & (sizes["groups"] <= 1 << 24),
                   concat("group_sizes is ", call.input("group_sizes"), "; pass from 1 to 2^24 groups"));
  }
  if (problem.options.grouped) {
    guards.require(problem.m <= INT32_MAX, "a matrix with groups must have fewer than 2^31 rows", {{"m", problem.m}});
  }
  return problem;
}

std::vector<Independent> cast_factors(Cast cast, const Call& call) {
  const Problem problem = problem_of(cast, call);
  const Options& options = problem.options;
  if (problem.is_vector || problem.padded || call.has_input("group_sizes")) return {};
  const auto unit = [&](bool has_blocks) { return has_blocks || options.block_2d ? problem.block() : 1; };
  std::vector<Independent> factors = {
      {.axes = {"m", "transposed_m", "scales_m", "row_scales_m", "column_scales_m"}, .unit = unit(options.colwise)}};
  if (!problem.is_norm() && !problem.form.gated) {
    factors.push_back({.axes = {"n", "scales_n", "row_scales_n", "column_scales_n"},
                       .unit = unit(options.rowwise || call.flag("shares_scales"))});
  }
  return factors;
}

}  // namespace cubind::mxfp8
