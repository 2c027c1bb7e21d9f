// Bulk copies between global and shared memory (sm_90). One thread issues a load, and a whole warp a store.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/device/fragment.cuh"
#include "cubind/device/parameters.cuh"

namespace cubind::device {

/// Where a load lands, and the barrier that counts its bytes. Memory that threads can read needs a Barrier, which no
/// ring offers unless it fences.
struct Destination {
  uint32_t address;
  uint32_t barrier;

  __device__ __forceinline__ Destination(void* to, Barrier& done)
      : address(shared_address(to)), barrier(shared_address(&done)) {}
  __device__ __forceinline__ Destination(OperandAddress to, Barrier& done)
      : address(to.address), barrier(shared_address(&done)) {}
  __device__ __forceinline__ Destination(OperandAddress to, OperandBarrier& done)
      : address(to.address), barrier(shared_address(&done)) {}
};

/// Spares the first load through a map the wait for the map itself.
__device__ __forceinline__ void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Loads name .shared::cta. For .shared::cluster, sm_120 calls into the driver, which then reserves a large stack.

/// Coordinates go innermost first. What lies outside the tensor, before it too, arrives as zeros.
__device__ __forceinline__ void load_box(Destination to, const TensorMap& map, int c0, int c1, int c2) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to.address),
      "l"(&map), "r"(to.barrier), "r"(c0), "r"(c1), "r"(c2)
      : "memory");
}

/// The same under a policy of L2.
__device__ __forceinline__ void load_box_under(uint64_t policy, Destination to, const TensorMap& map, int c0, int c1,
                                               int c2) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to.address),
      "l"(&map), "r"(to.barrier), "r"(c0), "r"(c1), "r"(c2), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void load_box(Destination to, const TensorMap& map, int c0, int c1, int c2, int c3) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to.address),
      "l"(&map), "r"(to.barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

__device__ __forceinline__ void load_box(Destination to, const TensorMap& map, int c0, int c1, int c2, int c3, int c4) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cta.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to.address),
      "l"(&map), "r"(to.barrier), "r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)
      : "memory");
}

/// Brings a box into L2.
__device__ __forceinline__ void prefetch_box(const TensorMap& map, int c0, int c1, int c2, int c3, int c4) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map), "r"(c0), "r"(c1),
               "r"(c2), "r"(c3), "r"(c4));
}

/// Loads into the same place of each of the cluster's kBlocks blocks, and counts the bytes on each one's `done`.
template <int kBlocks, class Done>
__device__ __forceinline__ void load_box_for_cluster(OperandAddress place, Done& done, const TensorMap& map, int c0,
                                                     int c1, int c2) {
  const Destination to(place, done);
  if constexpr (kBlocks == 1) return load_box(to, map, c0, c1, c2);
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to.address),
      "l"(&map), "r"(to.barrier), "r"(c0), "r"(c1), "r"(c2), "h"(static_cast<unsigned short>((1 << kBlocks) - 1))
      : "memory");
}

/// Addresses and sizes are multiples of 16 bytes, here and below.
__device__ __forceinline__ void load_bytes(Destination to, const void* from, int bytes) {
  asm volatile("cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to.address),
               "l"(from), "r"(bytes), "r"(to.barrier)
               : "memory");
}

/// Stores what the calling warp has written: boxes that lie `distance_bytes` apart there, and `distance` along c0. What
/// lies outside the tensor is dropped.
__device__ __forceinline__ void store_boxes(const TensorMap& map, int count, const void* from, int distance_bytes,
                                            int c0, int distance, int c1, int c2, ProxyFence = {}) {
  __syncwarp();
  if (lane_index() != 0) return;
#pragma unroll
  for (int box = 0; box < count; ++box) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];" ::"l"(&map),
                 "r"(shared_address(from) + box * distance_bytes), "r"(c0 + box * distance), "r"(c1), "r"(c2)
                 : "memory");
  }
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

__device__ __forceinline__ void store_box(const TensorMap& map, const void* from, int c0, int c1, int c2,
                                          ProxyFence fence = {}) {
  store_boxes(map, 1, from, 0, c0, 0, c1, c2, fence);
}

__device__ __forceinline__ void store_box(const TensorMap& map, const void* from, int c0, int c1, int c2, int c3,
                                          ProxyFence = {}) {
  __syncwarp();
  if (lane_index() != 0) return;
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5}], [%1];\n"
      "cp.async.bulk.commit_group;" ::"l"(&map),
      "r"(shared_address(from)), "r"(c0), "r"(c1), "r"(c2), "r"(c3)
      : "memory");
}

/// If `wanted`, adds floats that the calling warp has written to global memory, atomically.
__device__ __forceinline__ void add_floats_if(bool wanted, void* to, const void* from, int bytes, ProxyFence = {}) {
  __syncwarp();
  if (wanted && elect_one()) {
    asm volatile(
        "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
        "cp.async.bulk.commit_group;" ::"l"(to),
        "r"(shared_address(from)), "r"(bytes)
        : "memory");
  }
}

/// Waits until this thread's bulk stores and sums, but for the last kPending, have read their shared memory.
template <int kPending = 0>
__device__ __forceinline__ void wait_for_bulk_reads() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

/// The same sum straight from registers.
__device__ __forceinline__ void add_float4(float4* to, float4 value) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x), "f"(value.y), "f"(value.z),
               "f"(value.w)
               : "memory");
}

}  // namespace cubind::device
