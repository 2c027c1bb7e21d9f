// Declares index_top_k, index_scores and its gradient, and their typed entries.
#include "cubind/base/error.h"
#include "cubind/dispatch/gradient.h"
#include "cubind/ops/attention/indexer/api.h"
#include "cubind/ops/attention/indexer/backends.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {
namespace indexer {
namespace {

constexpr const char* kLists = "batch q_len top_k";

std::vector<OperandRule> scoring_inputs() {
  return {queries("batch q_len heads dim"),
          {.name = "k", .axes = "batch kv_len dim", .dtype_of = "q", .hint = "all heads share one key for each token"},
          {.name = "weights", .axes = "batch q_len heads", .dtypes = {DType::kFloat32}}};
}

OperandRules top_k_operands(const Call& /*call*/) {
  OperandRules rules = {scoring_inputs(), {{"indices", kLists, {DType::kInt32}}}};
  for (const char* name : {"starts", "ends"}) {
    rules.inputs.push_back({.name = name, .axes = "batch q_len", .dtypes = {DType::kInt32}, .optional = true});
  }
  return rules;
}

OperandRules scores_operands(const Call& /*call*/) {
  OperandRules rules = {scoring_inputs(), {{"scores", kLists, {DType::kFloat32}}}};
  rules.inputs.push_back({"indices", kLists, {DType::kInt32}});
  return rules;
}

OperandRules gradients_operands(const Call& call) {
  OperandRules rules = {scores_operands(call).inputs};
  rules.inputs.push_back({"d_scores", kLists, {DType::kFloat32}});
  for (const auto& [name, at] : {std::pair("dq", 0), {"dk", 1}, {"d_weights", 2}}) {
    const OperandRule& input = rules.inputs[at];
    rules.outputs.push_back({.name = name, .axes = input.axes, .dtype_of = input.name, .gradient_of = input.name});
  }
  return rules;
}

void check(const Call& call, Sizes& sizes, Guards& guards) {
  if (!sizes.has("top_k")) {
    if (!call.has("top_k")) throw InvalidArgument(call.op, ": top_k is None; pass how many keys each query takes");
    sizes.set("top_k", call.integer("top_k", 0));
  }
  guards.require((sizes["heads"] > 0) & (sizes["dim"] > 0), "heads and dim must be at least 1",
                 {{"heads", sizes["heads"]}, {"dim", sizes["dim"]}});
  guards.require((sizes["q_len"] < kMaxLength) & (sizes["kv_len"] < kMaxLength) & (sizes["top_k"] < kMaxLength),
                 "lengths must be below 2^29",
                 {{"q_len", sizes["q_len"]}, {"kv_len", sizes["kv_len"]}, {"top_k", sizes["top_k"]}});
}

bool register_indexer(Op op) {
  op.check = check;
  op.independent = [](const Call& /*call*/, const Sizes& /*sizes*/) { return std::vector<Independent>{{{"batch"}}}; };
  return register_op(std::move(op));
}

const bool kRegistered =
    register_indexer({.name = "index_top_k",
                      .attributes = {AttributeRule::integer("top_k", 0, kMaxLength - 1, "0 or more, and below 2^29")},
                      .operands = top_k_operands,
                      .run_cpu = top_k_on_cpu,
                      .gpu_backends = top_k_backends()}) &&
    register_indexer({.name = "index_scores",
                      .attributes = {AttributeRule::flag("deterministic")},
                      .operands = scores_operands,
                      .backward = "index_scores.backward",
                      .run_cpu = scores_on_cpu,
                      .gpu_backends = scores_backends()}) &&
    register_indexer({.name = "index_scores.backward",
                      .attributes = {AttributeRule::flag("deterministic")},
                      .operands = gradients_operands,
                      .run_cpu = gradients_on_cpu,
                      .gpu_backends = gradients_backends()});

Call scores_call(const IndexScoresInputs& inputs) {
  return make_call("index_scores",
                   {{"q", inputs.q}, {"k", inputs.k}, {"weights", inputs.weights}, {"indices", inputs.indices}});
}

}  // namespace

Problem make_problem(const Call& call) {
  const Sizes sizes = sizes_of(call);
  return {.dtype = call.input("q").dtype,
          .batch = product(sizes.leading()) * sizes["batch"],
          .q_len = sizes["q_len"],
          .kv_len = sizes["kv_len"],
          .heads = sizes["heads"],
          .dim = sizes["dim"],
          .top_k = sizes["top_k"]};
}

}  // namespace indexer

Operation index_top_k(const IndexTopKInputs& inputs, int64_t top_k, const BackendOptions& backend) {
  Call call = make_call("index_top_k", {{"q", inputs.q},
                                        {"k", inputs.k},
                                        {"weights", inputs.weights},
                                        {"starts", inputs.starts},
                                        {"ends", inputs.ends}});
  call.set("top_k", top_k);
  return {std::move(call), backend};
}

Operation index_scores(const IndexScoresInputs& inputs, const BackendOptions& backend) {
  return {indexer::scores_call(inputs), backend};
}

Operation index_scores_backward(const IndexScoresInputs& inputs, const BackendOptions& backend) {
  return {backward_call(indexer::scores_call(inputs), 1), backend};
}

}  // namespace cubind::attention
