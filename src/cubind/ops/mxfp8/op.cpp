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
  if (scales.dtype != expected.dtype) {
    throw InvalidArgument(call.op, ": scales is ", scales, "; view its bytes as ", expected.dtype);
  }
  const std::string message = concat("scales is ", scales, ", but data ", call.input("data"), " needs ", expected,
                                     "; check the direction and scale_layout of the Mxfp8");
  guards.require(Condition(scales.rank() == expected.rank()), message);
  for (int axis = 0; axis < scales.rank(); ++axis) guards.require(scales.dim(axis) == expected.dim(axis), message);
  return {{"y", {problem.shape, problem.wide}}};
}

/// A part must hold whole blocks, and whole tiles of padded scales.
std::vector<NamedSplit> splits(const Problem& problem, const Call& call, const std::vector<Operand>& outputs) {
  const Options& options = problem.options;
  const int rank = static_cast<int>(problem.shape.size());
  const int batch_rank = rank - (problem.is_vector ? 1 : 2);
  std::vector<NamedSplit> found;
  for (int axis = call.mapped_rank; axis < batch_rank; ++axis) found.push_back(batch_split(axis, call.inputs, outputs));
  if (problem.is_vector) return found;
  // The columns stay whole: the kernel is chosen by n, and the size of a part is not known while planning.
  // Swizzled colwise scales run down the columns, so a band of rows is not a run of bytes.
  if (options.swizzled && options.colwise) return found;
  const int block_rows = options.colwise || options.block_2d ? kBlock : 1;
  const int part_rows = problem.padded ? kPaddedSide : block_rows;
  NamedSplit rows = batch_split(batch_rank, call.inputs, outputs);
  rows.parts = problem.shape[batch_rank] / part_rows;
  if ((problem.shape[batch_rank] % part_rows == 0).surely()) found.push_back(rows);
  return found;
}

const bool kRegistered =
    register_op({
        .name = "mxfp8.quantize",
        .infer = infer_quantize,
        .run_cpu = quantize_on_cpu,
        .gpu_backends = gpu_backends(Cast::kQuantize),
        .knobs = cast_knobs(),
        .splits = [](const Call& call,
                     const std::vector<Operand>& outputs) { return splits(quantize_problem(call), call, outputs); },
    }) &&
    register_op({
        .name = "mxfp8.dequantize",
        .infer = infer_dequantize,
        .run_cpu = dequantize_on_cpu,
        .gpu_backends = gpu_backends(Cast::kDequantize),
        .knobs = cast_knobs(),
        .splits = [](const Call& call,
                     const std::vector<Operand>& outputs) { return splits(dequantize_problem(call), call, outputs); },
    });

}  // namespace
}  // namespace cubind::mxfp8
