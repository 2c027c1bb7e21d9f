#include "cubind/dispatch/dispatch.h"

#include <algorithm>
#include <typeinfo>
#include <utility>

#include "cubind/base/error.h"
#include "cubind/base/pages.h"
#include "cubind/driver/device.h"

namespace cubind {
namespace {

std::string named_backend(const Call& call) {
  const std::vector<std::string> choices = {"auto", "tuned", "portable", "cpu"};
  std::string name = normalize_choice(call.backend);
  if (std::ranges::find(choices, name) == choices.end()) {
    throw InvalidArgument(call.op, ": backend is \"", call.backend, "\"; pass one of ", join(choices));
  }
  return name;
}

void check_config(const Op& op, const Call& call) {
  for (const auto& [name, value] : call.config) {
    const auto knob = std::ranges::find(op.knobs, name, &Knob::name);
    if (knob == op.knobs.end()) {
      std::vector<std::string> names;
      for (const Knob& known : op.knobs) names.push_back(known.name);
      throw InvalidArgument(op.name, ": config has no knob ", name, "; ",
                            names.empty() ? "this op has none" : "the knobs are " + join(names));
    }
    if (std::ranges::find(knob->choices, value) == knob->choices.end()) {
      throw InvalidArgument(op.name, ": config sets ", name, " to ", value, "; pass one of ", join(knob->choices));
    }
  }
}

/// Checks all but the operands against their rules, and gives those.
OperandRules checked_rules(const Call& call) {
  const Op& op = find_op(call.op);
  named_backend(call);
  check_config(op, call);
  for (const Operand& input : call.inputs) {
    if (input.spec.rank() > kMaxRank || input.spec.rank() < call.mapped_rank) {
      throw InvalidArgument(op.name, ": ", input.name, " has rank ", input.spec.rank(), "; it must be within ",
                            call.mapped_rank, "..", kMaxRank);
    }
  }
  return operands_of(call);
}

std::vector<Operand> validate(const Call& call, Guards& guards) {
  const OperandRules operands = checked_rules(call);
  const Sizes sizes = sizes_of(call, operands, guards);
  std::vector<Operand> outputs;
  outputs.reserve(operands.outputs.size());
  for (const OperandRule& output : operands.outputs) outputs.push_back({output.name, sizes.spec_of(output, call)});
  return outputs;
}

/// An input with strides is a flat buffer, from its first element to its last.
Spec buffer_for(const Call& call, const Operand& input) {
  const auto strides = call.strides.find(input.name);
  if (strides == call.strides.end()) return input.spec;
  Expr extent = 1;
  for (int axis = 0; axis < input.spec.rank(); ++axis) {
    extent = extent + (input.spec.dim(axis) - 1) * strides->second.at(axis);
  }
  return {{extent}, input.spec.dtype};
}

/// The buffers and guards that every backend starts from.
Plan empty_plan(const Call& call) {
  Plan plan(call.op);
  for (const Operand& input : call.inputs) plan.add_input(input.name, buffer_for(call, input));
  bool is_in_place = find_op(call.op).in_place;
  for (const Operand& output : validate(call, plan.guards())) {
    if (std::exchange(is_in_place, false)) {
      plan.add_output(output.name, plan.buffer(0), 0);
    } else {
      plan.add_output(output.name, output.spec);
    }
  }
  return plan;
}

bool all_outputs_empty(const Plan& plan) {
  return std::ranges::all_of(
      plan.buffers(), [](const Buffer& buffer) { return buffer.role != Buffer::Role::kOutput || buffer.size().is(0); });
}

Call with_config(Call call, const KnobValues& config) {
  for (const auto& [name, value] : config) {
    if (const auto* text = std::get_if<std::string>(&value)) {
      throw InvalidArgument(call.op, ": config sets ", name, " to \"", *text, "\"; pass an integer");
    }
    call.config[name] = std::get<int64_t>(value);
  }
  return call;
}

Plan plan_with_best_config(const Call& call, const GpuBackend& backend, const PlanSettings& settings,
                           const DeviceInfo& gpu, const WarningSink& warn, ConfigChoice& chosen) {
  if (const auto reason = backend.why_not(call, gpu)) throw Unsupported(*reason);
  std::optional<Plan> tuned;
  const auto why_not = [&](const KnobValues& config) -> std::optional<std::string> {
    try {
      tuned = plan_exactly(with_config(call, config), backend.name, gpu);
      return std::nullopt;
    } catch (const Error& error) {
      if (typeid(error) == typeid(Error)) throw;  // NVRTC itself has failed, which says nothing of the config.
      return error.what();
    }
  };
  if (!find_op(call.op).knobs.empty()) {
    const KnobValues given(call.config.begin(), call.config.end());
    chosen = choose_config({problem_key(call), backend.name, given, why_not}, settings, gpu, warn);
  }
  return tuned ? std::move(*tuned) : plan_exactly(call, backend.name, gpu);
}

/// The candidates refer to all the arguments. The last one to be tried leaves its config in `chosen`.
std::vector<Candidate> candidates_for(const Call& call, const PlanSettings& settings, const WarningSink& warn,
                                      ConfigChoice& chosen) {
  infer_outputs(call);
  std::string wanted = named_backend(call);
  if (wanted == "cpu") {
    throw Unsupported(call.op, ": backend=\"cpu\" takes arrays on the CPU, and these are on a GPU; move them first");
  }
  if (wanted == "auto") wanted = settings.backend;
  const DeviceInfo gpu = planning_target(settings);

  std::vector<Candidate> candidates;
  for (const GpuBackend& backend : find_op(call.op).gpu_backends) {
    if (wanted != "auto" && wanted != backend.name) continue;
    candidates.push_back(
        {backend.name, [&, gpu] { return plan_with_best_config(call, backend, settings, gpu, warn, chosen); }});
  }
  if (candidates.empty()) throw Unsupported(call.op, " has no ", wanted, " backend; use auto");
  return candidates;
}

}  // namespace

std::vector<Operand> infer_outputs(const Call& call) {
  Guards guards(call.op);
  return validate(call, guards);
}

std::optional<std::vector<Split>> factors_of(const Call& call) {
  const Op& op = find_op(call.op);
  if (!op.factors) return std::nullopt;
  const Sizes sizes = sizes_of(call);
  const std::vector<Independent> declared = op.factors(call);
  if (declared.empty()) return std::nullopt;
  return derive_splits(call, operands_of(call), sizes, declared, true);
}

std::vector<Split> splits_of(const Call& call) {
  if (call.flag("shards_sum") && call.mapped_rank == 0) {
    std::vector<Split> sums = factors_of(call).value_or(std::vector<Split>());
    std::erase_if(sums, [](const Split& split) { return split.axes.back() != kShared; });
    return sums;
  }
  const OperandRules operands = checked_rules(call);
  Guards guards(call.op);
  const Sizes sizes = sizes_of(call, operands, guards);
  const Op& op = find_op(call.op);
  return derive_splits(call, operands, sizes,
                       op.independent ? op.independent(call, sizes) : std::vector<Independent>());
}

DeviceInfo planning_target(const PlanSettings& settings) {
  if (settings.arch) return DeviceInfo::typical(*settings.arch);
  if (const auto reason = why_no_gpu()) {
    throw Unsupported("there is no GPU to plan for: ", *reason,
                      "; set CUBIND_ARCH, to sm_90a say, to plan without one");
  }
  return device_info(current_device());
}

Choice plan_call(const Call& call, const PlanSettings& settings, const WarningSink& warn) {
  ConfigChoice config;
  return choose(call.op, call.inputs, candidates_for(call, settings, warn, config), settings.on_fallback, warn);
}

Decision explain_call(const Call& call, const PlanSettings& settings) {
  const WarningSink quiet;
  Decision decision;
  std::vector<Candidate> candidates = candidates_for(call, settings, quiet, decision.config);
  candidates.push_back({"", [] { return std::nullopt; }});
  decision.choice = choose(call.op, call.inputs, candidates, FallbackPolicy::kIgnore);
  return decision;
}

Plan plan_exactly(const Call& call, std::string_view backend, const DeviceInfo& gpu) {
  const std::vector<GpuBackend>& backends = find_op(call.op).gpu_backends;
  const auto found = std::ranges::find(backends, backend, &GpuBackend::name);
  if (found == backends.end()) throw Unsupported(call.op, " has no ", backend, " backend; use auto");
  Plan plan = empty_plan(call);
  if (const auto reason = found->why_not(call, gpu)) throw Unsupported(*reason);
  if (!all_outputs_empty(plan)) found->plan(call, gpu, plan);
  plan.check_fits(gpu);
  return plan;
}

void check_cpu_backend(const Call& call) {
  const std::string wanted = named_backend(call);
  if (wanted != "auto" && wanted != "cpu") {
    throw Unsupported(call.op, ": backend=\"", wanted,
                      "\" takes arrays on a GPU, and these are on the CPU; move them, ", "or leave backend out");
  }
}

void run_on_cpu(Call call, std::span<const Tensor> tensors) {
  check_cpu_backend(call);
  if (tensors.size() < call.inputs.size()) {
    throw InvalidArgument(call.op, " takes ", call.inputs.size(), " inputs, but got ", tensors.size());
  }
  for (size_t index = 0; index < call.inputs.size(); ++index) call.inputs[index].spec = tensors[index].spec();
  // Here a tensor has its own shape, whatever its strides.
  auto strides = std::exchange(call.strides, {});
  const Plan plan = empty_plan(call);
  call.strides = std::move(strides);
  if (tensors.size() != plan.buffers().size()) {
    throw InvalidArgument(call.op, " takes ", plan.buffers().size(), " inputs and outputs, but got ", tensors.size());
  }
  HostTensors host;
  for (const Buffer& buffer : plan.buffers()) {
    const Spec given = tensors[buffer.index].spec();
    const auto same = [](const Expr& left, const Expr& right) { return left.same_as(right); };
    if (given.dtype != buffer.dtype || !std::ranges::equal(given.shape, buffer.shape, same)) {
      throw InvalidArgument(call.op, ": ", buffer.name, " is ", given, ", but must be ", buffer);
    }
    host.add(buffer.name, tensors[buffer.index].data);
    if (buffer.role == Buffer::Role::kOutput && !buffer.alias)
      prefer_huge_pages(tensors[buffer.index].data, given.bytes().evaluate({}));
  }
  if (!all_outputs_empty(plan)) find_op(call.op).run_cpu(call, host);
}

}  // namespace cubind
