// Declares mxfp8.mla_q_projection, and its typed entries.
#include "cubind/base/error.h"
#include "cubind/ops/matmul/projection/api.h"
#include "cubind/ops/matmul/projection/backends.h"

namespace cubind::mxfp8 {
namespace {

OperandRules projection_operands(const Call& call) {
  const std::string hint = "w is [heads * 192, k], so pass it untransposed";
  const std::string table = concat("... t ", kRotaryFeatures);
  OperandRules operands;
  const auto add = [&](const std::string& name, const std::string& lines, const std::string& advice) {
    if (call.has_input(name + "_scales")) return add_factor(operands.inputs, call, name, name, lines, advice);
    operands.inputs.push_back(
        {.name = name, .axes = concat("... ", lines, " k"), .dtypes = {DType::kBfloat16}, .hint = advice});
  };
  add("x", "t", "");
  add("w", "n", hint);
  auto& [inputs, outputs] = operands;
  const std::string of_tables = "pass [t, 64], with a row for each token of x";
  inputs.push_back({.name = "cos",
                    .axes = table,
                    .dtypes = {DType::kBfloat16, DType::kFloat32, DType::kFloat16},
                    .hint = of_tables});
  inputs.push_back({.name = "sin", .axes = table, .dtype_of = "cos", .hint = of_tables});
  for (const Side& side : {kRows, kColumns}) {
    outputs.push_back({.name = side.data,
                       .axes = concat("... t heads ", kHeadFeatures),
                       .dtypes = {DType::kFloat8E4m3},
                       .scales = side.scales,
                       .is_exact = true});
    outputs.push_back({.name = side.scales,
                       .axes = side.colwise ? concat("... t_blocks heads ", kHeadFeatures)
                                            : concat("... t heads ", kHeadFeatures / kBlock),
                       .dtypes = {DType::kFloat8E8m0},
                       .is_exact = true});
  }
  return operands;
}

void check_projection(const Call& call, Sizes& sizes, Guards& guards) {
  const Product problem = product_of(call, sizes, "x", "w");
  for (const Factor& factor : {problem.a, problem.b}) {
    if (factor.colwise) throw InvalidArgument(call.op, ": ", factor.name, " is colwise; quantize it rowwise");
  }
  guards.require(problem.n % kHeadFeatures == 0, "w must have 192 rows for each head", {{"its rows", problem.n}});
  check_product(call, problem, guards);
  for (const char* table : {"cos", "sin"}) batched_input(call, sizes, table);
  sizes.set("heads", problem.n / kHeadFeatures);
  sizes.set("t_blocks", ceil_div(problem.m, kBlock));
}

std::vector<Independent> independent_tokens(const Call& call, const Sizes& sizes) {
  const Product problem = product_of(call, sizes, "x", "w");
  if (!problem.b.is_shared()) return {};
  if (problem.a.scales) {
    return {{.axes = {"t", "t_blocks", "x_scale_lines"}, .unit = problem.a.padded ? kPaddedSide : kBlock}};
  }
  return {{.axes = {"t", "t_blocks"}, .unit = kBlock}};
}

const bool kProjectionIsRegistered = register_op({
    .name = "mxfp8.mla_q_projection",
    .attributes = with_layouts_of({"x", "w"}, {}),
    .operands = projection_operands,
    .check = check_projection,
    .broadcasts = true,
    .independent = independent_tokens,
    .run_cpu = project_on_cpu,
    .gpu_backends = projection_backends(),
    .knobs = projection_knobs(),
});

}  // namespace

Projection projection_problem(const Call& call) {
  const Sizes sizes = sizes_of(call);
  return {.product = product_of(call, sizes, "x", "w"),
          .heads = sizes["heads"],
          .cos = batched_input(call, sizes, "cos"),
          .sin = batched_input(call, sizes, "sin"),
          .table_dtype = call.input("cos").dtype};
}

namespace {

using SpecOrQuantized = std::variant<Spec, QuantizedSpec>;

Operation projection_of(const SpecOrQuantized& x, const SpecOrQuantized& w, Spec cos, Spec sin,
                        const MlaOptions& options) {
  Call call{.op = "mxfp8.mla_q_projection"};
  for (const auto& [name, operand] : {std::pair("x", &x), std::pair("w", &w)}) {
    if (const auto* quantized = std::get_if<QuantizedSpec>(operand)) {
      add_quantized(call, name, name, *quantized);
    } else {
      call.inputs.push_back({name, std::get<Spec>(*operand)});
    }
  }
  call.inputs.push_back({"cos", std::move(cos)});
  call.inputs.push_back({"sin", std::move(sin)});
  return {std::move(call), options.backend};
}

}  // namespace

Operation mla_q_projection(Spec x, Spec w, Spec cos, Spec sin, const MlaOptions& options) {
  return projection_of(std::move(x), std::move(w), std::move(cos), std::move(sin), options);
}

Operation mla_q_projection(Spec x, const QuantizedSpec& w, Spec cos, Spec sin, const MlaOptions& options) {
  return projection_of(std::move(x), w, std::move(cos), std::move(sin), options);
}

Operation mla_q_projection(const QuantizedSpec& x, Spec w, Spec cos, Spec sin, const MlaOptions& options) {
  return projection_of(x, std::move(w), std::move(cos), std::move(sin), options);
}

Operation mla_q_projection(const QuantizedSpec& x, const QuantizedSpec& w, Spec cos, Spec sin,
                           const MlaOptions& options) {
  return projection_of(x, w, std::move(cos), std::move(sin), options);
}

}  // namespace cubind::mxfp8
