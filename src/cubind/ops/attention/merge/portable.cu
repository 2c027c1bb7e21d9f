// The kernels of merge_attention, for both backends.
#include "cubind/device/math.cuh"
#include "cubind/ops/attention/merge/rows.cuh"

namespace cubind::attention::merging {

__device__ __forceinline__ long long own_row() {
  return (static_cast<long long>(blockIdx.x) * kThreads + threadIdx.x) / kRowLanes;
}

extern "C" __global__ void __launch_bounds__(kThreads) merge_rows(const __grid_constant__ Params params) {
  if (own_row() >= params.all_rows) return;
  const Row row(params, own_row());
  if (params.dim % kRunElements == 0) {
    row.merge<kRunElements>(threadIdx.x % kRowLanes, kRowLanes);
  } else {
    row.merge<1>(threadIdx.x % kRowLanes, kRowLanes);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) merge_gradients(const __grid_constant__ Params params) {
  // Lanes past the last row take part in the sums, as lanes that have no column.
  const bool exists = own_row() < params.all_rows;
  const Row row(params, exists ? own_row() : 0);
  const int lane = exists ? threadIdx.x % kRowLanes : params.dim + 1;
  const auto add_lanes = [](float value) { return device::sum_of_lanes<kRowLanes>(value); };
  if (params.dim % kRunElements == 0) {
    row.differentiate<kRunElements>(lane, kRowLanes, add_lanes);
  } else {
    row.differentiate<1>(lane, kRowLanes, add_lanes);
  }
}

}  // namespace cubind::attention::merging
