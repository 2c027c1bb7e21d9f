// Declares mxfp8.matmul, and its typed entry.
#include "cubind/ops/matmul/mxfp8/api.h"
#include "cubind/ops/matmul/mxfp8/backends.h"
#include "cubind/ops/matmul/shared/row_cast.h"

namespace cubind::mxfp8 {
namespace {

OperandRules matmul_operands(const Call& call) {
  const std::string hint = call.choice("a_direction") + call.choice("b_direction") == 0
                               ? "b is [n, k], so pass it untransposed"
                               : "k is the last axis of a rowwise operand, and the one before it of a colwise operand";
  const std::array dtypes = {DType::kBfloat16, DType::kFloat32, DType::kFloat16};
  OperandRules operands{.outputs = {{"c", "... m n", {dtypes.at(call.choice("dtype"))}}}};
  if (call.has_input("a")) {
    operands.inputs.push_back(wide_rule(hint));
  } else {
    add_factor(operands.inputs, call, "a", "a_data", "m", hint);
  }
  add_factor(operands.inputs, call, "b", "b_data", "n", hint);
  return operands;
}

Product mx_product(const Call& call, const Sizes& sizes) {
  Product problem = product_of(call, sizes, "a", "b");
  if (call.has_input("a")) problem.a = wide_factor(call, sizes, Scaling::kMx);
  return problem;
}

void check_matmul(const Call& call, Sizes& sizes, Guards& guards) {
  check_product(call, mx_product(call, sizes), guards);
}

const bool kMatmulIsRegistered = register_op({
    .name = "mxfp8.matmul",
    .attributes = with_layouts_of({"a", "b"}, {AttributeRule::choice("dtype", {"bfloat16", "float32", "float16"}),
                                               AttributeRule::flag("shards_sum")}),
    .operands = matmul_operands,
    .check = check_matmul,
    .broadcasts = true,
    .independent = [](const Call& call, const Sizes& sizes) { return independent_lines(mx_product(call, sizes)); },
    .factors = [](const Call& call) { return matmul_factors(call, kBlock); },
    .run_cpu = [](const Call& call,
                  const HostTensors& tensors) { cast_and_multiply_on_cpu(matmul_problem(call), tensors); },
    .gpu_backends = matmul_backends(),
    .knobs = matmul_knobs(),
});

}  // namespace

Product matmul_problem(const Call& call) {
  Product problem = mx_product(call, sizes_of(call));
  problem.dtype = operands_of(call).outputs[0].dtypes[0];
  fold_batch_into_rows(problem);
  return problem;
}

Operation matmul(const QuantizedSpec& a, const QuantizedSpec& b, const MatmulOptions& options) {
  Call call{.op = "mxfp8.matmul", .attributes = {{"dtype", std::string(name_of(options.dtype))}}};
  add_quantized(call, "a", "a_data", a);
  add_quantized(call, "b", "b_data", b);
  return {std::move(call), options.backend};
}

}  // namespace cubind::mxfp8
