#include "cubind/runtime/emulated_plan.h"

#include <algorithm>

#include "cubind/runtime/operands.h"
#include "cubind/runtime/schedule.h"

namespace cubind {
namespace {

/// NaN in every floating type, and large in every integer type. All ones would be -1, and a loop up to such a count
/// does nothing.
void poison(void* memory, int64_t bytes, DType dtype) {
  const char odd = dtype == DType::kFloat8E8m0 ? '\xFF' : '\x7F';  // Its only NaN is 0xFF.
  for (int64_t at = 0; at < bytes; ++at) static_cast<char*>(memory)[at] = at % 2 == 0 ? '\xFF' : odd;
}

StepCode code_to_emulate(const Plan& plan, const Step& step) {
  if (const auto* call = std::get_if<HostCallStep>(&step)) {
    throw Unsupported(plan.name(), ": ", call->name, " is a call of host code, such as a CuTe DSL launcher, which the ",
                      "emulator cannot run; run it on a GPU");
  }
  const auto* launch = std::get_if<LaunchStep>(&step);
  if (launch == nullptr) return {};
  const Kernel& kernel = launch->kernel;
  if (kernel.image->kind != Image::Kind::kPtx) {
    throw Unsupported(plan.name(), ": ", kernel.name, " is a cubin, and the emulator runs only PTX; make the module ",
                      "from CUDA C++ or PTX, and make the Plan under emulation");
  }
  return KernelCode{.grid_sync = grid_sync_of(kernel), .program = &emulator::load(kernel)};
}

std::vector<StepCode> code_to_emulate(const Plan& plan) {
  std::vector<StepCode> code;
  code.reserve(plan.steps().size());
  for (const Step& step : plan.steps()) code.push_back(code_to_emulate(plan, step));
  return code;
}

/// The tensors at the GPU's addresses. An output that takes its input's memory has one address with it.
std::vector<Tensor> map_buffers(emulator::Gpu& gpu, const Plan& plan, const Bindings& bindings,
                                std::span<const Tensor> on_host) {
  std::vector<Tensor> mapped(on_host.begin(), on_host.end());
  for (const Buffer& buffer : plan.buffers()) {
    void* host = on_host[buffer.index].data;
    const int64_t bytes = buffer.bytes().evaluate(bindings);
    if (host == nullptr && bytes > 0) continue;  // Schedule::check refuses it.
    mapped[buffer.index].data = gpu.map(buffer.name, host, bytes, buffer.role != Buffer::Role::kInput);
    if (buffer.alias && on_host[*buffer.alias].data == host) mapped[*buffer.alias].data = mapped[buffer.index].data;
  }
  return mapped;
}

void poison_all_but_inputs(const Plan& plan, const Bindings& bindings, std::span<const Tensor> tensors) {
  for (const Buffer& buffer : plan.buffers()) {
    if (buffer.role == Buffer::Role::kInput || buffer.alias) continue;
    poison(tensors[buffer.index].data, buffer.bytes().evaluate(bindings), buffer.dtype);
  }
}

}  // namespace

EmulatedPlan::EmulatedPlan(Plan plan, const Emulation& emulation)
    : plan_(std::move(plan)),
      gpu_(emulation.gpu()),
      options_{.seed = static_cast<uint64_t>(emulation.seed),
               .check_races = emulation.check_races,
               .max_instructions = emulation.max_instructions} {
  Emulation::parse(emulation.text());  // It refuses a field that is out of range.
  gpu_.sm_count = emulation.sm_count.value_or(gpu_.sm_count);
  code_to_emulate(plan_);
  plan_.check_fits(gpu_);
  for (const Plan& alternative : plan_.alternatives()) alternatives_.emplace_back(alternative, emulation);
}

std::vector<Spec> EmulatedPlan::output_specs(std::span<const Tensor> inputs) const {
  return specs_for(plan_, Buffer::Role::kOutput, gpu_.sm_count, inputs);
}

void EmulatedPlan::run_with_own_scratch(std::span<const Tensor> operands, bool poison_outputs) const {
  check_operand_count(plan_, operands.size());
  const auto inputs = operands.first(count_of(plan_, Buffer::Role::kInput));
  std::vector<Tensor> tensors(operands.begin(), operands.end());
  std::deque<std::pair<int64_t, std::vector<char>>> scratch;
  for (const Spec& spec : specs_for(plan_, Buffer::Role::kScratch, gpu_.sm_count, inputs)) {
    const int64_t size = std::max<int64_t>(spec.bytes().evaluate({}), 0);
    auto& [bytes, memory] = scratch.emplace_back(size, std::vector<char>(size));
    poison(memory.data(), size, spec.dtype);
    tensors.push_back({memory.data(), DType::kUint8, {&bytes, 1}});
  }
  run(tensors, poison_outputs);
}

void EmulatedPlan::run(std::span<const Tensor> tensors, bool poison_outputs) const {
  if (tensors.size() != plan_.buffers().size()) {
    run_with_own_scratch(tensors, poison_outputs);
    return;
  }
  std::vector<std::span<const int64_t>> shapes(tensors.size());
  std::ranges::transform(tensors, shapes.begin(), &Tensor::shape);
  const Bindings bindings{.shapes = shapes, .sm_count = gpu_.sm_count};
  emulator::Gpu gpu(gpu_, options_);
  const Schedule schedule(plan_, gpu_, bindings, code_to_emulate(plan_), &gpu);
  const std::vector<Tensor> mapped = map_buffers(gpu, plan_, bindings, tensors);
  schedule.check(mapped);
  schedule.check_disjoint(tensors);

  const auto fits = [&](const Schedule& each) {
    return each.largest_cluster() <= std::min(gpu_.largest_cluster(), gpu_.sm_count);
  };
  if (!alternatives_.empty() && !fits(schedule)) {
    const auto chosen = std::find_if(alternatives_.begin(), alternatives_.end() - 1, [&](const EmulatedPlan& each) {
      return fits(Schedule(each.plan_, gpu_, bindings, code_to_emulate(each.plan_), &gpu));
    });
    chosen->run(tensors.first(tensors.size() - count_of(plan_, Buffer::Role::kScratch)), poison_outputs);
    return;
  }
  if (schedule.largest_cluster() > gpu_.largest_cluster()) {
    throw InvalidArgument(plan_.name(), " has a cluster of ", schedule.largest_cluster(), " blocks, but ", gpu_.name,
                          " takes ", gpu_.largest_cluster(), "; use smaller clusters");
  }
  if (poison_outputs) poison_all_but_inputs(plan_, bindings, tensors);
  try {
    schedule.emulate(gpu, mapped);
  } catch (const KernelFault& fault) {
    throw KernelFault(fault.kind, concat(plan_.name(), ": ", fault.what()), fault.buffer);
  }
}

}  // namespace cubind
