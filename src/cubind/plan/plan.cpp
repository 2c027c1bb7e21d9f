#include "cubind/plan/plan.h"

#include <algorithm>
#include <bit>

#include "cubind/base/error.h"
#include "cubind/plan/launch_limits.h"
#include "cubind/plan/packing.h"

namespace cubind {

const Buffer& Plan::add_buffer(Buffer buffer) {
  if (buffers_.size() >= kMaxBuffers) throw InvalidArgument(name(), ": a Plan may have ", kMaxBuffers, " buffers");
  if (buffer.rank() > kMaxRank) {
    throw InvalidArgument(name(), ": ", buffer.name, " has rank ", buffer.rank(), ", and the limit is ", kMaxRank);
  }
  if (!buffers_.empty() && buffers_.back().role > buffer.role) {
    throw InvalidArgument(name(), ": ", buffer.name, " comes too late; add inputs, then outputs, then scratch");
  }
  for (const Expr& dim : buffer.shape) {
    // An input's own sizes come from the caller's tensor, which a launch checks.
    if (dim.kind() != Expr::Kind::kDim)
      require(dim >= 0, buffer.name + " must not have a negative size", {{"size", dim}});
  }
  buffer.index = static_cast<int>(buffers_.size());
  buffer.alignment_bytes = std::min<int64_t>(item_bytes(buffer.dtype), 8);
  return buffers_.emplace_back(std::move(buffer));
}

const Buffer& Plan::add_input(std::string name, Spec spec) {
  return add_buffer({std::move(spec), 0, Buffer::Role::kInput, std::move(name)});
}

const Buffer& Plan::add_output(std::string name, Spec spec, std::optional<int> alias) {
  if (alias) {
    const Buffer& input = buffer(*alias);
    const bool taken = std::ranges::any_of(buffers_, [&](const Buffer& other) { return other.alias == alias; });
    const std::string problem = concat(name, " (", spec, ") cannot alias ", input.name, " (", input, "): ");
    require(Condition(input.role == Buffer::Role::kInput && !taken), problem + "each input can be aliased once");
    require(Condition(input.dtype == spec.dtype && input.rank() == spec.rank()), problem + "their specs differ");
    for (int axis = 0; axis < spec.rank(); ++axis) {
      require(input.dim(axis) == spec.dim(axis), problem + "their specs differ");
    }
  }
  return add_buffer({std::move(spec), 0, Buffer::Role::kOutput, std::move(name), alias});
}

const Buffer& Plan::add_scratch(std::string name, Spec spec) {
  return add_buffer({std::move(spec), 0, Buffer::Role::kScratch, std::move(name)});
}

const Buffer& Plan::buffer(int index) const {
  if (index < 0 || static_cast<size_t>(index) >= buffers_.size()) {
    throw InvalidArgument(name(), ": there is no buffer ", index, "; use only this Plan's own buffers");
  }
  return buffers_[index];
}

const Buffer* Plan::find(std::string_view name) const {
  const auto found = std::ranges::find(buffers_, name, &Buffer::name);
  return found == buffers_.end() ? nullptr : &*found;
}

const Buffer& Plan::buffer(std::string_view name) const {
  if (const Buffer* found = find(name)) return *found;
  throw InvalidArgument(this->name(), ": there is no buffer called ", name);
}

void Plan::require_aligned(const Buffer& buffer, int64_t alignment_bytes) {
  // 256 is what CUDA's allocator, and so every framework's, guarantees.
  if (alignment_bytes < 1 || alignment_bytes > 256 || !std::has_single_bit(static_cast<uint64_t>(alignment_bytes))) {
    throw InvalidArgument(name(), ": an alignment is a power of two up to 256, not ", alignment_bytes);
  }
  int64_t& alignment = buffers_[this->buffer(buffer.index).index].alignment_bytes;
  alignment = std::max(alignment, alignment_bytes);
}

void Plan::fill(const Buffer& buffer, const std::variant<Expr, double>& value) {
  const auto* integer = std::get_if<Expr>(&value);
  if (integer != nullptr && !integer->known()) {
    throw InvalidArgument(name(), ": fill takes a number that is known while planning, not ", *integer);
  }
  const bool zero = integer != nullptr ? integer->known() == 0 : std::bit_cast<uint64_t>(std::get<double>(value)) == 0;
  uint64_t bits = 0;
  try {
    if (!zero) bits = encode_scalar({buffer.dtype, value}, {});
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(name(), ": fill of ", buffer.name, ": ", error.what());
  }
  const int64_t width = item_bytes(buffer.dtype);
  if (width > 4 && bits >> 32 != (bits & UINT32_MAX)) {
    throw InvalidArgument(name(), ": fill of ", buffer.name, ": a ", buffer.dtype,
                          " value must repeat every four bytes, as 0 and -1 do; set others with a kernel");
  }
  const int64_t pattern_bytes = std::min<int64_t>(width, 4);
  add_step(FillStep{buffer.index, pattern_bytes, static_cast<uint32_t>(bits) & UINT32_MAX >> (32 - 8 * pattern_bytes)});
}

void Plan::copy(const Buffer& to, const Buffer& from) { add_step(CopyStep{.to = to.index, .from = from.index}); }

void Plan::launch(const Launch& launch) {
  LaunchStep step{.kernel = launch.kernel,
                  .shape = {launch.grid, launch.block, launch.cluster, launch.smem_bytes, launch.programmatic},
                  .args = pack_arguments(*this, launch.kernel, launch.args)};
  step.kernel.parameters.clear();
  add_step(std::move(step));
}

void Plan::call(const Kernel& launcher, const std::vector<Argument>& args) {
  const std::vector<PackedArgument> packed = pack_arguments(*this, launcher, args);
  add_step(HostCallStep{launcher.name, launcher.image, {packed.begin(), packed.end()}});
}

void Plan::add_step(Step step) {
  if (steps_.size() >= kMaxSteps) throw InvalidArgument(name(), ": a Plan may have ", kMaxSteps, " steps");
  std::visit([this](const auto& typed) { check(typed); }, step);
  steps_.push_back(std::move(step));
}

void Plan::add_alternative(Plan alternative) {
  if (alternatives_.size() >= kMaxAlternatives || !alternative.alternatives_.empty()) {
    throw InvalidArgument(name(), ": a Plan may have ", kMaxAlternatives,
                          " alternatives, which have none of their own");
  }
  const auto operands = [](const Plan& plan) {
    const auto scratch = std::ranges::find(plan.buffers_, Buffer::Role::kScratch, &Buffer::role);
    return static_cast<size_t>(scratch - plan.buffers_.begin());
  };
  bool same = operands(*this) == operands(alternative);
  for (size_t at = 0; same && at < operands(*this); ++at) {
    const Buffer& ours = buffers_[at];
    const Buffer& theirs = alternative.buffers_[at];
    same = ours.role == theirs.role && ours.dtype == theirs.dtype && ours.alias == theirs.alias &&
           std::ranges::equal(ours.shape, theirs.shape, &Expr::same_as);
    if (same) require_aligned(ours, theirs.alignment_bytes);
  }
  if (!same) throw InvalidArgument(name(), ": an alternative must have the same inputs and outputs");
  alternatives_.push_back(std::move(alternative));
}

const Buffer& Plan::writable(int index, std::string_view step) const {
  const Buffer& target = buffer(index);
  if (target.role == Buffer::Role::kInput) {
    throw InvalidArgument(name(), ": ", step, " would write to the input ", target.name,
                          "; write to an output or to scratch");
  }
  return target;
}

void Plan::check(const FillStep& step) {
  const Buffer& target = writable(step.buffer, "fill");
  if (step.pattern_bytes != std::min<int64_t>(item_bytes(target.dtype), 4)) {
    throw InvalidArgument(name(), ": a pattern of ", step.pattern_bytes, " bytes cannot fill ", target);
  }
}

void Plan::check(const CopyStep& step) {
  const Buffer& to = writable(step.to, "copy");
  const Buffer& from = buffer(step.from);
  require(Condition(to.dtype == from.dtype) & (to.size() == from.size()),
          concat("copy needs the same dtype and size, but ", to.name, " is ", to, " and ", from.name, " is ", from));
}

void Plan::check(const Pointer& pointer, const std::string& where, int64_t alignment_bytes) {
  const Buffer& target = buffer(pointer.buffer);
  require_aligned(target, alignment_bytes);
  if (pointer.offset_bytes.is(0)) return;
  const Expr& offset = pointer.offset_bytes;
  require((offset >= 0) & (offset <= target.bytes()) & (offset % alignment_bytes == 0),
          concat(where, " must point inside ", target.name, ", at a multiple of ", alignment_bytes, " bytes"),
          {{"offset in bytes", offset}, {"size in bytes", target.bytes()}});
}

void Plan::check(const PackedArgument& argument, const std::string& where, int64_t& total_bytes) {
  total_bytes += argument.size_bytes;
  if (argument.size_bytes < 1 || argument.size_bytes > kMaxArgumentBytes || total_bytes > kMaxArgumentBytes) {
    throw InvalidArgument(name(), ": ", where, " passes the limit of ", kMaxArgumentBytes, " bytes of arguments");
  }
  for (const PackedArgument::Field& field : argument.fields) {
    if (field.offset_bytes < 0 || field.offset_bytes > argument.size_bytes - size_bytes(field)) {
      throw InvalidArgument(name(), ": ", where, " has a field outside itself");
    }
    if (const auto* pointer = std::get_if<Pointer>(&field.value)) {
      check(*pointer, where, std::min<int64_t>(item_bytes(pointer->dtype), 8));
    } else if (const auto* map = std::get_if<TensorMap>(&field.value)) {
      check(map->base, where, 16);
      require_tensor_map(guards_, *map, buffer(map->base.buffer), where);
    } else {
      require_scalar(guards_, std::get<Scalar>(field.value), where);
    }
  }
}

void Plan::check(const LaunchStep& step) {
  if (!step.kernel.image || step.kernel.image->is_host_code())
    throw InvalidArgument(name(), ": kernel ", step.kernel.name, " has no code; compile it first");
  require_launch_shape(guards_, step.kernel, step.shape);
  int64_t total_bytes = 0;
  for (size_t position = 0; position < step.args.size(); ++position) {
    check(step.args[position], concat("argument ", position, " of ", step.kernel.name), total_bytes);
  }
}

void Plan::check(const HostCallStep& step) {
  if (!step.library || !step.library->is_host_code() || step.args.size() > kMaxArgumentBytes) {
    throw InvalidArgument(name(), ": ", step.name, " needs a host library and at most ", kMaxArgumentBytes,
                          " arguments");
  }
  int64_t total_bytes = 0;
  for (size_t position = 0; position < step.args.size(); ++position) {
    const auto* packed = std::get_if<PackedArgument>(&step.args[position]);
    const auto* pointer = std::get_if<Pointer>(&step.args[position]);
    if ((packed != nullptr) != (step.library->kind == Image::Kind::kLauncher)) {
      throw InvalidArgument(name(), ": the library of ", step.name, " does not take that kind of argument");
    }
    if (packed != nullptr) check(*packed, concat("argument ", position, " of ", step.name), total_bytes);
    if (pointer != nullptr) check(*pointer, "an argument of " + step.name, 1);
  }
}

void Plan::check_fits(const DeviceInfo& gpu, const Bindings* bindings) const {
  const auto check_arch = [&](const std::string& owner, const Image& image) {
    if (image.runs_on(gpu.arch.sm)) return;
    throw Unsupported(owner, " is compiled for ", image.arch.name(), ", which does not run on ", gpu.name, " (sm_",
                      gpu.arch.sm, ")");
  };
  for (const Step& step : steps_) {
    if (const auto* call = std::get_if<HostCallStep>(&step)) check_arch(call->name, *call->library);
    const auto* launch = std::get_if<LaunchStep>(&step);
    if (launch == nullptr) continue;
    const Kernel& kernel = launch->kernel;
    check_arch(kernel.name, *kernel.image);
    const LaunchShape& shape = launch->shape;
    if (gpu.arch.sm < 90 && (shape.programmatic || !product(shape.cluster.all()).is(1))) {
      throw Unsupported(kernel.name, ": clusters and programmatic launch need sm_90, found sm_", gpu.arch.sm);
    }
    const int64_t dynamic = bindings ? shape.smem_bytes.evaluate(*bindings) : shape.smem_bytes.known().value_or(0);
    if (dynamic > gpu.smem_bytes - kernel.static_smem_bytes) {
      throw InvalidArgument(name(), ": ", kernel.name, " needs ", dynamic, " bytes of dynamic and ",
                            kernel.static_smem_bytes, " of static shared memory, but a block on ", gpu.name,
                            " can have ", gpu.smem_bytes, "; use smaller tiles");
    }
  }
}

}  // namespace cubind
