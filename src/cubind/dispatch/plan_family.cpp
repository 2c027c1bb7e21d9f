#include "cubind/dispatch/plan_family.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "cubind/base/error.h"
#include "cubind/plan/trace.h"

namespace cubind {
namespace {

constexpr size_t kMaxPatterns = 64;

/// Each input's shape, and then its strides.
std::vector<int64_t> numbers_of(const std::vector<Arrangement>& inputs) {
  std::vector<int64_t> numbers;
  numbers.reserve(8 * inputs.size());
  for (const Arrangement& input : inputs) {
    numbers.insert(numbers.end(), input.shape.begin(), input.shape.end());
    numbers.insert(numbers.end(), input.strides.begin(), input.strides.end());
  }
  return numbers;
}

/// The strides of a tensor with no gaps whose axes lie in the order of `model`'s. Nothing if that is row-major, or if
/// the model is broadcast.
std::optional<Shape> strides_in_order_of(const Shape& model, const Shape& shape) {
  if (std::ranges::any_of(model, [](const Expr& stride) { return stride.is(0); })) return std::nullopt;
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t left, size_t right) { return (model[left] > model[right]).surely(); });
  if (std::ranges::is_sorted(order)) return std::nullopt;
  Shape strides(shape.size());
  Expr stride = 1;
  for (const size_t axis : std::views::reverse(order)) {
    strides[axis] = stride;
    stride = stride * shape[axis];
  }
  return strides;
}

/// The sizes of what a Plan's caller allocates.
struct Allocations {
  std::vector<std::pair<Spec, Shape>> outputs;  ///< With their strides, if they are not dense.
  Shape scratch_bytes;

  Allocations(const Call& call, const Plan& plan) {
    for (const Buffer& buffer : plan.buffers()) {
      if (buffer.role == Buffer::Role::kScratch) scratch_bytes.push_back(buffer.bytes());
      if (buffer.role != Buffer::Role::kOutput) continue;
      const auto strides = call.strides.find(buffer.name);
      outputs.emplace_back(buffer, strides == call.strides.end() ? Shape() : strides->second);
    }
  }

  [[nodiscard]] PlanFamily::Member evaluate(const std::vector<Arrangement>& inputs, const Bindings& bindings) const {
    const auto values_of = [&](const Shape& sizes) {
      std::vector<int64_t> values(sizes.size());
      std::ranges::transform(sizes, values.begin(), [&](const Expr& size) { return size.evaluate(bindings); });
      return values;
    };
    PlanFamily::Member member{.inputs = inputs, .scratch_bytes = values_of(scratch_bytes)};
    for (const auto& [spec, strides] : outputs) {
      member.outputs.push_back({spec.dtype, values_of(spec.shape), values_of(strides)});
    }
    return member;
  }
};

}  // namespace

struct PlanFamily::Pattern {
  std::vector<bool> has_strides;  ///< By input.
  std::shared_ptr<const Trace> trace;
  Allocations allocations;
  std::shared_ptr<const Executable> executable;
  int sm_count;

  [[nodiscard]] std::optional<Member> member_for(const std::vector<Arrangement>& inputs,
                                                 std::span<const int64_t> numbers) const {
    const auto agrees = [](bool has, const Arrangement& input) { return has != input.strides.empty(); };
    if (!std::ranges::equal(has_strides, inputs, agrees)) return std::nullopt;
    auto values = trace->replay(numbers);
    if (!values) return std::nullopt;
    Member member = allocations.evaluate(inputs, {.sm_count = sm_count, .traced = *values});
    member.executable = std::make_shared<const Executable>(
        executable, std::make_shared<const std::vector<int64_t>>(std::move(*values)));
    return member;
  }
};

std::vector<bool> inputs_taking_strides(const Call& call) {
  const std::vector<OperandRule> rules = operands_of(call).inputs;
  std::vector<bool> take;
  for (const Operand& input : call.inputs) {
    const auto rule = std::ranges::find(rules, input.name, &OperandRule::name);
    take.push_back(call.mapped_rank == 0 && rule != rules.end() && rule->takes_strides);
  }
  return take;
}

PlanFamily::PlanFamily(Call call, Options options) : call_(std::move(call)), options_(std::move(options)) {}

Call PlanFamily::call_for(const std::vector<Arrangement>& inputs, const std::function<Expr(int64_t)>& size_of) const {
  Call call = call_;
  for (size_t at = 0; at < inputs.size(); ++at) {
    Operand& input = call.inputs[at];
    input.spec.shape.clear();
    for (const int64_t size : inputs[at].shape) input.spec.shape.push_back(size_of(size));
    for (const int64_t stride : inputs[at].strides) call.strides[input.name].push_back(size_of(stride));
  }
  if (call.strides.empty() || options_.dense_outputs) return call;
  const std::vector<Operand> outputs = infer_outputs(call);
  const std::vector<OperandRule> rules = operands_of(call).outputs;
  for (size_t at = 0; at < outputs.size(); ++at) {
    const auto model = call.strides.find(rules[at].order_of);
    if (model == call.strides.end()) continue;
    if (auto strides = strides_in_order_of(model->second, outputs[at].spec.shape)) {
      call.strides[outputs[at].name] = std::move(*strides);
    }
  }
  return call;
}

PlanFamily::Member PlanFamily::member_for(std::vector<Arrangement> inputs) const {
  if (auto member = find(inputs)) return std::move(*member);
  try {
    return make(inputs);
  } catch (const InvalidArgument&) {
    if (std::ranges::all_of(inputs, [](const Arrangement& input) { return input.strides.empty(); })) throw;
  }
  // The kernels cannot follow these strides, or else the dense call is wrong too.
  for (Arrangement& input : inputs) input.strides.clear();
  return member_for(std::move(inputs));
}

std::optional<PlanFamily::Member> PlanFamily::find(const std::vector<Arrangement>& inputs) const {
  const std::vector<int64_t> numbers = numbers_of(inputs);
  const std::scoped_lock lock(mutex_);
  for (auto pattern = patterns_.begin(); pattern != patterns_.end(); ++pattern) {
    auto member = (*pattern)->member_for(inputs, numbers);
    if (!member) continue;
    std::rotate(patterns_.begin(), pattern, pattern + 1);
    return member;
  }
  return std::nullopt;
}

PlanFamily::Member PlanFamily::make(const std::vector<Arrangement>& inputs) const {
  // Planning for the plain sizes gives the errors and the warnings, which show values.
  const Call call = call_for(inputs, [](int64_t size) { return Expr(size); });
  infer_outputs(call);
  ++plans_made_;
  std::optional<DeviceScope> scope;
  if (!options_.emulation) scope.emplace(options_.device);
  Plan plan = plan_call(call, options_.settings, options_.warn).plan.value();
  Member member = Allocations(call, plan).evaluate(inputs, {.sm_count = planning_target(options_.settings).sm_count});
  if (options_.emulation) {
    member.emulated.emplace(std::move(plan), *options_.emulation);
    member.scratch_bytes.clear();  // The emulator has its own.
    return member;
  }
  member.executable = std::make_shared<const Executable>(std::move(plan));
  if (auto pattern = trace(inputs)) {
    const std::scoped_lock lock(mutex_);
    if (patterns_.size() == kMaxPatterns) patterns_.pop_back();
    patterns_.insert(patterns_.begin(), std::move(pattern));
  }
  return member;
}

std::shared_ptr<const PlanFamily::Pattern> PlanFamily::trace(const std::vector<Arrangement>& inputs) const {
  const auto trace = std::make_shared<Trace>();
  const Call call = call_for(inputs, [&](int64_t size) { return trace->add_input(size); });
  const DeviceInfo gpu = planning_target(options_.settings);
  if (call.config.empty() && has_tuned_config(call, *trace, options_.settings, gpu)) return nullptr;
  Plan plan = explain_call(call, options_.settings).choice.plan.value();
  Allocations allocations(call, plan);
  trace->close();
  std::vector<bool> has_strides;
  has_strides.reserve(inputs.size());
  for (const Arrangement& input : inputs) has_strides.push_back(!input.strides.empty());
  return std::make_shared<const Pattern>(Pattern{.has_strides = std::move(has_strides),
                                                 .trace = trace,
                                                 .allocations = std::move(allocations),
                                                 .executable = std::make_shared<const Executable>(std::move(plan)),
                                                 .sm_count = gpu.sm_count});
}

}  // namespace cubind
