#include "cubind/ops/attention/shared/function/functions.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/shared/function/derivative.h"
#include "cubind/ops/attention/shared/function/dropout.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {
namespace {

using ir::Id;
using ir::Kind;
using ir::kNone;
using ir::Type;

/// `side` is "score" or "mask", here and below.
std::string captured_name(std::string_view side, size_t index) { return concat(side, "_array", index); }

bool is_captured(std::string_view name) { return name.starts_with("score_array") || name.starts_with("mask_array"); }

template <class Read>
auto read_function(const Call& call, std::string_view side, const Read& read) {
  const std::string attribute = concat(side, "_mod");
  try {
    return read(std::get<std::string>(call.attributes.at(attribute)));
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(call.op, ": ", attribute, " is no function that can be run: ", error.what());
  }
}

std::vector<DType> dtypes_of(Type type) {
  using enum DType;
  if (type == Type::kBool) return {kBool};
  if (type == Type::kLong) return {kInt64, kInt32};  // JAX narrows the int64 of a mask that PyTorch has made.
  return type == Type::kInt ? std::vector{kInt32, kInt16, kInt8, kUint8} : std::vector{kFloat32, kBfloat16, kFloat16};
}

std::vector<OperandRule> captured_rules(const Call& call, std::string_view side) {
  std::vector<OperandRule> rules;
  if (!call.has(concat(side, "_mod"))) return rules;
  for (const auto [type, rank] : read_function(call, side, ir::arrays_of)) {
    OperandRule rule{.name = captured_name(side, rules.size()), .dtypes = dtypes_of(type)};
    for (int axis = 0; axis < rank; ++axis) rule.axes += concat(rule.name, "_axis", axis, " ");
    rules.push_back(std::move(rule));
  }
  return rules;
}

OperandRule bias_rule() {
  return {.name = "bias",
          .axes = "bias_batch bias_heads bias_q_len bias_kv_len",
          .dtypes = {DType::kFloat32, DType::kBfloat16, DType::kFloat16, DType::kBool},
          .optional = true};
}

/// Bit 0 of the attribute `gradients` is for the bias, and the next ones are for the arrays of score_mod.
std::vector<OperandRule> differentiated_rules(const Call& call) {
  std::vector<OperandRule> candidates = captured_rules(call, "score");
  candidates.insert(candidates.begin(), bias_rule());
  std::vector<OperandRule> chosen;
  for (size_t bit = 0; bit < candidates.size(); ++bit) {
    if ((call.integer("gradients", 0) >> bit & 1) == 0 || !call.has_input(candidates[bit].name)) continue;
    chosen.push_back(std::move(candidates[bit]));
  }
  return chosen;
}

class Composer {
 public:
  explicit Composer(const Call& call) : call_(call), program_(functions_.program) {}

  Functions compose() && {
    const ir::Arguments local{program_.leaf(Kind::kScore), program_.leaf(Kind::kBatch), program_.leaf(Kind::kHead),
                              program_.leaf(Kind::kQuery), program_.leaf(Kind::kKey)};
    ir::Arguments global = in_whole_problem(local);
    ir::Arguments seen = in_sequence(global);
    if (call_.has_input("bias")) add_bias(local);
    if (functions_.score != kNone) seen.score = functions_.score;
    if (call_.has("score_mod")) functions_.score = parse("score", seen, Type::kFloat);
    seen.score = kNone;
    if (call_.has("mask_mod")) hide_unless(parse("mask", seen, Type::kBool));
    if (const double rate = call_.real("dropout", 0); rate > 0) {
      if (call_.flag("shares_dropout")) global.batch = global.head = program_.integer(0);
      functions_.kept = ir::is_kept(program_, load("seed", {}), global, rate);
      functions_.kept_scale = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0;
    }
    if (call_.has_input("d_out") && functions_.score != kNone) add_derivatives(local.score);
    return std::move(functions_);
  }

 private:
  int array(const std::string& name) {
    std::vector<Functions::Array>& arrays = functions_.arrays;
    const auto found = std::ranges::find(arrays, name, &Functions::Array::name);
    if (found != arrays.end()) return static_cast<int>(found - arrays.begin());
    const Spec own = unmapped(call_, call_.input(name));
    arrays.push_back({name, own.dtype, own.shape});
    return static_cast<int>(arrays.size()) - 1;
  }

  Id load(const std::string& name, const std::vector<Id>& indices, Type type = Type::kInt) {
    return program_.load(array(name), type, indices);
  }

  /// A shard or a piece of a ring is told where it lies.
  ir::Arguments in_whole_problem(ir::Arguments at) {
    if (call_.has_input("batch_ids")) at.batch = load("batch_ids", {at.batch});
    if (call_.has_input("head_ids")) at.head = load("head_ids", {at.head});
    if (!call_.has_input("origin")) return at;
    at.query = program_.apply(Kind::kAdd, {at.query, load("origin", {program_.integer(0)})});
    at.key = program_.apply(Kind::kAdd, {at.key, load("origin", {program_.integer(1)})});
    return at;
  }

  ir::Arguments in_sequence(ir::Arguments at) {
    if (!call_.has_input("q_sequences")) return at;
    at.batch = load("q_sequences", {at.query});
    at.query = load("q_positions", {at.query});
    at.key = load("kv_positions", {at.key});
    return at;
  }

  void hide_unless(Id condition) {
    Id& visible = functions_.visible;
    visible = visible == kNone ? condition : program_.apply(Kind::kAnd, {visible, condition});
  }

  void add_bias(const ir::Arguments& at) {
    const Spec bias = unmapped(call_, call_.input("bias"));
    std::vector<Id> indices = {at.batch, at.head, at.query, at.key};
    for (size_t axis = 0; axis < indices.size(); ++axis) {
      if (bias.shape[axis].is(1)) indices[axis] = program_.integer(0);
    }
    if (bias.dtype == DType::kBool) {
      hide_unless(load("bias", indices, Type::kBool));
    } else {
      functions_.score = program_.apply(Kind::kAdd, {at.score, load("bias", indices, Type::kFloat)});
    }
  }

  Id parse(std::string_view side, ir::Arguments arguments, Type type) {
    arguments.first_array = static_cast<int>(functions_.arrays.size());
    for (const OperandRule& rule : captured_rules(call_, side)) array(rule.name);
    return read_function(call_, side, [&](std::string_view text) {
      const Id result = ir::parse_into(program_, text, arguments);
      if (program_[result].type != type) throw InvalidArgument("its result is no ", ir::name_of(type));
      return result;
    });
  }

  void add_derivatives(Id score) {
    for (const OperandRule& rule : differentiated_rules(call_)) {
      const int index = array(rule.name);
      functions_.arrays[index].has_gradient = true;
    }
    std::vector<Id> sources = {score};
    for (const Id id : program_.needed_by(std::span(&functions_.score, 1))) {
      const ir::Node& node = program_[id];
      if (node.kind == Kind::kLoad && functions_.arrays[node.array].has_gradient) sources.push_back(id);
    }
    const std::vector<Id> slopes = ir::differentiate(program_, functions_.score, sources);
    functions_.slope = slopes[0] == kNone ? program_.real(0) : slopes[0];
    for (size_t at = 1; at < sources.size(); ++at) {
      if (slopes[at] != kNone) functions_.terms.push_back({sources[at], slopes[at]});
    }
  }

  const Call& call_;
  Functions functions_;
  ir::Program& program_;
};

void check_bias(const Sizes& sizes, Guards& guards) {
  for (const char* axis : {"batch", "heads", "q_len", "kv_len"}) {
    const Expr& own = sizes[concat("bias_", axis)];
    const Expr whole = sizes.has(axis) ? sizes[axis] : Expr(1);
    guards.require((own == whole) | (own == 1), "bias must broadcast to [batch, heads, q_len, kv_len]",
                   {{concat("its ", axis), own}, {axis, whole}});
  }
}

}  // namespace

bool is_read_by_functions(std::string_view operand) {
  if (operand.starts_with("d_")) operand.remove_prefix(2);
  constexpr auto kNames = std::to_array<std::string_view>(
      {"bias", "seed", "batch_ids", "head_ids", "origin", "q_sequences", "q_positions", "kv_positions"});
  return is_captured(operand) || std::ranges::count(kNames, operand) != 0;
}

bool has_functions(const Call& call) {
  return call.has("score_mod") || call.has("mask_mod") || call.has_input("bias") || call.real("dropout", 0) > 0;
}

Functions functions_of(const Call& call) { return has_functions(call) ? Composer(call).compose() : Functions{}; }

std::vector<ir::HostArray> host_arrays(const Functions& functions,
                                       const std::function<const void*(const std::string&)>& data_of) {
  std::vector<ir::HostArray> arrays;
  for (const Functions::Array& array : functions.arrays) {
    arrays.push_back({.data = data_of(array.name), .dtype = array.dtype});
    std::ranges::transform(array.shape, std::back_inserter(arrays.back().shape), value_of);
  }
  return arrays;
}

std::vector<AttributeRule> with_function_attributes(std::vector<AttributeRule> own) {
  own.insert(own.end(), {AttributeRule::choice("score_mod", {}), AttributeRule::choice("mask_mod", {}),
                         AttributeRule::real("dropout", 0, 1, "a probability from 0 to 1"),
                         AttributeRule::flag("shares_dropout"),  // Among all batch entries and heads.
                         AttributeRule::integer("gradients", 0, (2 << ir::kMaxCaptured) - 1, "a bit for each array")});
  return own;
}

std::vector<OperandRule> with_function_inputs(const Call& call, std::vector<OperandRule> own) {
  if (!has_functions(call)) return own;
  const auto add_integers = [&](const char* name, const char* axes, bool optional) {
    own.push_back({.name = name, .axes = axes, .dtypes = {DType::kInt32}, .optional = optional});
  };
  own.push_back(bias_rule());
  for (const char* side : {"score", "mask"}) std::ranges::move(captured_rules(call, side), std::back_inserter(own));
  if (call.real("dropout", 0) > 0) add_integers("seed", "", false);
  add_integers("head_ids", "heads", true);
  if (!is_varlen(call)) {
    add_integers("batch_ids", "batch", true);
    add_integers("origin", "2", true);
  } else if (call.has("score_mod") || call.has("mask_mod")) {
    add_integers("q_sequences", "q_len", false);
    add_integers("q_positions", "q_len", false);
    add_integers("kv_positions", "kv_len", false);
  }
  return own;
}

std::vector<OperandRule> with_function_gradients(const Call& call, std::vector<OperandRule> own) {
  for (const OperandRule& input : differentiated_rules(call)) {
    own.push_back(
        {.name = "d_" + input.name, .axes = input.axes, .dtypes = {DType::kFloat32}, .gradient_of = input.name});
  }
  return own;
}

void check_functions(const Call& call, const Sizes& sizes, Guards& guards) {
  if (call.has_input("bias")) check_bias(sizes, guards);
  for (const OperandRule& rule : differentiated_rules(call)) {
    if (!is_integer(call.input(rule.name).dtype)) continue;
    throw InvalidArgument(call.op, ": ", rule.name, " is ", call.input(rule.name), ", so it can have no gradient");
  }
  for (const Functions::Array& array : functions_of(call).arrays) {
    if (!is_captured(array.name)) continue;
    for (const Expr& size : array.shape) {
      guards.require((size > 0) & (size <= INT32_MAX),
                     "each axis of an array that a function reads must have from 1 to 2^31 - 1 entries",
                     {{array.name, size}});
    }
  }
}

void add_function(Call& call, std::string_view side, const std::string& text, const std::vector<Spec>& arrays) {
  if (!text.empty()) call.attributes[concat(side, "_mod")] = text;
  for (size_t at = 0; at < arrays.size(); ++at) call.inputs.push_back({captured_name(side, at), arrays[at]});
}

std::vector<Independent> where_functions_allow(const Call& call, std::vector<Independent> axes) {
  for (Independent& independent : axes) {
    independent.axes.emplace_back(independent.axes[0] == "batch" ? "bias_batch" : "bias_heads");
  }
  // Without its ids, a shard would count from 0.
  Call without_bias = call;
  std::erase_if(without_bias.inputs, [](const Operand& input) { return input.name == "bias"; });
  const Functions functions = functions_of(without_bias);
  int on = 0;
  for (const Id root : {functions.score, functions.visible, functions.kept}) {
    if (root != kNone) on |= functions.program[root].on;
  }
  std::erase_if(axes, [&](const Independent& independent) {
    const bool is_batch = independent.axes[0] == "batch";
    return (on & (is_batch ? ir::kOnBatch : ir::kOnHead)) != 0 && !call.has_input(is_batch ? "batch_ids" : "head_ids");
  });
  return axes;
}

}  // namespace cubind::attention
