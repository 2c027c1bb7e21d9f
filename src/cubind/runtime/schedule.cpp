#include "cubind/runtime/schedule.h"

#include <algorithm>
#include <cstring>

#include "cubind/base/error.h"
#include "cubind/driver/profiler.h"

namespace cubind {
namespace {

std::array<uint32_t, 3> evaluate(const Dim3& dims, const Bindings& bindings) {
  const auto size = [&](const Expr& dim) { return static_cast<uint32_t>(dim.evaluate(bindings)); };
  return {size(dims.x), size(dims.y), size(dims.z)};
}

TensorMapSizes evaluate(const TensorMap& map, const Bindings& bindings) {
  const size_t rank = map.shape.size();
  TensorMapSizes sizes{.dtype = map.base.dtype,
                       .rank = static_cast<uint32_t>(rank),
                       .swizzle_bytes = map.swizzle_bytes,
                       .l2_promotion_bytes = map.l2_promotion_bytes,
                       .fill_nan = map.fill_nan};
  for (size_t axis = 0; axis < rank; ++axis) {
    sizes.shape.at(axis) = map.shape[rank - 1 - axis].evaluate(bindings);
    sizes.box.at(axis) = static_cast<uint32_t>(map.box[rank - 1 - axis]);
    if (axis + 1 < rank) sizes.strides_bytes.at(axis) = map.strides_bytes[rank - 2 - axis].evaluate(bindings);
  }
  return sizes;
}

int64_t count_in(const std::array<uint32_t, 3>& sizes) { return int64_t{sizes[0]} * sizes[1] * sizes[2]; }

int64_t bytes_of(const Tensor& tensor) {
  int64_t bytes = item_bytes(tensor.dtype);
  for (const int64_t dim : tensor.shape) bytes *= dim;
  return bytes;
}

}  // namespace

struct Schedule::OnCard {
  Stream stream;
  bool in_primary;

  void fill(void* to, int64_t bytes, const FillStep& step) const {
    queue_fill(stream, to, bytes, step.pattern, step.pattern_bytes);
  }
  void copy(void* to, const void* from, int64_t bytes) const { queue_copy(stream, to, from, bytes); }
  static void encode(void* to, const TensorMapSizes& map, void* base) { encode_tensor_map(to, map, base); }
  void launch(const KernelCall& call, void** args) const {
    if (call.launcher != nullptr) return call.launcher->call(stream, args, *call.name);
    const Function& function = call.code.function;
    queue_kernel(stream, in_primary ? function.in_primary : function.in_any, call.sizes, args, *call.name);
  }
};

struct Schedule::InEmulator {
  emulator::Gpu* gpu;

  void fill(void* to, int64_t bytes, const FillStep& step) const {
    gpu->fill(to, bytes, step.pattern, step.pattern_bytes);
  }
  void copy(void* to, const void* from, int64_t bytes) const { gpu->copy(to, from, bytes); }
  static void encode(void* to, const TensorMapSizes& map, void* base) {
    emulator::Gpu::encode_tensor_map(to, map, base);
  }
  void launch(const KernelCall& call, void** args) const { gpu->launch(*call.code.program, call.sizes, args); }
};

Schedule::Schedule(const Plan& plan, const DeviceInfo& gpu, const Bindings& bindings,
                   std::span<const StepCode> functions, const emulator::Gpu* emulated)
    : plan_(&plan) {
  plan.guards().check(bindings);
  plan.check_fits(gpu, &bindings);
  buffers_.reserve(plan.buffers().size());
  homes_.reserve(plan.buffers().size());
  steps_.reserve(plan.steps().size());
  for (const Buffer& buffer : plan.buffers()) {
    Sizes& sizes = buffers_.emplace_back(Sizes{.buffer = &buffer});
    sizes.shape.reserve(buffer.shape.size());
    Expr elements = 1;
    for (const Expr& dim : buffer.shape) elements = elements * sizes.shape.emplace_back(dim.evaluate(bindings));
    sizes.bytes = (elements * item_bytes(buffer.dtype)).evaluate({});
    if (std::ranges::any_of(sizes.shape, [](int64_t size) { return size < 0; })) {
      throw InvalidArgument(plan.name(), ": ", buffer.name, " has a negative size: [", join(sizes.shape), "]");
    }
    homes_.push_back(buffer.index);
    if (!buffer.alias) continue;
    homes_[*buffer.alias] = buffer.index;
    if (sizes.bytes > 0) alias_copies_.push_back({.to = buffer.index, .from = *buffer.alias});
  }
  for (size_t index = 0; index < plan.steps().size(); ++index) {
    const Step& step = plan.steps()[index];
    if (const auto* fill = std::get_if<FillStep>(&step)) {
      if (buffers_[fill->buffer].bytes > 0) steps_.emplace_back(*fill);
    } else if (const auto* copy = std::get_if<CopyStep>(&step)) {
      if (buffers_[copy->to].bytes > 0 && homes_[copy->from] != copy->to) steps_.emplace_back(*copy);
    } else if (const auto* host = std::get_if<HostCallStep>(&step)) {
      add(*host, std::get<const HostFunction*>(functions[index]), bindings);
    } else {
      add(std::get<LaunchStep>(step), std::get<KernelCode>(functions[index]), gpu, bindings, emulated);
    }
  }
}

void Schedule::add(const LaunchStep& step, const KernelCode& code, const DeviceInfo& gpu, const Bindings& bindings,
                   const emulator::Gpu* emulated) {
  KernelCall call = prepare(step, code, bindings);
  const int64_t blocks = count_in(call.sizes.grid);
  if (blocks == 0) return;
  if (code.grid_sync != GridSync::kNever) {
    const int64_t per_sm = emulated != nullptr ? emulated->resident_blocks_per_sm(*code.program, call.sizes)
                                               : resident_blocks_per_sm(code.function, call.sizes);
    call.sizes.cooperative = blocks <= per_sm * gpu.sm_count;
    if (!call.sizes.cooperative && code.grid_sync == GridSync::kAlways) {
      throw InvalidArgument(plan_->name(), ": ", step.kernel.name, " synchronizes its grid, so all its ", blocks,
                            " blocks must be resident at once, but ", gpu.name, " holds ", per_sm * gpu.sm_count, " (",
                            per_sm, " on each SM); launch at most ", per_sm,
                            " * plan.sm_count, and loop in the kernel");
    }
  }
  steps_.emplace_back(std::move(call));
}

Schedule::KernelCall Schedule::prepare(const LaunchStep& step, const KernelCode& code, const Bindings& bindings) const {
  KernelCall call{.name = &step.kernel.name,
                  .code = code,
                  .sizes = {.grid = evaluate(step.shape.grid, bindings),
                            .block = evaluate(step.shape.block, bindings),
                            .cluster = evaluate(step.shape.cluster, bindings),
                            .smem_bytes = static_cast<uint32_t>(step.shape.smem_bytes.evaluate(bindings)),
                            .programmatic = step.shape.programmatic}};
  for (const PackedArgument& argument : step.args) {
    const size_t start = (call.bytes.size() + 15) / 16 * 16;
    call.argument_offsets.push_back(start);
    call.bytes.resize(start + argument.size_bytes);
    for (const PackedArgument::Field& field : argument.fields) {
      const size_t at = start + field.offset_bytes;
      const auto address = [&](const Pointer& pointer) {
        return Address{.at = at, .buffer = pointer.buffer, .offset_bytes = pointer.offset_bytes.evaluate(bindings)};
      };
      if (const auto* pointer = std::get_if<Pointer>(&field.value)) {
        call.pointers.push_back(address(*pointer));
      } else if (const auto* map = std::get_if<TensorMap>(&field.value)) {
        call.tensor_maps.emplace_back(address(map->base), evaluate(*map, bindings));
      } else {
        const uint64_t bits = encode_scalar(std::get<Scalar>(field.value), bindings);
        std::memcpy(&call.bytes[at], &bits, size_bytes(field));
      }
    }
  }
  return call;
}

void Schedule::add(const HostCallStep& step, const HostFunction* function, const Bindings& bindings) {
  std::optional<int64_t> writable_bytes;
  const auto count = [&](const Pointer& pointer) {
    const Sizes& sizes = buffers_[homes_[pointer.buffer]];
    if (sizes.buffer->role != Buffer::Role::kInput) writable_bytes = std::max(writable_bytes.value_or(0), sizes.bytes);
  };
  HostCall call{.name = &step.name, .function = function, .values = {HostValue{}}};
  LaunchStep as_launch;
  for (const HostCallStep::Argument& argument : step.args) {
    if (const auto* pointer = std::get_if<Pointer>(&argument)) {
      call.pointers.push_back({call.values.size(), pointer->buffer, pointer->offset_bytes.evaluate(bindings)});
      call.values.emplace_back();
      count(*pointer);
    } else if (const auto* integer = std::get_if<Expr>(&argument)) {
      call.values.emplace_back(integer->evaluate(bindings));
    } else if (const auto* real = std::get_if<double>(&argument)) {
      call.values.emplace_back(*real);
    } else {
      for (const PackedArgument::Field& field :
           as_launch.args.emplace_back(std::get<PackedArgument>(argument)).fields) {
        if (const Pointer* inside = pointer_in(field)) count(*inside);
      }
    }
  }
  // For empty buffers it would ask for an empty grid, which CUDA refuses. One that gets none may set a variable.
  if (writable_bytes == 0) return;
  if (step.library->kind != Image::Kind::kLauncher) {
    steps_.emplace_back(std::move(call));
    return;
  }
  KernelCall packed = prepare(as_launch, {}, bindings);
  packed.name = &step.name;
  packed.launcher = function;
  steps_.emplace_back(std::move(packed));
}

void Schedule::launch(const HostCall& call, Stream stream, std::span<const Tensor> tensors) const {
  thread_local std::vector<HostValue> values;
  values = call.values;
  values.front() = stream;
  for (const Address& pointer : call.pointers) {
    values[pointer.at] = data_of(pointer.buffer, tensors) + pointer.offset_bytes;
  }
  call.function->call(values, *call.name);
}

char* Schedule::data_of(int buffer, std::span<const Tensor> tensors) const {
  return static_cast<char*>(tensors[homes_[buffer]].data);
}

void Schedule::check(std::span<const Tensor> tensors) const {
  for (const Sizes& sizes : buffers_) {
    const Buffer& buffer = *sizes.buffer;
    const Tensor& given = tensors[buffer.index];
    if (buffer.role == Buffer::Role::kScratch) {
      if (bytes_of(given) < sizes.bytes) {
        throw InvalidArgument(plan_->name(), ": the scratch buffer ", buffer.name, " has ", bytes_of(given),
                              " bytes, but needs ", sizes.bytes);
      }
    } else if (given.dtype != buffer.dtype || !std::ranges::equal(given.shape, sizes.shape)) {
      throw InvalidArgument(plan_->name(), ": ", buffer.name, " is ", given.spec(), ", but this Plan is for ",
                            buffer.dtype, "[", join(sizes.shape), "]");
    }
    if (sizes.bytes == 0) continue;
    if (given.data == nullptr) throw InvalidArgument(plan_->name(), ": ", buffer.name, " is a null pointer");
    const auto address = reinterpret_cast<uintptr_t>(data_of(buffer.index, tensors));
    if ((address & (buffer.alignment_bytes - 1)) != 0) {
      throw InvalidArgument(plan_->name(), ": ", buffer.name, " is at 0x", std::hex, address, std::dec,
                            ", but must be aligned to ", buffer.alignment_bytes, " bytes; pass a copy of it");
    }
  }
}

void Schedule::check_disjoint(std::span<const Tensor> tensors) const {
  const auto start = [&](int index) { return reinterpret_cast<uintptr_t>(tensors[index].data); };
  const auto end = [&](int index) { return start(index) + buffers_[index].bytes; };
  for (const Sizes& sizes : buffers_) {
    const Buffer& written = *sizes.buffer;
    if (written.role == Buffer::Role::kInput) continue;
    for (int other = 0; other < written.index; ++other) {
      if (written.alias == other && start(other) == start(written.index)) continue;
      if (std::max(start(other), start(written.index)) >= std::min(end(other), end(written.index))) continue;
      throw InvalidArgument(plan_->name(), ": ", written.name, " overlaps ", plan_->buffer(other).name,
                            "; give it memory of its own");
    }
  }
}

bool Schedule::fits(int device, Stream stream) const {
  // Another context may be destroyed, and its address reused for one with other SMs.
  const bool on_whole_card = context_of(stream) == primary_context(device);
  const std::optional<bool> known = fits_whole_card_.load(std::memory_order_relaxed);
  if (on_whole_card && known) return *known;
  const bool all_fit = std::ranges::all_of(steps_, [&](const auto& step) {
    const auto* call = std::get_if<KernelCall>(&step);
    const int64_t cluster = call != nullptr ? count_in(call->sizes.cluster) : 1;
    return cluster == 1 || cluster <= largest_cluster_on(stream, call->code.function, call->sizes);
  });
  if (on_whole_card) fits_whole_card_.store(all_fit, std::memory_order_relaxed);
  return all_fit;
}

bool Schedule::queue(const DeviceScope& scope, Stream stream, std::span<const Tensor> tensors) const {
  const ProfilerRange range(plan_->name());
  return run(OnCard{.stream = stream, .in_primary = scope.is_primary()}, tensors);
}

int64_t Schedule::largest_cluster() const {
  int64_t largest = 1;
  for (const auto& step : steps_) {
    if (const auto* call = std::get_if<KernelCall>(&step)) largest = std::max(largest, count_in(call->sizes.cluster));
  }
  return largest;
}

void Schedule::emulate(emulator::Gpu& gpu, std::span<const Tensor> tensors) const { run(InEmulator{&gpu}, tensors); }

template <class Target>
bool Schedule::run(const Target& target, std::span<const Tensor> tensors) const {
  bool queued = !steps_.empty();
  // A caller who gives an aliased output memory of its own keeps the input as it was.
  for (const auto [to, from] : alias_copies_) {
    if (tensors[to].data == tensors[from].data) continue;
    target.copy(tensors[to].data, tensors[from].data, buffers_[to].bytes);
    queued = true;
  }
  for (const auto& step : steps_) {
    if (const auto* call = std::get_if<KernelCall>(&step)) {
      launch(*call, target, tensors);
    } else if (const auto* host = std::get_if<HostCall>(&step)) {
      if constexpr (std::same_as<Target, OnCard>) launch(*host, target.stream, tensors);
    } else if (const auto* fill = std::get_if<FillStep>(&step)) {
      target.fill(data_of(fill->buffer, tensors), buffers_[fill->buffer].bytes, *fill);
    } else {
      const auto [to, from] = std::get<CopyStep>(step);
      target.copy(data_of(to, tensors), data_of(from, tensors), buffers_[to].bytes);
    }
  }
  return queued;
}

template <class Target>
void Schedule::launch(const KernelCall& call, const Target& target, std::span<const Tensor> tensors) const {
  // The driver copies the arguments before it returns, so each thread reuses one pair of arrays.
  struct Staging {
    std::vector<char> bytes;
    std::vector<void*> arguments;
  };
  thread_local Staging staging;
  auto& [bytes, arguments] = staging;
  bytes = call.bytes;
  arguments.clear();
  for (const size_t offset : call.argument_offsets) arguments.push_back(&bytes[offset]);
  for (const Address& pointer : call.pointers) {
    const char* address = data_of(pointer.buffer, tensors) + pointer.offset_bytes;
    std::memcpy(&bytes[pointer.at], static_cast<const void*>(&address), sizeof(address));
  }
  for (const auto& [base, map] : call.tensor_maps) {
    Target::encode(&bytes[base.at], map, data_of(base.buffer, tensors) + base.offset_bytes);
  }
  target.launch(call, arguments.data());
}

}  // namespace cubind
