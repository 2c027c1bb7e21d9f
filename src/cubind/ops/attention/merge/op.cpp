// Declares merge_attention and its gradient, with their backends and their typed entries.
#include "cubind/dispatch/op.h"

#include "cubind/base/parallel.h"
#include "cubind/base/text.h"
#include "cubind/dispatch/gradient.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/ops/attention/merge/api.h"
#include "cubind/ops/attention/merge/rows.cuh"

namespace cubind::attention {
namespace merging {
namespace {

constexpr const char* kBackward = "merge_attention_backward";
constexpr int64_t kTaskRows = 256;

bool has_heads_first(const Call& call) { return call.text("layout") == "bhsd"; }

OperandRules operands(const Call& call) {
  const std::string out = has_heads_first(call) ? "batch? heads q_len dim" : "batch? q_len heads dim";
  const std::string lse = "batch? heads q_len";
  const bool is_backward = call.op == kBackward;
  const bool has_more = call.has_input("more_outs") || call.has_input("more_lses");
  OperandRules rules;
  for (const std::string prefix : {"", "more_"}) {
    const bool optional = !prefix.empty() && !has_more;
    for (const bool of_lse : {false, true}) {
      const std::string name = prefix + (of_lse ? "lses" : "outs");
      const std::string axes = concat(prefix, "parts ", of_lse ? lse : out);
      std::vector dtypes = {DType::kFloat32};
      if (!of_lse) dtypes.insert(dtypes.begin(), {DType::kBfloat16, DType::kFloat16});
      rules.inputs.push_back({.name = name, .axes = axes, .dtypes = dtypes, .optional = optional});
      if (!is_backward || optional) continue;
      rules.outputs.push_back({.name = "d_" + name, .axes = axes, .dtype_of = name, .gradient_of = name});
    }
  }
  std::vector<OperandRule>& whole = is_backward ? rules.inputs : rules.outputs;
  whole.push_back({.name = is_backward ? "d_out" : "out", .axes = out, .dtype_of = "outs"});
  whole.push_back({.name = is_backward ? "d_lse" : "lse", .axes = lse, .dtypes = {DType::kFloat32}});
  return rules;
}

void check(const Call& /*call*/, Sizes& sizes, Guards& guards) {
  const Expr parts = sizes["parts"] + (sizes.has("more_parts") ? sizes["more_parts"] : 0);
  guards.require((sizes["heads"] * sizes["q_len"] < int64_t{1} << 31) & (sizes["dim"] < 1 << 24) & (parts < 1 << 24),
                 "heads x q_len must be below 2^31, and dim and the number of parts below 2^24");
}

/// Calls `set_stack(stack, outs, lses)` with the names of each Stack's arrays, and `set(number, value)` with the
/// others.
template <class Fields, class SetStack, class Set>
void fill(const Call& call, Fields& params, const SetStack& set_stack, const Set& set) {
  const Sizes sizes = sizes_of(call);
  for (const int at : {0, 1}) {
    const std::string prefix = at == 0 ? "" : "more_";
    set_stack(params.stacks[at], prefix + "outs", prefix + "lses");
    set_stack(params.gradients[at], concat("d_", prefix, "outs"), concat("d_", prefix, "lses"));
    set(params.parts[at], sizes.has(prefix + "parts") ? sizes[prefix + "parts"] : 0);
  }
  const std::string prefix = call.op == kBackward ? "d_" : "";
  set_stack(params.whole, prefix + "out", prefix + "lse");
  const Expr rows = (sizes.has("batch") ? sizes["batch"] : 1) * sizes["heads"] * sizes["q_len"];
  set(params.rows, rows);
  set(params.all_rows, product(sizes.leading()) * rows);
  set(params.heads, has_heads_first(call) ? 1 : sizes["heads"]);
  set(params.q_len, sizes["q_len"]);
  set(params.dim, sizes["dim"]);
}

/// Of a result or a gradient too.
AnyType type_of(const Call& call, const std::string& outs) {
  const Spec* more = outs.ends_with("more_outs") ? call.find("more_outs") : nullptr;
  return any_type((more != nullptr ? *more : call.input("outs")).dtype);
}

void run_on_cpu(const Call& call, const HostTensors& tensors) {
  Params params{};
  const auto set_stack = [&](Stack& stack, const std::string& outs, const std::string& lses) {
    stack = {{tensors.get<char>(outs), type_of(call, outs)}, tensors.get<float>(lses)};
  };
  fill(call, params, set_stack, [](auto& number, const Expr& value) { number = value_of(value); });
  const bool is_backward = call.op == kBackward;
  const auto run = [&]<int kCount>(const Row& row) {
    return is_backward ? row.differentiate<kCount>(0, 1, std::identity()) : row.merge<kCount>(0, 1);
  };
  parallel_for(value_of(ceil_div(params.all_rows, kTaskRows)), [&](int64_t task) {
    for (int64_t at = task * kTaskRows; at < std::min<int64_t>((task + 1) * kTaskRows, params.all_rows); ++at) {
      const Row row(params, at);
      params.dim % kRunElements == 0 ? run.operator()<kRunElements>(row) : run.operator()<1>(row);
    }
  });
}

void plan_merge(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  Fields<Params> params;
  const Params& names = *params.operator->();
  const auto set_stack = [&](const Stack& stack, const std::string& outs, const std::string& lses) {
    const Buffer* buffer = plan.find(outs);
    if (buffer != nullptr) plan.require_aligned(*buffer, 16);
    params.set(stack.outs.data, buffer).set(stack.outs.type, type_of(call, outs)).set(stack.lses, plan.find(lses));
  };
  fill(call, names, set_stack, [&](const auto& number, const Expr& value) { params.set(number, value); });
  const bool is_backward = call.op == kBackward;
  const char* kernel = is_backward ? "merge_gradients" : "merge_rows";
  plan.launch({.kernel = portable_binary("attention/merge", kernel, gpu.arch).kernel(),
               .grid = {ceil_div(plan.buffer(is_backward ? "d_lse" : "lse").size(), kThreads / kRowLanes)},
               .block = {kThreads},
               .args = {params}});
}

std::optional<std::string> why_not(const Call& /*call*/, const DeviceInfo& gpu) { return why_too_old(gpu, 80); }

Op declaration(const char* name, const char* backward) {
  const auto independent = [](const Call& /*call*/, const Sizes& sizes) {
    std::vector<Independent> axes = {{{"q_len"}}, {{"heads"}}};
    if (sizes.has("batch")) axes.insert(axes.begin(), {{"batch"}});
    return axes;
  };
  return {.name = name,
          .attributes = {AttributeRule::choice("layout", {"bshd", "bhsd"})},
          .operands = operands,
          .check = check,
          .independent = independent,
          .backward = backward,
          .run_cpu = run_on_cpu,
          .gpu_backends = {{.name = "tuned", .why_not = why_not, .plan = plan_merge},
                           {.name = "portable", .why_not = why_not, .plan = plan_merge}}};
}

const bool kRegistered =
    register_op(declaration("merge_attention", kBackward)) && register_op(declaration(kBackward, ""));

Call call_of(const MergeInputs& inputs, const MergeOptions& options) {
  Call call = make_call(
      "merge_attention",
      {{"outs", inputs.outs}, {"lses", inputs.lses}, {"more_outs", inputs.more_outs}, {"more_lses", inputs.more_lses}});
  call.set("layout", options.heads_first ? "bhsd" : "bshd");
  return call;
}

}  // namespace
}  // namespace merging

Operation merge_forward(const MergeInputs& inputs, const MergeOptions& options) {
  return {merging::call_of(inputs, options), options.backend};
}

Operation merge_backward(const MergeInputs& inputs, const MergeOptions& options) {
  return {backward_call(merging::call_of(inputs, options), 2), options.backend};
}

}  // namespace cubind::attention
