// For kernels so short that their start and their first loads matter.
#pragma once

#include "cubind/device/types.cuh"

namespace cubind::device {

/// A programmatic launch (sm_90) must call this before it reads or writes global memory. It may prefetch before.
__device__ __forceinline__ void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

/// Once every block has called this or ended, a programmatic launch that follows may start. Cards before sm_90 have
/// no such launches.
__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// Both of the above, for a chain of short kernels that a later one may overtake.
__device__ __forceinline__ void join_chain_of_kernels() {
#if __CUDA_ARCH__ >= 900
  let_next_kernel_start();
  wait_for_previous_kernel();
#endif
}

/// A policy of L2 for data that is read once, so that it displaces neither the code nor the small operands of the
/// kernels that follow.
__device__ __forceinline__ uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

/// Needs no branch, and is not moved down to its first use, so several such loads are in flight together.
__device__ __forceinline__ int load_if(bool wanted, const int* from, int otherwise) {
  asm volatile("{.reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted ld.global.b32 %0, [%1];}"
               : "+r"(otherwise)
               : "l"(from), "r"(static_cast<int>(wanted))
               : "memory");
  return otherwise;
}

}  // namespace cubind::device
