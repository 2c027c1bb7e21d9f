// Blocks of a cluster that write to each other's shared memory (sm_90).
#pragma once

#include "cubind/device/barrier.cuh"

namespace cubind::device {

/// Every thread of the cluster arrives, and later waits. After that all its blocks are running, and the Barriers that
/// a thread initialized before it arrived may be used from any of them.
__device__ __forceinline__ void arrive_in_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
__device__ __forceinline__ void wait_for_cluster() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

/// A barrier for all threads of a cluster of kBlocks.
template <int kBlocks>
__device__ __forceinline__ void sync_cluster() {
  __syncthreads();
  if constexpr (kBlocks > 1) arrive_in_cluster(), wait_for_cluster();
}

/// Stores at the place of `to` in block `rank`, and counts the bytes on that block's `done`. It needs no fence. That
/// block must not exit before they arrive.
__device__ __forceinline__ void send(int rank, float4& to, float4 value, Barrier& done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                   address_in_block(&to, rank)),
               "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(address_in_block(&done, rank))
               : "memory");
}
__device__ __forceinline__ void send(int rank, float2& to, float2 value, Barrier& done) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(
                   address_in_block(&to, rank)),
               "f"(value.x), "f"(value.y), "r"(address_in_block(&done, rank))
               : "memory");
}

}  // namespace cubind::device
