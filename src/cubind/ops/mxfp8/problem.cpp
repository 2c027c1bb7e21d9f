#include "cubind/ops/mxfp8/problem.h"

#include <algorithm>
#include <array>

#include "cubind/base/error.h"

namespace cubind::mxfp8 {
namespace {

constexpr std::array kWideTypes = {DType::kFloat32, DType::kBfloat16, DType::kFloat16};

Problem problem_of(const Call& call, std::string_view operand, DType wide, Options options) {
  const Spec& spec = call.input(operand);
  const int rank = spec.rank() - call.mapped_rank;
  if (rank < (options.colwise ? 2 : 1)) {
    throw InvalidArgument(call.op, ": ", operand, " is ", spec, call.mapped_rank > 0 ? " with vmap's dimensions" : "",
                          ", of rank ", rank, "; pass [..., m, n], or [n] with direction=\"rowwise\"");
  }
  const int layout = call.choice("scale_layout", {"plain", "padded", "swizzled"});
  options.swizzled = layout == 2;
  const bool is_vector = rank == 1;
  Problem problem{.shape = spec.shape,
                  .is_vector = is_vector,
                  .batch = product(std::span(spec.shape).first(spec.rank() - (is_vector ? 1 : 2))),
                  .m = is_vector ? 1 : spec.dim(-2),
                  .n = spec.dim(-1),
                  .wide = wide,
                  .options = options,
                  .padded = layout != 0};
  if (!options.colwise && !options.block_2d && !problem.padded) {
    problem.m = problem.batch * problem.m;
    problem.batch = 1;
  }
  return problem;
}

}  // namespace

Spec Problem::data_spec() const { return {shape, options.e5m2 ? DType::kFloat8E5m2 : DType::kFloat8E4m3}; }

Spec Problem::scales_spec(const Side& side) const {
  Shape dims = shape;
  if (padded) {
    if (is_vector) dims.emplace_back();
    dims[dims.size() - 2] = side.colwise ? blocks(side) : lines(side);
    dims.back() = side.colwise ? lines(side) : blocks(side);
  } else {
    dims[dims.size() - (side.colwise ? 2 : 1)] = blocks(side);
  }
  return {dims, DType::kFloat8E8m0};
}

Problem quantize_problem(const Call& call) {
  const Spec& x = call.input("x");
  if (std::ranges::find(kWideTypes, x.dtype) == kWideTypes.end()) {
    throw InvalidArgument(call.op, ": x is ", x, "; convert it to one of ", join(kWideTypes));
  }
  const int direction = call.choice("direction", {"rowwise", "colwise", "both"});
  return problem_of(call, "x", x.dtype,
                    {.rowwise = direction != 1,
                     .colwise = direction != 0,
                     .block_2d = call.flag("block_2d"),
                     .e5m2 = call.choice("format", {"e4m3", "e5m2"}) == 1,
                     .floor = call.choice("rounding", {"rceil", "floor"}) == 1});
}

Problem dequantize_problem(const Call& call) {
  const Spec& data = call.input("data");
  if (data.dtype != DType::kFloat8E4m3 && data.dtype != DType::kFloat8E5m2) {
    throw InvalidArgument(call.op, ": data is ", data, "; view it as ", DType::kFloat8E4m3, " or ", DType::kFloat8E5m2);
  }
  const bool colwise = call.choice("direction", {"rowwise", "colwise"}) == 1;
  return problem_of(call, "data", kWideTypes.at(call.choice("dtype", {"float32", "bfloat16", "float16"})),
                    {.rowwise = !colwise, .colwise = colwise, .e5m2 = data.dtype == DType::kFloat8E5m2});
}

}  // namespace cubind::mxfp8
