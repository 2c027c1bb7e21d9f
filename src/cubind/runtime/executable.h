// A Plan that is ready to run.
#pragma once

#include <array>
#include <atomic>
#include <limits>
#include <memory>
#include <mutex>

#include "cubind/driver/device.h"
#include "cubind/driver/stream.h"
#include "cubind/plan/plan.h"

namespace cubind {

/// Any thread may use it, during a stream capture too. Its destructor makes no CUDA call.
class Executable {
 public:
  /// The Plan's sizes see no more SMs than `sm_limit`.
  explicit Executable(Plan plan, int sm_limit = std::numeric_limits<int>::max());
  /// The kernels of a traced Plan, for one set of its sizes. It costs no more than their Schedule.
  Executable(std::shared_ptr<const Executable> pattern, std::shared_ptr<const std::vector<int64_t>> traced);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  [[nodiscard]] const Plan& plan() const { return *plan_; }

  /// Loads the kernels on a device. The first launch there does this if nobody has.
  void prepare(int device) const { static_cast<void>(loaded(device)); }

  /// The specs of the outputs for these inputs, and the bytes of each scratch buffer.
  [[nodiscard]] std::vector<Spec> output_specs(int device, std::span<const Tensor> inputs) const;
  [[nodiscard]] std::vector<int64_t> scratch_bytes(int device, std::span<const Tensor> inputs) const;

  /// Queues the steps, in the thread's context if that is on the device. `tensors` has the inputs, the outputs and the
  /// scratch buffers, which only have to be large enough. If it has no scratch, that is allocated and freed in the
  /// stream's order. No step is queued unless all checks pass. Returns false if there was nothing to queue.
  bool launch(int device, Stream stream, std::span<const Tensor> tensors) const {
    return launch(device, stream, tensors, true);
  }
  bool launch(int device, Stream stream, std::initializer_list<Tensor> tensors) const {
    return launch(device, stream, std::span(tensors.begin(), tensors.size()));
  }
  /// The same for a framework that has allocated the outputs and the scratch, which therefore overlap nothing.
  bool launch_disjoint(int device, Stream stream, std::span<const Tensor> tensors) const {
    return launch(device, stream, tensors, false);
  }

 private:
  struct Loaded;
  [[nodiscard]] const Loaded& loaded(int device) const;
  bool launch(int device, Stream stream, std::span<const Tensor> tensors, bool may_overlap) const;
  bool launch_with_own_scratch(int device, Stream stream, std::span<const Tensor> operands, bool may_overlap) const;
  /// Calls `use` in the caller's context, with that scope and the Schedule for these tensors.
  template <class Use>
  bool with_schedule(int device, std::span<const Tensor> tensors, const Use& use) const;
  bool launch_alternative(int device, Stream stream, std::span<const Tensor> operands) const;
  [[nodiscard]] int sm_count(int device) const;

  [[nodiscard]] std::span<const int64_t> traced() const { return traced_ ? *traced_ : std::span<const int64_t>(); }

  std::shared_ptr<const Plan> plan_;
  std::shared_ptr<const Executable> pattern_;
  std::shared_ptr<const std::vector<int64_t>> traced_;
  int sm_limit_;
  std::vector<std::shared_ptr<const Executable>> alternatives_;
  mutable std::mutex loading_;
  mutable std::array<std::atomic<const Loaded*>, kMaxDevices> by_device_{};
};

}  // namespace cubind
