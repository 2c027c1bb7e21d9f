// The tuned backend: the choice of a family of kernels, and the steps that all families share.
#include "cubind/ops/attention/gather/planner.h"

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/shared/rule_planner.h"

namespace cubind::attention::gather {
namespace {

/// The values of the knob `kernels`.
enum Family : uint8_t { kPlain, kLatent, kInverted };

constexpr int64_t kWidestDim = 576;
/// A split of fewer keys costs more to merge than it saves.
constexpr int64_t kLeastSplitKeys = 128;
constexpr int64_t kManySms = 256;

/// The lists apply the causal edge, so the Rule has only the scale.
PlannedRule rule_of(Problem problem) {
  problem.right.reset();
  return plan_rule(problem);
}

void plan_pass(Pass pass, const Call& call, const DeviceInfo& gpu, Plan& plan) {
  Planner planner(call, gpu, plan);
  const bool inverts = can_invert(planner) && pays_to_invert(planner, pass);
  int64_t family = is_latent(planner) ? kLatent : (inverts ? kInverted : kPlain);
  family = call.knob("kernels", family);
  // One config serves a call and its weights, which have no values and no inverted kernel.
  if (pass == Pass::kWeights && family == kInverted) family = kPlain;
  if ((family == kLatent && !is_latent(planner)) || (family == kInverted && !can_invert(planner))) {
    throw InvalidArgument(call.op, ": kernels=", family, " does not serve this shape on this card; leave it out");
  }
  if (pass == Pass::kWeights) plan.fill(plan.buffer("weights"), 0.0);
  if (family == kLatent) {
    add_latent(planner, pass);
  } else if (family == kInverted) {
    add_inverted(planner, pass);
  } else {
    add_plain(planner, pass);
  }
  planner.finish();
}

GpuBackend tuned(Pass pass) {
  const auto why_not = [pass](const Call& call, const DeviceInfo& gpu) -> std::optional<std::string> {
    if (auto reason = why_too_old(gpu, 80)) return reason;
    if (pass == Pass::kBackward && call.flag("deterministic")) {
      return "adds the gradients of keys in no fixed order; turn off the framework's deterministic mode";
    }
    return why_no_kernel_takes(make_problem(call), kWidestDim);
  };
  return {.name = "tuned", .why_not = why_not, .plan = [pass](const Call& call, const DeviceInfo& gpu, Plan& plan) {
            plan_pass(pass, call, gpu, plan);
          }};
}

}  // namespace

Planner::Planner(const Call& call, const DeviceInfo& device, Plan& steps)
    : problem(make_problem(call)),
      gpu(device),
      plan(steps),
      dim(value_of(problem.dim)),
      v_dim(value_of(problem.v_dim)),
      groups(product(problem.batch) * problem.q_len * problem.kv_heads),
      params(make_params()) {
  const Expr rows = groups * problem.group();
  const Expr key_rows = product(call.input("k").shape) / dim;
  plan.require((rows < int64_t{1} << 31) & (key_rows < int64_t{1} << 31),
               "batch x len x heads must be below 2^31 on a GPU, in q and in k; split the batch",
               {{"in q", rows}, {"in k", key_rows}});
  for (const char* name : {"q", "k", "v", "out", "d_out", "dq", "dk", "dv"}) {
    if (const Buffer* buffer = plan.find(name)) plan.require_aligned(*buffer, 16);
  }
}

Argument Planner::make_params() const {
  const Problem& p = problem;
  Fields<Params> fields;
  return fields.set(fields->q, plan.buffer("q"))
      .set(fields->k, plan.buffer("k"))
      .set(fields->v, plan.buffer(p.has_v ? "v" : "k"))
      .set(fields->indices, plan.buffer("indices"))
      .set(fields->counts, plan.find("counts"))
      .set(fields->sinks, plan.find("sinks"))
      .set(fields->groups, groups)
      .set(fields->group_heads, p.group())
      .set(fields->q_len, p.q_len)
      .set(fields->kv_len, p.kv_len)
      .set(fields->kv_heads, p.kv_heads)
      .set(fields->list_heads, p.list_heads)
      .set(fields->top_k, p.top_k)
      .set(fields->batch, p.batch.back())
      .set(fields->kv_sharing, select(p.kv_batch == 1, p.batch.back(), 1))
      .set(fields->shift, p.shift())
      .set(fields->rule, rule_of(problem).fields);
}

void Planner::launch(std::string_view header, std::string_view kernel, Launch launch,
                     std::vector<Constants> constants) {
  constants.push_back(rule_of(problem).constants);
  constants.push_back(Constants("Features")
                          .set("is_bf16", problem.dtype == DType::kBfloat16)
                          .set("dim", dim)
                          .set("v_dim", v_dim)
                          .set("has_v", problem.has_v)
                          .set("entry_keys", problem.entry_keys));
  pending_.push_back({concat("cubind/ops/attention/gather/", header, ".cuh"),
                      concat("cubind::attention::gather::", kernel), std::move(constants), std::move(launch)});
}

void Planner::finish() { compile_and_launch(std::move(pending_), gpu.arch, plan); }

const Buffer& Planner::add_scratch(std::string name, Shape shape, DType dtype) {
  const Buffer& buffer = plan.add_scratch(std::move(name), {std::move(shape), dtype});
  plan.require_aligned(buffer, 16);
  return buffer;
}

Fields<Results> Planner::whole_results() const {
  Fields<Results> results;
  results.set(results->out, plan.buffer("out")).set(results->lse, plan.buffer("lse")).set(results->splits, 1);
  return results.clear(results->split_sums).clear(results->split_weights);
}

void Planner::add_split_forward(const Expr& tasks, int64_t tile_heads, int64_t on_one_sm,
                                const std::function<void(const Expr&, const Argument&)>& add_main) {
  const int64_t forced = problem.call.knob("splits", 0);
  const Expr slots = Expr::sm_count() * on_one_sm;
  const bool fills_any_card = (tasks >= kManySms * on_one_sm).surely();
  const Expr most = fills_any_card ? Expr(1) : problem.top_k * problem.entry_keys / kLeastSplitKeys;
  const Expr splits = forced != 0 ? Expr(forced) : max(min(slots / max(tasks, 1), most), 1);
  if (forced != 0 ? forced == 1 : (most <= 1).surely()) {
    add_main(tasks, whole_results());
    return;
  }
  const Expr rows = groups * problem.group();
  const Expr room = forced != 0 ? rows * forced : slots * tile_heads;
  Fields<Results> results;
  results.set(results->out, plan.buffer("out"))
      .set(results->lse, plan.buffer("lse"))
      .set(results->splits, splits)
      .set(results->split_sums, add_scratch("split_sums", {room, v_dim}, DType::kFloat32))
      .set(results->split_weights, add_scratch("split_weights", {room, 2}, DType::kFloat32));
  add_main(tasks * splits, results);
  launch("results", "merge_list_splits<>",
         {.grid = {ceil_div(rows * (splits > 1).value() * (v_dim / 4), kRowwiseThreads)},
          .block = {kRowwiseThreads},
          .programmatic = gpu.arch.sm >= 90,
          .args = {params, results}});
}

void Planner::add_backward(bool sums_dq, const std::function<void(const Argument&)>& add_main) {
  const Expr rows = groups * problem.group();
  const Buffer& statistics = add_scratch("statistics", {rows, 2}, DType::kFloat32);
  const Buffer* d_lse = plan.find("d_lse");
  launch("rowwise", "make_statistics<>",
         {.grid = {ceil_div(rows, kRowwiseThreads / 8)},
          .block = {kRowwiseThreads},
          .args = {params, plan.buffer("out"), plan.buffer("d_out"), plan.buffer("lse"),
                   d_lse == nullptr ? Argument(nullptr) : Argument(*d_lse), statistics}});
  if (const Buffer* d_sinks = plan.find("d_sinks")) {
    launch("rowwise", "sum_sink_gradients<>",
           {.grid = {product(d_sinks->shape)}, .block = {kRowwiseThreads}, .args = {params, statistics, *d_sinks}});
  }

  std::vector<std::pair<const Buffer*, const Buffer*>> summed;
  const auto add_sums = [&](std::string_view name) {
    const Buffer& gradient = plan.buffer(name);
    const int64_t width = value_of(gradient.shape.back());
    const Expr count = product(std::span(gradient.shape).first(gradient.shape.size() - 1));
    const Buffer& sums = add_scratch(concat(name, "_sums"), {count, padded_width(width)}, DType::kFloat32);
    plan.fill(sums, 0.0);
    summed.emplace_back(&sums, &gradient);
    return &sums;
  };
  Fields<Gradients> gradients;
  gradients.set(gradients->d_out, plan.buffer("d_out"))
      .set(gradients->statistics, statistics)
      .set(gradients->dq, plan.buffer("dq"))
      .set(gradients->dq_sums, sums_dq ? add_sums("dq") : nullptr)
      .set(gradients->dk_sums, add_sums("dk"))
      .set(gradients->dv_sums, problem.has_v ? add_sums("dv") : nullptr);
  add_main(gradients);
  for (const auto& [sums, gradient] : summed) {
    launch("rowwise", concat("round_sums<", value_of(gradient->shape.back()), ">"),
           {.grid = {ceil_div(product(sums->shape), 8 * kRowwiseThreads)},
            .block = {kRowwiseThreads},
            .args = {*sums, *gradient, sums->shape[0]}});
  }
}

GpuBackend tuned_forward() { return tuned(Pass::kForward); }
GpuBackend tuned_backward() { return tuned(Pass::kBackward); }
GpuBackend tuned_weights() { return tuned(Pass::kWeights); }

std::vector<Knob> knobs() {
  return {{"kernels", {kPlain, kLatent, kInverted}},
          {"splits", {1, 2, 3, 4, 8, 16, 32}},
          {"chunk", {64, 256, 512, 1024, 2048, 4096}},
          {"run", {4, 8, 16, 32, 64}}};
}

}  // namespace cubind::attention::gather
