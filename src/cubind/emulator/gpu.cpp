#include <cstdio>
#include <cstring>

#include "cubind/emulator/grid.h"
#include "cubind/emulator/tensor_map.h"

namespace cubind::emulator {

struct Gpu::State {
  DeviceInfo info;
  Options options;
  std::vector<Region> buffers;

  /// A Plan fills and copies whole buffers.
  std::byte* host_memory(const void* device, int64_t bytes) const {
    const auto address = reinterpret_cast<uint64_t>(device);
    const uint64_t window = window_of(address);
    if (window - kFirstBufferWindow >= buffers.size() || address != base_of(window) ||
        bytes > buffers[window - kFirstBufferWindow].bytes) {
      throw InvalidArgument("the emulator has no buffer of ", bytes, " bytes at ", device);
    }
    return buffers[window - kFirstBufferWindow].data;
  }
};

Gpu::Gpu(DeviceInfo info, Options options) : state_(std::make_unique<State>(State{std::move(info), options})) {
  constexpr int64_t kMostInstructions = 2'000'000'000;
  if (options.max_instructions < 1 || options.max_instructions > kMostInstructions) {
    throw InvalidArgument("emulate: max_instructions is ", options.max_instructions, "; pass 1 to ", kMostInstructions);
  }
}

Gpu::~Gpu() = default;

void* Gpu::map(std::string name, void* host, int64_t bytes, bool is_writable) {
  const uint64_t window = kFirstBufferWindow + state_->buffers.size();
  if (bytes >= kMaxRegionBytes || window == kFirstVariableWindow) {
    throw Unsupported("the emulator takes ", kFirstVariableWindow - kFirstBufferWindow, " buffers of less than ",
                      kMaxRegionBytes, " bytes, so not ", name, ", which has ", bytes);
  }
  state_->buffers.push_back({std::move(name), static_cast<std::byte*>(host), bytes, is_writable});
  return reinterpret_cast<void*>(base_of(window));
}

void Gpu::fill(void* to, int64_t bytes, uint32_t pattern, int64_t pattern_bytes) {
  std::byte* data = state_->host_memory(to, bytes);
  const auto parts = std::bit_cast<std::array<std::byte, sizeof(pattern)>>(pattern);
  for (int64_t at = 0; at < bytes; ++at) data[at] = parts[at & (pattern_bytes - 1)];
}

void Gpu::copy(void* to, const void* from, int64_t bytes) {
  std::memmove(state_->host_memory(to, bytes), state_->host_memory(from, bytes), bytes);
}

void Gpu::encode_tensor_map(void* to, const TensorMapSizes& map, void* base) {
  const std::map<DType, std::string_view> named = {{DType::kInt32, "s32"},   {DType::kInt64, "s64"},
                                                   {DType::kFloat16, "f16"}, {DType::kBfloat16, "bf16"},
                                                   {DType::kFloat32, "f32"}, {DType::kFloat64, "f64"}};
  const std::string type =
      named.contains(map.dtype) ? std::string(named.at(map.dtype)) : concat("u", item_bytes(map.dtype) * 8);
  Descriptor descriptor{
      .base = reinterpret_cast<uint64_t>(base),
      .box = map.box,
      .last_axis = map.rank - 1,
      .element = static_cast<uint32_t>(std::ranges::find(kDescriptorTypes, type) - kDescriptorTypes.begin()),
      .swizzle = static_cast<uint32_t>(std::bit_width(static_cast<uint64_t>(map.swizzle_bytes) / 32)),
      .fills_nan = map.fill_nan ? 1U : 0U};
  std::copy_n(map.strides_bytes.begin(), descriptor.strides_bytes.size(), descriptor.strides_bytes.begin());
  std::ranges::copy(map.shape, descriptor.shape.begin());
  static_assert(sizeof(descriptor) <= kTensorMapBytes);
  std::memset(to, 0, kTensorMapBytes);
  std::memcpy(to, &descriptor, sizeof(descriptor));
}

int64_t Gpu::resident_blocks_per_sm(const Program& program, const LaunchSizes& sizes) const {
  const int sm = state_->info.arch.sm;
  const bool is_large = sm == 80 || (sm >= 90 && sm < 110);
  int64_t shared_bytes = kFirstSharedOffset + sizes.smem_bytes;
  for (const SharedVariable& variable : program.shared) shared_bytes += variable.extent.bytes;
  const int64_t by_threads = (is_large ? 2048 : 1536) / align_up(volume_of(sizes.block), kWarpLanes);
  return std::min(
      {int64_t{is_large ? 32 : 16}, by_threads, (state_->info.smem_bytes + kFirstSharedOffset) / shared_bytes});
}

void Gpu::launch(const Program& program, const LaunchSizes& sizes, void** args) {
  Grid grid(program, sizes, args, state_->buffers, state_->info, state_->options);
  const int64_t resident_blocks = resident_blocks_per_sm(program, sizes) * state_->info.sm_count;
  const auto show_output = [&] {
    std::fwrite(grid.printed().data(), 1, grid.printed().size(), stdout);
    std::fflush(stdout);
  };
  try {
    grid.run(std::max<int64_t>(resident_blocks / grid.cluster_blocks, 1));
  } catch (const KernelFault&) {
    show_output();
    throw;
  }
  show_output();
}

}  // namespace cubind::emulator
