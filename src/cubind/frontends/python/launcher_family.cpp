#include "cubind/frontends/python/launcher_family.h"

#include "cubind/frontends/python/stack_vector.h"

namespace cubind::python {
namespace {

/// Another costs some microseconds, and a run of new sizes is quicker if all of them stay in the L2 cache.
constexpr size_t kMaxLaunchers = 64;
/// In a key, where an input has no strides of its own.
constexpr int64_t kDense = -1;

/// Whether the view is one that OperandRule::takes_strides describes.
bool has_aligned_rows(const DLTensor& view) {
  const int64_t bytes = view.dtype.bits / 8;
  const int32_t last = view.ndim - 1;
  const auto address = reinterpret_cast<uintptr_t>(dlpack::data_of(view));
  if (address == 0 || address % 16 != 0 || view.strides[last] != 1 || view.shape[last] * bytes % 16 != 0) return false;
  for (int32_t axis = 0; axis < last; ++axis) {
    if (view.shape[axis] != 1 && (view.strides[axis] < 0 || view.strides[axis] * bytes % 16 != 0)) return false;
  }
  return true;
}

/// An axis of size 1 may come with any stride. It gets the one that leaves it outside the next axis.
void add_strides(const DLTensor& view, std::pmr::vector<int64_t>& key) {
  key.insert(key.end(), view.strides, view.strides + view.ndim);
  const std::span strides = std::span(key).last(view.ndim);
  for (int32_t axis = view.ndim - 2; axis >= 0; --axis) {
    if (view.shape[axis] != 1) continue;
    strides[axis] = 0;
    for (int32_t inner = axis + 1; inner < view.ndim; ++inner) {
      strides[axis] = std::max(strides[axis], strides[inner] * view.shape[inner]);
    }
  }
}

}  // namespace

LauncherFamily::LauncherFamily(nb::object framework, const Call& call, const PlanSettings& settings, int device,
                               const std::optional<Emulation>& emulation, bool dense_outputs, Allocator allocator)
    : framework_(std::move(framework)),
      device_(device),
      allocator_(std::move(allocator)),
      plans_(call, {settings, device, emulation, dense_outputs, warn_in_python}),
      in_place_(find_op(call.op).in_place),
      takes_strides_(inputs_taking_strides(call)) {
  for (const Operand& input : call.inputs) dtypes_.push_back(input.spec.dtype);
}

std::shared_ptr<const Launcher> LauncherFamily::find(std::span<const DLTensor> views, std::span<const size_t> order) {
  StackVector<int64_t, 128> key;
  for (size_t index = 0; index < order.size(); ++index) {
    const DLTensor& view = views[order[index]];
    for (const int64_t size : dlpack::shape_of(view)) {
      if (size == 0) return nullptr;
      key->push_back(size);
    }
    if (takes_strides_[index] && !dlpack::is_dense(view) && has_aligned_rows(view)) {
      add_strides(view, *key);
    } else {
      key->push_back(kDense);
    }
  }
  const std::string_view bytes(reinterpret_cast<const char*>(key->data()), key->size() * sizeof(int64_t));
  if (const auto found = launchers_.find(bytes); found != launchers_.end()) return found->second;

  std::vector<Arrangement> inputs;
  inputs.reserve(order.size());
  auto next = key->begin();
  for (size_t index = 0; index < order.size(); ++index) {
    const int32_t rank = views[order[index]].ndim;
    Arrangement& input = inputs.emplace_back(Arrangement{.dtype = dtypes_[index], .shape = {next, next + rank}});
    next += rank;
    if (*next != kDense) input.strides.assign(next, next + rank);
    next += *next == kDense ? 1 : rank;
  }
  auto launcher = std::make_shared<const Launcher>(
      framework_, without_gil([&] { return plans_.member_for(std::move(inputs)); }), device_, allocator_, in_place_);
  if (launchers_.size() >= kMaxLaunchers) launchers_.erase(launchers_.begin(), launchers_.end());
  launchers_.try_emplace(std::string(bytes), launcher);
  return launcher;
}

}  // namespace cubind::python
