#include "cubind/ops/matmul/shared/problem.h"

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"

namespace cubind::mxfp8 {
namespace {

/// A product whose b has this many times the rows of a is a step of decoding, in which the weights are what is sharded.
constexpr int kSkinnyRatio = 64;

/// `name` starts those of its data, its scales and its attributes.
Factor factor_of(const Call& call, const Sizes& sizes, const std::string& name) {
  const std::string data = call.has_input(name) ? name : name + "_data";
  const bool colwise = call.choice(name + "_direction") == 1;
  const int layout = call.choice(name + "_scale_layout");
  Factor factor{.name = name,
                .data = batched_input(call, sizes, data),
                .dtype = call.input(data).dtype,
                .colwise = colwise,
                .padded = layout != 0,
                .swizzled = layout == 2,
                .lines = call.input(data).dim(colwise ? -1 : -2)};
  if (!call.has_input(name + "_scales")) return factor;
  factor.scales = batched_input(call, sizes, name + "_scales");
  factor.grid = {factor.lines, ceil_div(sizes["k"], kBlock)};
  if (factor.padded) factor.grid = factor.grid.padded();
  return factor;
}

}  // namespace

std::vector<AttributeRule> with_layouts_of(std::initializer_list<std::string> names, std::vector<AttributeRule> rules) {
  for (const std::string& name : names) {
    rules.push_back(AttributeRule::choice(name + "_direction", {"rowwise", "colwise"}));
    rules.push_back(AttributeRule::choice(name + "_scale_layout", {"plain", "padded", "swizzled"}));
  }
  return rules;
}

void add_factor(std::vector<OperandRule>& inputs, const Call& call, const std::string& name, const std::string& data,
                const std::string& lines, const std::string& hint) {
  const auto axes = [&](const std::string& across, const std::string& along) {
    return call.text(name + "_direction") == "colwise" ? concat("... ", along, " ", across)
                                                       : concat("... ", across, " ", along);
  };
  inputs.push_back(
      {.name = data, .axes = axes(lines, "k"), .dtypes = {DType::kFloat8E4m3, DType::kFloat8E5m2}, .hint = hint});
  inputs.push_back({name + "_scales", axes(name + "_scale_lines", name + "_scale_blocks"), {DType::kFloat8E8m0}});
}

void add_quantized(Call& call, const std::string& name, const std::string& data, const QuantizedSpec& operand) {
  call.inputs.push_back({data, operand.data});
  call.inputs.push_back({name + "_scales", operand.scales});
  call.attributes[name + "_direction"] = spelling(operand.direction);
  call.attributes[name + "_scale_layout"] = spelling(operand.scale_layout);
}

BatchedInput batched_input(const Call& call, const Sizes& sizes, const std::string& name) {
  const Shape& batch = sizes.leading();
  Shape dims(call.input(name).shape.begin(), call.input(name).shape.end() - 2);
  dims.insert(dims.begin() + call.mapped_rank, batch.size() - dims.size(), 1);
  BatchedInput input{.name = name, .matrices = product(dims)};
  Expr repeats = 1;
  int run = 2;
  bool in_run = false;
  for (size_t axis = dims.size(); axis-- > 0; repeats = repeats * max(batch[axis], 1)) {
    if (batch[axis].is(1)) continue;
    const bool was_in_run = std::exchange(in_run, !dims[axis].is(1));
    if (!in_run) continue;
    if (!was_in_run && run-- == 0) {
      throw InvalidArgument(call.op, ": ", name, " is ", call.input(name),
                            ", which is broadcast in more than one gap between its leading dimensions; repeat it");
    }
    BatchedInput::Run& filled = run == 0 ? input.outer : input.inner;
    if (!was_in_run) filled.repeats = repeats;
    filled.count = filled.count * max(dims[axis], 1);
  }
  return input;
}

Product product_of(const Call& call, const Sizes& sizes, const std::string& a_name, const std::string& b_name) {
  const Factor a = factor_of(call, sizes, a_name);
  const Factor b = factor_of(call, sizes, b_name);
  return {.batch = product(sizes.leading()), .m = a.lines, .n = b.lines, .k = sizes["k"], .a = a, .b = b};
}

Factor blockwise_factor(const Call& call, const Sizes& sizes, const std::string& name) {
  const bool tiled = call.flag(name + "_block_2d");
  const Spec& data = call.input(name + "_data");
  return {.name = name,
          .data = batched_input(call, sizes, name + "_data"),
          .scales = batched_input(call, sizes, name + "_scales"),
          .scaling = tiled ? Scaling::kTiles : Scaling::kRows,
          .lines = data.dim(-2),
          .grid = {tiled ? ceil_div(data.dim(-2), kWideBlock) : data.dim(-2), ceil_div(data.dim(-1), kWideBlock)}};
}

/// The rows of one operand are cut, and only if the other is one matrix. An operand that one split cuts and another
/// shares would be copied for each device.
std::vector<Independent> independent_lines(const Product& problem) {
  const bool cuts_b =
      problem.a.is_shared() && (!problem.b.is_shared() || (problem.n >= problem.m * kSkinnyRatio).surely());
  const Factor& cut = cuts_b ? problem.b : problem.a;
  // Swizzled scales lie in bands of 128 lines, which for colwise ones are not the columns of the array.
  if ((!cuts_b && !problem.b.is_shared()) || (cut.swizzled && cut.colwise)) return {};
  const int unit = cut.padded || cut.scaling == Scaling::kTiles ? kPaddedSide : 1;
  return {{.axes = {cuts_b ? "n" : "m", cuts_b ? "b_scale_lines" : "a_scale_lines"}, .unit = unit}};
}

std::vector<Independent> matmul_factors(const Call& call, int block) {
  std::vector<Independent> factors;
  for (const auto& [name, axis] : {std::pair<std::string, std::string>{"a", "m"}, {"b", "n"}}) {
    const bool is_padded = call.choice(name + "_scale_layout") != 0;
    if (call.text(name + "_scale_layout") == "swizzled" && call.text(name + "_direction") == "colwise") continue;
    factors.push_back(
        {.axes = {axis, name + "_scale_lines"}, .unit = is_padded || call.flag(name + "_block_2d") ? kPaddedSide : 1});
  }
  if (call.choice("a_scale_layout") + call.choice("b_scale_layout") == 0) {
    factors.push_back({.axes = {"k", "a_scale_blocks", "b_scale_blocks"}, .unit = block});
  }
  return factors;
}

void fold_batch_into_rows(Product& problem) {
  Factor& a = problem.a;
  const auto is_whole = [&](const BatchedInput& input) { return input.matrices.same_as(problem.batch); };
  if (!a.scales || !problem.b.scales || !problem.b.is_shared()) return;
  if (a.colwise || a.padded || a.scaling == Scaling::kTiles || !is_whole(a.data) || !is_whole(*a.scales)) return;
  if ((problem.batch * problem.m >= kMaxProductSize).surely()) return;
  problem.m = a.lines = a.grid.lines = problem.batch * problem.m;
  problem.batch = 1;
  a.data = {.name = a.data.name, .matrices = 1};
  a.scales = {.name = a.scales->name, .matrices = 1};
}

void check_product(const Call& call, const Product& problem, Guards& guards) {
  for (const Factor& factor : {problem.a, problem.b}) {
    if (!factor.scales || factor.is_wide()) continue;
    const Spec& data = call.input(factor.data.name);
    const Spec& scales = call.input(factor.scales->name);
    Spec expected = factor.grid.spec(data.shape, factor.colwise, factor.padded || factor.scaling == Scaling::kTiles);
    expected.dtype = scales.dtype;
    const char* options =
        factor.scaling == Scaling::kMx ? "the direction and scale_layout of the Mxfp8" : "the block_2d of the Fp8";
    require_shape(guards, scales, expected.shape, call.mapped_rank,
                  concat(factor.name, ".scales is ", unmapped(call, scales), ", but ", factor.name, ".data ",
                         unmapped(call, data), " needs ", unmapped(call, expected), "; check ", options));
  }
  guards.require(max(max(problem.batch, problem.k), max(problem.m, problem.n)) < kMaxProductSize,
                 "each size must be below 2^31 - 1024; split the call",
                 {{"batch", problem.batch}, {"m", problem.m}, {"n", problem.n}, {"k", problem.k}});
}

}  // namespace cubind::mxfp8
