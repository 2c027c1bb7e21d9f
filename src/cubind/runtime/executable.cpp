#include "cubind/runtime/executable.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/runtime/schedule.h"

namespace cubind {

struct Executable::Loaded {
  const DeviceInfo* gpu;
  std::vector<Function> functions;  ///< By step.
  std::optional<Schedule> fixed;    ///< If no size depends on the tensors.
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

Executable::Executable(Plan plan) : plan_(std::move(plan)) {}

Executable::~Executable() {
  for (const auto& loaded : by_device_) delete loaded.load();
}

const Executable::Loaded& Executable::loaded(int device) const {
  if (device >= 0 && device < kMaxDevices) {
    if (const Loaded* ready = by_device_[device].load(std::memory_order_acquire)) return *ready;
  }
  const DeviceInfo& gpu = device_info(device);
  const std::scoped_lock lock(loading_);
  if (const Loaded* ready = by_device_[device]) return *ready;

  plan_.check_fits(gpu);
  const DeviceScope scope(device);
  auto fresh = std::make_unique<Loaded>(Loaded{.gpu = &gpu});
  for (const Step& step : plan_.steps()) {
    const auto* launch = std::get_if<LaunchStep>(&step);
    fresh->functions.push_back(launch != nullptr ? load_function(launch->kernel, gpu, needs_of(*launch)) : nullptr);
  }
  if (const auto shapes = known_shapes(plan_)) {
    const std::vector<std::span<const int64_t>> views(shapes->begin(), shapes->end());
    fresh->fixed.emplace(plan_, gpu, Bindings{.shapes = views, .sm_count = gpu.sm_count}, fresh->functions);
  }
  by_device_[device].store(fresh.get(), std::memory_order_release);
  return *fresh.release();
}

bool Executable::launch(int device, Stream stream, std::span<const Tensor> tensors) const {
  if (tensors.size() != plan_.buffers().size()) {
    throw InvalidArgument(plan_.name(), " has ", plan_.buffers().size(),
                          " buffers (inputs, outputs and scratch), but got ", tensors.size());
  }
  const Loaded& ready = loaded(device);
  const auto run = [&](const Schedule& schedule) {
    schedule.check(tensors);
    const DeviceScope scope(device);
    return schedule.queue(stream, tensors);
  };
  if (ready.fixed) return run(*ready.fixed);
  std::vector<std::span<const int64_t>> shapes(tensors.size());
  std::ranges::transform(tensors, shapes.begin(), &Tensor::shape);
  return run(Schedule(plan_, *ready.gpu, {.shapes = shapes, .sm_count = ready.gpu->sm_count}, ready.functions));
}

}  // namespace cubind
