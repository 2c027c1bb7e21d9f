// A Plan with every size evaluated, so that a launch only fills in pointers.
#pragma once

#include <atomic>
#include <span>
#include <variant>
#include <vector>

#include "cubind/driver/host_function.h"
#include "cubind/driver/stream.h"
#include "cubind/emulator/emulator.h"
#include "cubind/plan/plan.h"
#include "cubind/runtime/grid_sync.h"

namespace cubind {

struct KernelCode {
  Function function;
  GridSync grid_sync = GridSync::kNever;
  const emulator::Program* program = nullptr;  ///< In place of `function`, for an emulated GPU.
};

/// What was loaded for a step. A fill or a copy has a null Function.
using StepCode = std::variant<KernelCode, const HostFunction*>;

class Schedule {
 public:
  /// Checks the guards and the card's limits. `functions` has an entry for each step. `plan` must outlive this.
  Schedule(const Plan& plan, const DeviceInfo& gpu, const Bindings& bindings, std::span<const StepCode> functions,
           const emulator::Gpu* emulated = nullptr);

  /// Throws InvalidArgument unless the tensors are what the Plan's buffers describe.
  void check(std::span<const Tensor> tensors) const;

  /// Throws InvalidArgument if an output or scratch overlaps another tensor, unless that is the input which it aliases.
  void check_disjoint(std::span<const Tensor> tensors) const;

  /// Whether the SMs of the stream can hold every cluster.
  [[nodiscard]] bool fits(int device, Stream stream) const;

  /// Returns false if there was nothing to queue.
  bool queue(const DeviceScope& scope, Stream stream, std::span<const Tensor> tensors) const;

  /// The most blocks in any of its clusters.
  [[nodiscard]] int64_t largest_cluster() const;

  /// Runs the steps to their end. The tensors have that GPU's addresses.
  void emulate(emulator::Gpu& gpu, std::span<const Tensor> tensors) const;

 private:
  struct OnCard;
  struct InEmulator;
  struct Sizes {
    const Buffer* buffer;
    std::vector<int64_t> shape;
    int64_t bytes;
  };
  struct Address {
    size_t at;  ///< In the arguments' bytes.
    int buffer;
    int64_t offset_bytes;
  };
  struct KernelCall {
    const std::string* name;
    KernelCode code;
    LaunchSizes sizes;
    std::vector<char> bytes;
    std::vector<size_t> argument_offsets;
    std::vector<Address> pointers;
    std::vector<std::pair<Address, TensorMapSizes>> tensor_maps;
    const HostFunction* launcher = nullptr;  ///< It takes its arguments as a kernel does, and stands in its place.
  };

  struct HostCall {
    const std::string* name;
    const HostFunction* function;
    std::vector<HostValue> values;  ///< The first is the stream's place.
    std::vector<Address> pointers;  ///< Their `at` counts values.
  };

  void add(const LaunchStep& step, const KernelCode& code, const DeviceInfo& gpu, const Bindings& bindings,
           const emulator::Gpu* emulated);
  void add(const HostCallStep& step, const HostFunction* function, const Bindings& bindings);
  void launch(const HostCall& call, Stream stream, std::span<const Tensor> tensors) const;
  [[nodiscard]] KernelCall prepare(const LaunchStep& step, const KernelCode& code, const Bindings& bindings) const;
  [[nodiscard]] char* data_of(int buffer, std::span<const Tensor> tensors) const;
  /// `Target` is OnCard or InEmulator.
  template <class Target>
  bool run(const Target& target, std::span<const Tensor> tensors) const;
  template <class Target>
  void launch(const KernelCall& call, const Target& target, std::span<const Tensor> tensors) const;

  const Plan* plan_;
  std::vector<Sizes> buffers_;
  std::vector<int> homes_;  ///< For each buffer, the one whose memory it uses: an aliased input lives in its output.
  std::vector<CopyStep> alias_copies_;
  std::vector<std::variant<FillStep, CopyStep, KernelCall, HostCall>> steps_;
  mutable std::atomic<std::optional<bool>> fits_whole_card_;
};

}  // namespace cubind
