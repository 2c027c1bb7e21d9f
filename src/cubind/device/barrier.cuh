// Barriers, rings of buffers, and the roles of warps. mbarriers, elections and moving registers need sm_90.
#pragma once

#include "cubind/device/types.cuh"

namespace cubind::device {

inline constexpr int kWarpgroupThreads = 128;

/// An mbarrier in shared memory. A phase ends when all its arrivals and expected bytes are in.
struct Barrier {
  uint64_t state;

  __device__ __forceinline__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  /// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

/// A place in a ring. The loader and each reader keep their own, and step through the same slots.
template <int kSlots>
struct RingPosition {
  uint32_t slot = 0;
  uint32_t parity = 0;

  __device__ __forceinline__ void advance() {
    if (++slot < kSlots) return;
    slot = 0;
    parity ^= 1;
  }
};

/// The barriers of a ring of buffers that one thread fills and several warps read.
template <int kSlots>
struct Ring {
  using Position = RingPosition<kSlots>;

  Barrier filled[kSlots];
  Barrier drained[kSlots];

  __device__ __forceinline__ void init(int reading_threads) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(1);
      drained[slot].init(reading_threads);
    }
  }
  __device__ __forceinline__ void wait_until_free(Position at) { drained[at.slot].wait(at.parity ^ 1); }
  /// Waits for the next slot's contents, steps past it and gives its number.
  __device__ __forceinline__ uint32_t take(Position& at) {
    const uint32_t slot = at.slot;
    filled[slot].wait(at.parity);
    at.advance();
    return slot;
  }
  /// Every reading thread arrives. That is as fast as one lane for each warp, and racecheck can follow it.
  __device__ __forceinline__ void release(uint32_t slot) { drained[slot].arrive(); }
};

/// Makes this thread's writes to shared memory visible to TMA and wgmma. A barrier must still follow.
__device__ __forceinline__ void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Named barriers. Number 0 is __syncthreads.
__device__ __forceinline__ void sync_named(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
__device__ __forceinline__ void arrive_named(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// True in one lane of a converged warp, and always in the same one.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{.reg .pred chosen; elect.sync _|chosen, 0xFFFFFFFF; selp.u32 %0, 1, 0, chosen;}" : "=r"(elected));
  return elected != 0;
}

/// The shuffle tells the compiler that all lanes hold the same value, so that it may use uniform registers.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

/// ptxas moves a wait up to the top of its basic block, above the arithmetic that was meant to run beside the
/// product. This ends the block. `witness` is a result of that arithmetic, and must not be -1.
__device__ __forceinline__ void keep_before_wait(float witness) {
  asm volatile(
      "{.reg .pred never; setp.eq.u32 never, %0, 0xBF800000; @never nanosleep.u32 0;}" ::"r"(__float_as_uint(witness))
      : "memory");
}

/// Moves registers between the warpgroups of a block. Each role must be one branch of a single if.
template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace cubind::device
