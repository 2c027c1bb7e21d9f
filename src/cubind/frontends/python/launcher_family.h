// The launchers of one library call, for whatever sizes and strides its tensors come with.
#pragma once

#include "cubind/frontends/python/bytes_map.h"
#include "cubind/frontends/python/launcher.h"

namespace cubind::python {

/// The GIL guards it.
class LauncherFamily {
 public:
  /// `call` has the inputs' ranks and dtypes. With an `emulation`, the tensors are on the CPU.
  LauncherFamily(nb::object framework, const Call& call, const PlanSettings& settings, int device,
                 const std::optional<Emulation>& emulation, bool dense_outputs, Allocator allocator);

  /// `order` picks the inputs among the views. Null if one of them is empty, which needs no Plan.
  [[nodiscard]] std::shared_ptr<const Launcher> find(std::span<const DLTensor> views, std::span<const size_t> order);

  [[nodiscard]] const Framework& framework() const { return nb::cast<const Framework&>(framework_); }
  [[nodiscard]] int64_t plans_made() const { return plans_.plans_made(); }

 private:
  nb::object framework_;
  int device_;
  Allocator allocator_;
  PlanFamily plans_;
  bool in_place_;
  std::vector<DType> dtypes_;
  std::vector<bool> takes_strides_;
  BytesMap<std::shared_ptr<const Launcher>> launchers_;
};

}  // namespace cubind::python
