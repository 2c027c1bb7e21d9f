// Finds a group of rows from the sizes on the device. Each warp scans a few sizes itself; for many, a kernel first
// lists the strips.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/ops/cast/gpu/params.cuh"

namespace cubind::mxfp8 {

/// From 0 to `limit`. The rows that the sizes leave over are one more group.
__device__ __forceinline__ unsigned group_size(const Groups& groups, Index matrix, int number, unsigned limit) {
  if (number >= groups.count) return limit;
  const Index at = matrix * groups.count + number;
  const Index given = groups.are_int64 ? __ldg(static_cast<const Index*>(groups.sizes) + at)
                                       : __ldg(static_cast<const int*>(groups.sizes) + at);
  return max(0LL, min(given, Index{limit}));
}

struct Group {
  unsigned first_row;
  unsigned rows;
  unsigned first_block;  ///< Its first row of colwise scales.
};

/// The sum over this lane and those before it, up to `limit`, which is below 2^31.
__device__ __forceinline__ unsigned running_sum(unsigned value, unsigned limit) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const unsigned earlier = __shfl_up_sync(device::kWholeWarp, value, distance);
    if (device::lane_index() >= distance) value = min(value + earlier, limit);
  }
  return value;
}

/// The first group for which `is_wanted(number, block after its last)` holds, or else an empty one after them all.
/// A whole warp calls this.
template <class Predicate>
__device__ __forceinline__ Group find_group(const Groups& groups, Index matrix, unsigned m, Predicate is_wanted) {
  const auto of_lane = [](unsigned value, int lane) { return __shfl_sync(device::kWholeWarp, value, lane); };
  Group rest = {0, 0, 0};
#pragma unroll 1
  for (int first = 0; first <= groups.count; first += 32) {
    const int number = first + device::lane_index();
    const unsigned left = m - rest.first_row;
    const unsigned end = running_sum(group_size(groups, matrix, number, left), left);
    const unsigned previous_end = __shfl_up_sync(device::kWholeWarp, end, 1);
    const unsigned start = device::lane_index() == 0 ? 0 : previous_end;
    const unsigned blocks = (end - start + kBlock - 1) / kBlock;
    const unsigned end_block = rest.first_block + running_sum(blocks, ~0U);
    if (const unsigned wanted = __ballot_sync(device::kWholeWarp, is_wanted(number, end_block)); wanted != 0) {
      const int lane = __ffs(wanted) - 1;
      return {rest.first_row + of_lane(start, lane), of_lane(end - start, lane), of_lane(end_block - blocks, lane)};
    }
    rest = {rest.first_row + of_lane(end, 31), 0, of_lane(end_block, 31)};
  }
  return rest;
}

/// The strips that are left over lie below the matrix, and have no rows. A whole warp calls this.
__device__ __forceinline__ Strip find_strip(const Groups& groups, Index matrix, unsigned m, unsigned strips,
                                            unsigned number) {
  if (groups.strips != nullptr) {
    const uint2 listed = __ldg(reinterpret_cast<const uint2*>(groups.strips + matrix * strips + number));
    return {listed.x, static_cast<int>(listed.y)};
  }
  const Group group = find_group(groups, matrix, m, [&](int, unsigned end) { return number < end; });
  const unsigned skipped = (number - group.first_block) * kBlock;
  return {group.first_row + skipped, static_cast<int>(min(group.rows - min(skipped, group.rows), unsigned{kBlock}))};
}

}  // namespace cubind::mxfp8
