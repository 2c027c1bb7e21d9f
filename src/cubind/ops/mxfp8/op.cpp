// Registers mxfp8.quantize and mxfp8.dequantize.
#include "cubind/base/error.h"
#include "cubind/ops/mxfp8/backends.h"
#include "cubind/ops/mxfp8/problem.h"

namespace cubind::mxfp8 {
namespace {

std::vector<Operand> infer_quantize(const Call& call, Guards& /*guards*/) {
  const Problem problem = quantize_problem(call);
  std::vector<Operand> outputs;
  for (const Side& side : {kRows, kColumns}) {
    if (!problem.has(side)) continue;
    outputs.push_back({side.data, problem.data_spec()});
    outputs.push_back({side.scales, problem.scales_spec(side)});
  }
  return outputs;
}

std::vector<Operand> infer_dequantize(const Call& call, Guards& guards) {
  const Problem problem = dequantize_problem(call);
  const Spec& scales = call.input("scales");
  const Spec expected = problem.scales_spec(problem.dequantized_side());
  const std::string message = concat("scales is ", scales, ", but data ", call.input("data"), " needs ", expected,
                                     "; check the direction and scale_layout of the Mxfp8");
  guards.require(Condition(scales.dtype == expected.dtype && scales.rank() == expected.rank()), message);
  for (int axis = 0; axis < scales.rank(); ++axis) guards.require(scales.dim(axis) == expected.dim(axis), message);
  return {{"y", {problem.shape, problem.wide}}};
}

const bool kRegistered = register_op({.name = "mxfp8.quantize",
                                      .infer = infer_quantize,
                                      .run_cpu = quantize_on_cpu,
                                      .gpu_backends = gpu_backends(Cast::kQuantize),
                                      .knobs = cast_knobs()}) &&
                         register_op({.name = "mxfp8.dequantize",
                                      .infer = infer_dequantize,
                                      .run_cpu = dequantize_on_cpu,
                                      .gpu_backends = gpu_backends(Cast::kDequantize),
                                      .knobs = cast_knobs()});

}  // namespace
}  // namespace cubind::mxfp8
