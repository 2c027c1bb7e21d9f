// Declares gather_attention, its gradient and its weights, and their typed entries.
#include "cubind/base/error.h"
#include "cubind/dispatch/dispatch.h"
#include "cubind/dispatch/gradient.h"
#include "cubind/ops/attention/gather/api.h"
#include "cubind/ops/attention/gather/problem.h"

namespace cubind::attention {
namespace gather {
namespace {

std::vector<AttributeRule> attributes() {
  std::vector<AttributeRule> rules = with_shared_attributes({});
  std::erase_if(rules, [](const AttributeRule& rule) { return rule.name != "scale"; });
  rules.insert(rules.end(),
               {AttributeRule::integer("block_size", 1, 1 << 20, "1 to 2^20"),
                AttributeRule::integer("v_dim", 1, kMaxLength, "1 up to the dim of k, or None if you pass v"),
                AttributeRule::choice("causal", {"top_left", "bottom_right"}, AttributeRule::Kind::kFlagOrChoice),
                AttributeRule::flag("deterministic")});
  return rules;
}

OperandRules forward_operands(const Call& /*call*/) {
  return {.inputs = {queries("batch q_len heads dim"),
                     {.name = "k", .axes = "kv_batch kv_len kv_heads dim", .dtype_of = "q"},
                     {.name = "v", .axes = "kv_batch kv_len kv_heads v_dim", .dtype_of = "q", .optional = true},
                     {.name = "indices",
                      .axes = "batch q_len list_heads top_k",
                      .dtypes = {DType::kInt32},
                      .hint = "one list for all heads is indices[:, :, None]"},
                     {.name = "counts", .axes = "batch q_len list_heads", .dtypes = {DType::kInt32}, .optional = true},
                     {.name = "sinks", .axes = "heads", .dtypes = {DType::kFloat32}, .optional = true}},
          .outputs = {{.name = "out", .axes = "batch q_len heads v_dim", .dtype_of = "q"},
                      {.name = "lse", .axes = "batch heads q_len", .dtypes = {DType::kFloat32}}}};
}

OperandRules backward_operands(const Call& call) {
  auto [inputs, results] = forward_operands(call);
  std::vector<OperandRule> gradients;
  for (const OperandRule& input : std::span(inputs).first(call.has_input("v") ? 3 : 2)) {
    gradients.push_back({.name = "d" + input.name, .axes = input.axes, .dtype_of = "q", .gradient_of = input.name});
  }
  if (call.has_input("sinks")) {
    gradients.push_back(
        {.name = "d_sinks", .axes = "batch heads", .dtypes = {DType::kFloat32}, .gradient_of = "sinks"});
  }
  inputs.insert(inputs.end(), results.begin(), results.end());
  inputs.push_back({.name = "d_out", .axes = results[0].axes, .dtype_of = "q"});
  inputs.push_back({.name = "d_lse", .axes = results[1].axes, .dtypes = {DType::kFloat32}, .optional = true});
  return {std::move(inputs), std::move(gradients)};
}

OperandRules weights_operands(const Call& call) {
  auto [inputs, results] = forward_operands(call);
  std::erase_if(inputs, [](const OperandRule& input) { return input.name == "v" || input.name == "sinks"; });
  inputs.push_back(results[1]);
  return {std::move(inputs), {{.name = "weights", .axes = "batch q_len top_k", .dtypes = {DType::kFloat32}}}};
}

void check_values(const Call& call, Sizes& sizes, Guards& guards) {
  if (call.op.ends_with("weights")) {
    sizes.set("v_dim", sizes["dim"]);
  } else if (call.has_input("v")) {
    guards.require(!call.has("v_dim") ? Condition(1) : sizes["v_dim"] == call.integer("v_dim", 0),
                   "v_dim is not the dim of v; leave it out if you pass v",
                   {{"v_dim", call.integer("v_dim", 0)}, {"the dim of v", sizes["v_dim"]}});
  } else if (call.has("v_dim")) {
    sizes.set("v_dim", call.integer("v_dim", 0));
    guards.require(sizes["v_dim"] <= sizes["dim"], "without v, v_dim must be at most the dim of k",
                   {{"v_dim", sizes["v_dim"]}, {"dim", sizes["dim"]}});
  } else {
    throw InvalidArgument(call.op, ": v is None; pass v, or v_dim to take the values from k[..., :v_dim]");
  }
}

void check(const Call& call, Sizes& sizes, Guards& guards) {
  check_values(call, sizes, guards);
  check_shared(call, sizes, guards, "q and k are read as [batch, len, heads, dim]");
  guards.require((sizes["kv_batch"] == sizes["batch"]) | (sizes["kv_batch"] == 1), "k must have the batch of q, or 1",
                 {{"its batch", sizes["kv_batch"]}, {"batch", sizes["batch"]}});
  guards.require((sizes["list_heads"] == sizes["kv_heads"]) | (sizes["list_heads"] == 1),
                 "axis 2 of indices must be 1 or kv_heads",
                 {{"its size", sizes["list_heads"]}, {"kv_heads", sizes["kv_heads"]}});
  const int64_t block_size = call.integer("block_size", 1);
  guards.require(sizes["top_k"] < kMaxLength / block_size, "top_k x block_size must be below 2^29",
                 {{"top_k", sizes["top_k"]}, {"block_size", block_size}});
  if (!call.flag("causal")) return;
  guards.require(sizes["q_len"] == sizes["kv_len"],
                 "causal=True is ambiguous when the lengths differ; pass \"top_left\" to align the first query with "
                 "the first key, or \"bottom_right\" to align the last with the last",
                 {{"q_len", sizes["q_len"]}, {"kv_len", sizes["kv_len"]}});
}

bool register_pass(Op op) {
  op.attributes = attributes();
  op.check = check;
  op.independent = [](const Call& /*call*/, const Sizes& /*sizes*/) {
    return std::vector<Independent>{{{"batch", "kv_batch"}}, {{"kv_heads", "heads", "list_heads"}}};
  };
  op.knobs = knobs();
  return register_op(std::move(op));
}

const bool kRegistered = register_pass({.name = "gather_attention",
                                        .operands = forward_operands,
                                        .backward = "gather_attention.backward",
                                        .run_cpu = cpu_forward,
                                        .gpu_backends = {tuned_forward()}}) &&
                         register_pass({.name = "gather_attention.backward",
                                        .operands = backward_operands,
                                        .run_cpu = cpu_backward,
                                        .gpu_backends = {tuned_backward()}}) &&
                         register_pass({.name = "gather_attention.weights",
                                        .operands = weights_operands,
                                        .run_cpu = cpu_weights,
                                        .gpu_backends = {tuned_weights()}});

Call forward_call(const GatherInputs& inputs, const GatherOptions& options) {
  Call call = make_call("gather_attention", {{"q", inputs.q},
                                             {"k", inputs.k},
                                             {"v", inputs.v},
                                             {"indices", inputs.indices},
                                             {"counts", inputs.counts},
                                             {"sinks", inputs.sinks}});
  call.set("block_size", options.block_size);
  call.set("v_dim", options.v_dim);
  call.set("causal", options.causal == GatherOptions::Causal::kNone
                         ? Attribute(false)
                         : spell(options.causal, {"", "top_left", "bottom_right"}));
  call.set("scale", options.scale);
  call.set("deterministic", false);
  return call;
}

}  // namespace

Problem make_problem(const Call& call) {
  const Sizes sizes = sizes_of(call);
  return {attention::make_problem(call, sizes), sizes["kv_batch"],  sizes["list_heads"], sizes["top_k"],
          call.integer("block_size", 1),        call.has_input("v")};
}

}  // namespace gather

Operation gather_forward(const GatherInputs& inputs, const GatherOptions& options) {
  return {gather::forward_call(inputs, options), options.backend};
}

Operation gather_backward(const GatherInputs& inputs, const GatherOptions& options, bool has_d_lse) {
  return {backward_call(gather::forward_call(inputs, options), has_d_lse ? 2 : 1), options.backend};
}

Operation gather_weights(const GatherInputs& inputs, const GatherOptions& options) {
  Call call = gather::forward_call(inputs, options);
  call.inputs.push_back(infer_outputs(call).at(1));
  std::erase_if(call.inputs, [](const Operand& input) { return input.name == "v" || input.name == "sinks"; });
  call.op = "gather_attention.weights";
  return {std::move(call), options.backend};
}

}  // namespace cubind::attention
