// Declares fp8.matmul, and its typed entry.
#include "cubind/base/text.h"
#include "cubind/formats/blockwise.cuh"
#include "cubind/ops/matmul/fp8/api.h"
#include "cubind/ops/matmul/fp8/backends.h"
#include "cubind/ops/matmul/shared/row_cast.h"

namespace cubind::fp8 {
namespace {

OperandRules matmul_operands(const Call& call) {
  const std::string hint = "b is [n, k], so pass it untransposed";
  const std::array dtypes = {DType::kBfloat16, DType::kFloat32, DType::kFloat16};
  OperandRules operands{.outputs = {{"c", "... m n", {dtypes.at(call.choice("dtype"))}}}};
  const auto add = [&](const std::string& name, const std::string& axes) {
    operands.inputs.push_back({.name = name + "_data", .axes = axes, .dtypes = {DType::kFloat8E4m3}, .hint = hint});
    operands.inputs.push_back(
        {name + "_scales", concat("... ", name, "_scale_lines ", name, "_scale_blocks"), {DType::kFloat32}});
  };
  call.has_input("a") ? operands.inputs.push_back(mxfp8::wide_rule(hint)) : add("a", "... m k");
  add("b", "... n k");
  return operands;
}

mxfp8::Product blockwise_product(const Call& call, const Sizes& sizes) {
  const mxfp8::Factor a =
      call.has_input("a") ? wide_factor(call, sizes, mxfp8::Scaling::kRows) : mxfp8::blockwise_factor(call, sizes, "a");
  const mxfp8::Factor b = mxfp8::blockwise_factor(call, sizes, "b");
  return {.batch = product(sizes.leading()), .m = a.lines, .n = b.lines, .k = sizes["k"], .a = a, .b = b};
}

const bool kMatmulIsRegistered = register_op({
    .name = "fp8.matmul",
    .attributes = {AttributeRule::choice("dtype", {"bfloat16", "float32", "float16"}),
                   AttributeRule::flag("a_block_2d"), AttributeRule::flag("b_block_2d"),
                   AttributeRule::flag("shards_sum")},
    .operands = matmul_operands,
    .check = [](const Call& call, Sizes& sizes,
                Guards& guards) { check_product(call, blockwise_product(call, sizes), guards); },
    .broadcasts = true,
    .independent = [](const Call& call,
                      const Sizes& sizes) { return independent_lines(blockwise_product(call, sizes)); },
    .factors = [](const Call& call) { return mxfp8::matmul_factors(call, kBlock); },
    .run_cpu = [](const Call& call,
                  const HostTensors& tensors) { cast_and_multiply_on_cpu(matmul_problem(call), tensors); },
    .gpu_backends = matmul_backends(),
    .knobs = matmul_knobs(),
});

}  // namespace

mxfp8::Product matmul_problem(const Call& call) {
  mxfp8::Product problem = blockwise_product(call, sizes_of(call));
  problem.dtype = operands_of(call).outputs[0].dtypes[0];
  fold_batch_into_rows(problem);
  return problem;
}

Operation matmul(const QuantizedSpec& a, const QuantizedSpec& b, const MatmulOptions& options) {
  Call call{
      .op = "fp8.matmul",
      .inputs = {{"a_data", a.data}, {"a_scales", a.scales}, {"b_data", b.data}, {"b_scales", b.scales}},
      .attributes = {
          {"dtype", std::string(name_of(options.dtype))}, {"a_block_2d", a.block_2d}, {"b_block_2d", b.block_2d}}};
  return {std::move(call), options.backend};
}

}  // namespace cubind::fp8
