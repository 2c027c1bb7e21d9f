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

/// The address of the same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t address_in_block(const void* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

/// Arrives on the Barrier at the same place in block `rank`, which must not exit before that.
__device__ __forceinline__ void arrive_in_block(int rank, Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(&barrier, rank)) : "memory");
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
