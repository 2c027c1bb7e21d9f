// A Plan that is ready to run.
#pragma once

#include <array>
#include <atomic>
#include <mutex>

#include "cubind/driver/device.h"
#include "cubind/driver/stream.h"
#include "cubind/plan/plan.h"

namespace cubind {

/// Any thread may use it, during a stream capture too. Its destructor makes no CUDA call.
class Executable {
 public:
  explicit Executable(Plan plan);
  Executable(const Executable&) = delete;
  Executable& operator=(const Executable&) = delete;
  ~Executable();

  [[nodiscard]] const Plan& plan() const { return plan_; }

  /// Loads the kernels on a device. The first launch there does this if nobody has.
  void prepare(int device) const { static_cast<void>(loaded(device)); }

  /// Queues the steps. `tensors` has one entry for each buffer of the Plan; that of a scratch buffer only has to be
  /// large enough. Nothing is queued unless all checks pass. Returns false if there was nothing to queue.
  bool launch(int device, Stream stream, std::span<const Tensor> tensors) const;

 private:
  struct Loaded;
  [[nodiscard]] const Loaded& loaded(int device) const;

  Plan plan_;
  mutable std::mutex loading_;
  mutable std::array<std::atomic<const Loaded*>, kMaxDevices> by_device_{};
};

}  // namespace cubind
