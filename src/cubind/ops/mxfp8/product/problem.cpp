#include "cubind/ops/mxfp8/product/problem.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/mxfp8/problem.h"

namespace cubind::mxfp8 {
namespace {

constexpr std::array kResultTypes = {DType::kBfloat16, DType::kFloat32, DType::kFloat16};

/// Reads the inputs of one call, whose leading dimensions broadcast as in NumPy, after those that vmap has added.
class InputReader {
 public:
  InputReader(const Call& call, Guards& guards) : call_(call), guards_(guards) {
    int rank = 0;
    for (const auto& [name, spec] : call.inputs) {
      if (spec.rank() - call.mapped_rank < 2) {
        throw InvalidArgument(call.op, ": ", name, " is ", own(spec), "; pass a matrix, or a batch of them");
      }
      rank = std::max(rank, spec.rank() - 2);
    }
    batch_.assign(rank, 1);
    for (const auto& [name, spec] : call.inputs) {
      const Shape dims = batch_dims(spec);
      for (int axis = 0; axis < rank; ++axis) {
        if (batch_[axis].known() == 1) batch_[axis] = dims[axis];
        if (dims[axis].known() == 1) continue;
        guards.require(dims[axis] == batch_[axis],
                       concat(name, " is ", spec, ", whose leading dimensions must each be those of the others, or 1"),
                       {{"its size", dims[axis]}, {"theirs", batch_[axis]}});
      }
    }
  }

  [[nodiscard]] BatchedInput batched(std::string_view name) const {
    const Shape dims = batch_dims(call_.input(name));
    BatchedInput input{.name = std::string(name), .matrices = product(dims)};
    Expr repeats = 1;
    int run = 2;
    bool in_run = false;
    for (size_t axis = dims.size(); axis-- > 0; repeats = repeats * max(batch_[axis], 1)) {
      if (batch_[axis].known() == 1) continue;
      const bool was_in_run = std::exchange(in_run, dims[axis].known() != 1);
      if (!in_run) continue;
      if (!was_in_run && run-- == 0) {
        throw InvalidArgument(call_.op, ": ", name, " is ", call_.input(name),
                              ", which is broadcast in more than one gap between its leading dimensions; repeat it");
      }
      const size_t at = 2 * static_cast<size_t>(run);
      if (!was_in_run) input.map.at(at) = repeats;
      input.map.at(at + 1) = input.map.at(at + 1) * max(dims[axis], 1);
    }
    return input;
  }

  [[nodiscard]] Factor bf16_factor(std::string_view name, std::string_view way_out) const {
    const Spec& spec = call_.input(name);
    if (spec.dtype != DType::kBfloat16) throw InvalidArgument(call_.op, ": ", name, " is ", own(spec), "; ", way_out);
    return {.data = batched(name), .dtype = spec.dtype, .lines = spec.dim(-2)};
  }

  /// `name` starts those of its scales and its attributes.
  [[nodiscard]] Factor quantized_factor(std::string_view name, std::string_view data_name) const {
    const Spec& data = call_.input(data_name);
    const std::string scales_name = concat(name, "_scales");
    const Spec& scales = call_.input(scales_name);
    if (data.dtype != DType::kFloat8E4m3 && data.dtype != DType::kFloat8E5m2) {
      throw InvalidArgument(call_.op, ": ", name, ".data is ", own(data), "; view it as ", DType::kFloat8E4m3, " or ",
                            DType::kFloat8E5m2);
    }
    if (scales.dtype != DType::kFloat8E8m0) {
      throw InvalidArgument(call_.op, ": ", name, ".scales is ", own(scales), "; view its bytes as ",
                            DType::kFloat8E8m0);
    }
    const bool colwise = call_.choice(concat(name, "_direction"), {"rowwise", "colwise"}) == 1;
    const int layout = call_.choice(concat(name, "_scale_layout"), {"plain", "padded", "swizzled"});
    const Problem cast{.shape = data.shape, .m = data.dim(-2), .n = data.dim(-1), .padded = layout != 0};
    const Side& side = colwise ? kColumns : kRows;
    const Spec expected = cast.scales_spec(side);
    const std::string message = concat(name, ".scales is ", own(scales), ", but ", name, ".data ", own(data), " needs ",
                                       own(expected), "; check the direction and scale_layout of the Mxfp8");
    guards_.require(Condition(scales.rank() == expected.rank()), message);
    for (int axis = call_.mapped_rank; axis < scales.rank(); ++axis) {
      guards_.require(scales.dim(axis) == expected.dim(axis), message);
    }
    return {.data = batched(data_name),
            .scales = batched(scales_name),
            .dtype = data.dtype,
            .colwise = colwise,
            .padded = cast.padded,
            .swizzled = layout == 2,
            .lines = data.dim(colwise ? -1 : -2),
            .scale_lines = cast.lines(side),
            .scale_blocks = cast.blocks(side)};
  }

  [[nodiscard]] Expr k_of(const Factor& factor) const {
    return call_.input(factor.data.name).dim(factor.colwise ? -2 : -1);
  }

  [[nodiscard]] Product product_of(const Factor& a, const Factor& b) const {
    Product result{
        .batch_shape = batch_, .batch = product(batch_), .m = a.lines, .n = b.lines, .k = k_of(a), .a = a, .b = b};
    guards_.require(max(max(result.batch, result.k), max(result.m, result.n)) < kMaxProductSize,
                    "each size must be below 2^31 - 1024; split the call",
                    {{"batch", result.batch}, {"m", result.m}, {"n", result.n}, {"k", result.k}});
    return result;
  }

  [[nodiscard]] Spec own(const Spec& spec) const { return unmapped(call_, spec); }

 private:
  [[nodiscard]] Shape batch_dims(const Spec& spec) const {
    Shape dims(spec.shape.begin(), spec.shape.end() - 2);
    dims.insert(dims.begin() + call_.mapped_rank, batch_.size() - dims.size(), 1);
    return dims;
  }

  const Call& call_;
  Guards& guards_;
  Shape batch_;
};

/// One tall product fills tiles better than a batch of short ones, and reads b once.
void fold_batch_into_rows(Product& problem) {
  Factor& a = problem.a;
  const auto is_whole = [&](const BatchedInput& input) { return input.matrices.same_as(problem.batch); };
  if (!a.scales || !problem.b.scales || !problem.b.is_shared()) return;
  if (a.colwise || a.padded || !is_whole(a.data) || !is_whole(*a.scales)) return;
  if ((problem.batch * problem.m >= kMaxProductSize).surely()) return;
  problem.m = a.lines = a.scale_lines = problem.batch * problem.m;
  problem.batch = 1;
  a.data = {.name = a.data.name, .matrices = 1};
  a.scales = {.name = a.scales->name, .matrices = 1};
}

}  // namespace

Product matmul_problem(const Call& call, Guards& guards) {
  const InputReader inputs(call, guards);
  const Factor a = inputs.quantized_factor("a", "a_data");
  const Factor b = inputs.quantized_factor("b", "b_data");
  guards.require(inputs.k_of(a) == inputs.k_of(b),
                 concat("a has k=", inputs.k_of(a), " but b has k=", inputs.k_of(b), "; ",
                        a.colwise || b.colwise ? "k is the last axis of a rowwise operand, and the one before it of a "
                                                 "colwise operand"
                                               : "b is [n, k], so pass it untransposed"));
  Product problem = inputs.product_of(a, b);
  problem.dtype = kResultTypes.at(call.choice("dtype", {"bfloat16", "float32", "float16"}));
  fold_batch_into_rows(problem);
  return problem;
}

Projection projection_problem(const Call& call, Guards& guards) {
  const InputReader inputs(call, guards);
  const Factor x = inputs.bf16_factor("x", "convert it to bfloat16");
  const Factor w = call.find("w_scales") == nullptr ? inputs.bf16_factor("w", "convert it to bfloat16, or quantize it")
                                                    : inputs.quantized_factor("w", "w");
  if (w.colwise) throw InvalidArgument(call.op, ": w is colwise; quantize it rowwise");
  guards.require(inputs.k_of(x) == inputs.k_of(w), concat("x has k=", inputs.k_of(x), " but w has k=", inputs.k_of(w),
                                                          "; w is [heads * 192, k], so pass it untransposed"));
  guards.require(w.lines % kHeadFeatures == 0, "w must have 192 rows for each head", {{"its rows", w.lines}});
  const DType table_dtype = call.input("cos").dtype;
  for (const char* name : {"cos", "sin"}) {
    const Spec& table = call.input(name);
    if (table.dtype != table_dtype || std::ranges::count(kResultTypes, table_dtype) == 0) {
      throw InvalidArgument(call.op, ": ", name, " is ", inputs.own(table), "; give cos and sin the same one of ",
                            join(kResultTypes));
    }
    guards.require((table.dim(-2) == x.lines) & (table.dim(-1) == kRotaryFeatures),
                   concat(name, " is ", inputs.own(table), "; pass [t, 64], with a row for each token of x"),
                   {{"t", x.lines}});
  }
  return {.product = inputs.product_of(x, w),
          .heads = w.lines / kHeadFeatures,
          .cos = inputs.batched("cos"),
          .sin = inputs.batched("sin"),
          .table_dtype = table_dtype};
}

Product matmul_problem(const Call& call) {
  Guards checked(call.op);
  return matmul_problem(call, checked);
}

Projection projection_problem(const Call& call) {
  Guards checked(call.op);
  return projection_problem(call, checked);
}

Struct batch_map_argument(const BatchedInput& input) {
  Struct map;
  for (const Expr& field : input.map) map.fields.emplace_back(i32(field));
  return map;
}

Struct factor_argument(const Factor& factor, const Plan& plan) {
  const auto flag = [](bool value) { return Scalar{DType::kUint8, Expr(value)}; };
  return {{plan.buffer(factor.data.name), factor.scales ? Argument(plan.buffer(factor.scales->name)) : nullptr,
           i64(factor.scale_lines), i64(factor.scale_blocks), batch_map_argument(factor.data),
           batch_map_argument(factor.scales.value_or(BatchedInput{})), i32(factor.lines), flag(factor.colwise),
           flag(factor.e5m2()), flag(factor.swizzled)}};
}

Struct head_argument(const Projection& problem, const Plan& plan) {
  const auto table = [&](const BatchedInput& input) {
    return Struct{{plan.buffer(input.name), batch_map_argument(input)}};
  };
  return {{table(problem.cos), table(problem.sin), plan.buffer(kRows.data), plan.buffer(kRows.scales),
           plan.buffer(kColumns.data), plan.buffer(kColumns.scales)}};
}

}  // namespace cubind::mxfp8
