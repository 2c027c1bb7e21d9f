#include "cubind/runtime/executable.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/driver/memory.h"
#include "cubind/runtime/operands.h"
#include "cubind/runtime/schedule.h"

namespace cubind {

namespace {

/// Sizes that are given at launch mostly repeat.
class RecentSchedule {
 public:
  template <class Make>
  std::shared_ptr<const Schedule> for_shapes_of(std::span<const Tensor> tensors, const Make& make) {
    const auto same = [](const Tensor& tensor, const auto& shape) { return std::ranges::equal(tensor.shape, shape); };
    const std::scoped_lock lock(mutex_);
    if (schedule_ && std::ranges::equal(tensors, shapes_, same)) return schedule_;
    schedule_ = make();
    shapes_.resize(tensors.size());
    for (size_t at = 0; at < tensors.size(); ++at)
      shapes_[at].assign(tensors[at].shape.begin(), tensors[at].shape.end());
    return schedule_;
  }

 private:
  std::mutex mutex_;
  std::vector<std::vector<int64_t>> shapes_;
  std::shared_ptr<const Schedule> schedule_;
};

}  // namespace

struct Executable::Loaded {
  const DeviceInfo* gpu = nullptr;
  std::vector<StepCode> functions;  ///< By step.
  std::optional<Schedule> fixed;    ///< If no size depends on the tensors.
  mutable RecentSchedule recent;    ///< Otherwise.
};

namespace {

FunctionNeeds needs_of(const LaunchStep& step) {
  const auto smem_bytes = step.shape.smem_bytes.known();
  return {.large_smem = !smem_bytes || *smem_bytes + step.kernel.static_smem_bytes > int64_t{48} * 1024,
          .large_cluster = product(step.shape.cluster.all()).known().value_or(16) > 8};
}

/// The shapes of the inputs and outputs, if all are known.
std::optional<std::vector<std::vector<int64_t>>> known_shapes(const Plan& plan) {
  std::vector<std::vector<int64_t>> shapes;
  for (const Buffer& buffer : plan.buffers()) {
    if (buffer.role == Buffer::Role::kScratch) break;
    std::vector<int64_t>& shape = shapes.emplace_back();
    for (const Expr& dim : buffer.shape) {
      const auto size = dim.known();
      if (!size) return std::nullopt;
      shape.push_back(*size);
    }
  }
  return shapes;
}

}  // namespace

Executable::Executable(Plan plan, int sm_limit)
    : plan_(std::make_shared<const Plan>(std::move(plan))), sm_limit_(sm_limit) {
  for (const Plan& alternative : plan_->alternatives()) {
    alternatives_.push_back(std::make_shared<const Executable>(alternative, sm_limit));
  }
}

Executable::Executable(std::shared_ptr<const Executable> pattern, std::shared_ptr<const std::vector<int64_t>> traced)
    : plan_(pattern->plan_), pattern_(std::move(pattern)), traced_(std::move(traced)), sm_limit_(pattern_->sm_limit_) {
  for (const auto& alternative : pattern_->alternatives_) {
    alternatives_.push_back(std::make_shared<const Executable>(alternative, traced_));
  }
}

Executable::~Executable() {
  for (const auto& loaded : by_device_) delete loaded.load();
}

int Executable::sm_count(int device) const { return std::min(device_info(device).sm_count, sm_limit_); }

const Executable::Loaded& Executable::loaded(int device) const {
  if (device >= 0 && device < kMaxDevices) {
    if (const Loaded* ready = by_device_[device].load(std::memory_order_acquire)) return *ready;
  }
  const DeviceInfo& gpu = device_info(device);
  const Loaded* shared = pattern_ ? &pattern_->loaded(device) : nullptr;
  if (shared == nullptr) plan_->check_fits(gpu);
  const DeviceScope scope(device);  // Before any lock, since it is what refuses a forked child.
  const std::scoped_lock lock(loading_);
  if (const Loaded* ready = by_device_[device]) return *ready;

  auto fresh = std::make_unique<Loaded>();
  fresh->gpu = &gpu;
  if (shared != nullptr) {
    fresh->fixed.emplace(*plan_, gpu, Bindings{.sm_count = sm_count(device), .traced = traced()}, shared->functions);
    by_device_[device].store(fresh.get(), std::memory_order_release);
    return *fresh.release();
  }
  for (const Step& step : plan_->steps()) {
    StepCode& code = fresh->functions.emplace_back();
    if (const auto* launch = std::get_if<LaunchStep>(&step)) {
      code = KernelCode{load_function(launch->kernel, gpu, needs_of(*launch)), grid_sync_of(launch->kernel)};
    }
    if (const auto* call = std::get_if<HostCallStep>(&step)) code = &HostFunction::load(*call->library, call->name);
  }
  if (const auto shapes = known_shapes(*plan_)) {
    const std::vector<std::span<const int64_t>> views(shapes->begin(), shapes->end());
    fresh->fixed.emplace(*plan_, gpu, Bindings{.shapes = views, .sm_count = sm_count(device)}, fresh->functions);
  }
  // A first launch that had to load them could wait on a collective that waits for it.
  for (const auto& alternative : alternatives_) alternative->prepare(device);
  by_device_[device].store(fresh.get(), std::memory_order_release);
  return *fresh.release();
}

std::vector<Spec> Executable::output_specs(int device, std::span<const Tensor> inputs) const {
  return specs_for(*plan_, Buffer::Role::kOutput, sm_count(device), inputs, traced());
}

std::vector<int64_t> Executable::scratch_bytes(int device, std::span<const Tensor> inputs) const {
  std::vector<int64_t> bytes;
  for (const Spec& spec : specs_for(*plan_, Buffer::Role::kScratch, sm_count(device), inputs, traced())) {
    bytes.push_back(spec.bytes().evaluate({}));
  }
  return bytes;
}

bool Executable::launch_with_own_scratch(int device, Stream stream, std::span<const Tensor> operands,
                                         bool may_overlap) const {
  const size_t input_count = count_of(*plan_, Buffer::Role::kInput);
  check_operand_count(*plan_, operands.size());
  const std::vector<int64_t> bytes = scratch_bytes(device, operands.first(input_count));
  const auto padded = [](int64_t size) { return round_up(size, 256); };
  Expr total = 1;  // The driver refuses to allocate nothing.
  for (const int64_t size : bytes) total = total + padded(size);

  const DeviceScope scope(device, DeviceScope::Which::kCallers);
  with_stream_memory(stream, total.evaluate({}), [&](void* memory) {
    std::vector<Tensor> tensors(operands.begin(), operands.end());
    auto* next = static_cast<char*>(memory);
    for (const int64_t& size : bytes) {
      tensors.push_back({next, DType::kUint8, {&size, 1}});
      next += padded(size).evaluate({});
    }
    launch(device, stream, tensors, may_overlap);
  });
  return true;
}

template <class Use>
bool Executable::with_schedule(int device, std::span<const Tensor> tensors, const Use& use) const {
  const Loaded& ready = loaded(device);
  const DeviceScope scope(device, DeviceScope::Which::kCallers);
  if (ready.fixed) return use(scope, *ready.fixed);
  return use(scope, *ready.recent.for_shapes_of(tensors, [&] {
    const DeviceScope primary(device);
    std::vector<std::span<const int64_t>> shapes(tensors.size());
    std::ranges::transform(tensors, shapes.begin(), &Tensor::shape);
    const Bindings bindings{.shapes = shapes, .sm_count = sm_count(device)};
    return std::make_shared<const Schedule>(*plan_, *ready.gpu, bindings, ready.functions);
  }));
}

bool Executable::launch_alternative(int device, Stream stream, std::span<const Tensor> operands) const {
  const auto fits = [&](const DeviceScope& /*scope*/, const Schedule& schedule) {
    return schedule.fits(device, stream);
  };
  // If not even the last one fits, the driver refuses it.
  const auto chosen = std::find_if(alternatives_.begin(), alternatives_.end() - 1, [&](const auto& alternative) {
    return alternative->with_schedule(device, operands, fits);
  });
  return (*chosen)->launch_disjoint(device, stream, operands);
}

bool Executable::launch(int device, Stream stream, std::span<const Tensor> tensors, bool may_overlap) const {
  if (tensors.size() != plan_->buffers().size()) return launch_with_own_scratch(device, stream, tensors, may_overlap);
  return with_schedule(device, tensors, [&](const DeviceScope& scope, const Schedule& schedule) {
    schedule.check(tensors);
    if (may_overlap) schedule.check_disjoint(tensors);
    if (alternatives_.empty() || schedule.fits(device, stream)) return schedule.queue(scope, stream, tensors);
    return launch_alternative(device, stream, tensors.first(tensors.size() - count_of(*plan_, Buffer::Role::kScratch)));
  });
}

}  // namespace cubind
