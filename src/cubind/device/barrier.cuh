// Barriers, rings of buffers, and the roles of warps. mbarriers, elections and moving registers need sm_90.
//
// TMA and wgmma reach shared memory through the async proxy. A barrier alone does not order them after a thread's own
// loads and stores, in either direction: TMA can overwrite a tile while an ldmatrix of it is in flight. So whatever
// hands shared memory on fences first. Only a ring whose types show that the proxies cannot meet leaves the fence out.
#pragma once

#include "cubind/device/types.cuh"

namespace cubind::device {

inline constexpr int kWarpgroupThreads = 128;

/// The address of the same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t address_in_block(const void* local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

/// Making one orders this thread's earlier accesses to shared memory before the async proxy's later ones. Each function
/// that takes one makes its own by default. Calls that follow each other may share one.
struct ProxyFence {
  __device__ __forceinline__ ProxyFence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
};

namespace detail {

struct NoFence {};

/// An mbarrier in shared memory. A phase ends when all its arrivals and expected bytes are in.
struct Mbarrier {
  uint64_t state;

  /// Waits for the end of the phase with this parity. On a new barrier, parity 1 passes at once.
  __device__ __forceinline__ void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
  /// True if that phase has ended. Nothing waits for the answer until it is used.
  __device__ __forceinline__ bool has_ended(uint32_t parity) {
    uint32_t ended;
    asm volatile("{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.u32 %0, 1, 0, done;}"
                 : "=r"(ended)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return ended != 0;
  }
  /// Arrives once this thread's earlier cp.async have landed.
  __device__ __forceinline__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
};

__device__ __forceinline__ void init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

}  // namespace detail

/// TMA and wgmma that follow a wait for it are ordered after the loads and stores of the threads that arrived.
struct Barrier : detail::Mbarrier {
  __device__ __forceinline__ void init(int arrivals) {
    detail::init(*this, arrivals);
    ProxyFence();
  }
  __device__ __forceinline__ void arrive(ProxyFence = {}) { detail::arrive(*this); }
};

/// Counts the bytes of loads into an OperandTile, and of no others.
struct OperandBarrier : detail::Mbarrier {
  /// For a thread that has stored what other threads will read, and neither TMA nor wgmma.
  __device__ __forceinline__ void arrive_after_stores() { detail::arrive(*this); }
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

namespace detail {

template <int kSlots, class Filled, class Fence>
class Ring {
 public:
  using Position = RingPosition<kSlots>;

  __device__ __forceinline__ void init(int reading_threads, int writing_threads = 1) {
    for (int slot = 0; slot < kSlots; ++slot) {
      detail::init(filled_[slot], writing_threads);
      detail::init(drained_[slot], reading_threads);
    }
    ProxyFence();
  }
  __device__ __forceinline__ void wait_until_free(Position at) { drained_[at.slot].wait(at.parity ^ 1); }
  __device__ __forceinline__ Filled& filled(uint32_t slot) { return filled_[slot]; }
  /// Waits for the next slot's contents, steps past it and gives its number.
  __device__ __forceinline__ uint32_t take(Position& at) {
    const uint32_t slot = at.slot;
    filled_[slot].wait(at.parity);
    at.advance();
    return slot;
  }
  /// Every reading thread arrives. That is as fast as one lane for each warp, and racecheck can follow it.
  __device__ __forceinline__ void release(uint32_t slot, Fence = {}) { arrive(drained_[slot]); }
  /// A whole warp calls it, and counts as one reader in each of the cluster's kBlocks blocks, which must not exit
  /// before that. It does not fence. A branch here would cost the loop around it its uniform registers.
  template <int kBlocks>
  __device__ __forceinline__ void release_for_warp(uint32_t slot) {
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (kBlocks > 1) {
      asm volatile("{.reg .pred own; setp.lt.u32 own, %1, %2; @own mbarrier.arrive.shared::cluster.b64 _, [%0];}" ::"r"(
                       address_in_block(&drained_[slot], lane % kBlocks)),
                   "r"(lane), "n"(kBlocks)
                   : "memory");
    } else {
      asm volatile("{.reg .pred own; setp.eq.u32 own, %1, 0; @own mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(
                       shared_address(&drained_[slot])),
                   "r"(lane)
                   : "memory");
    }
  }

 private:
  Filled filled_[kSlots];
  Mbarrier drained_[kSlots];
};

/// No load accepts it.
struct ThreadBarrier : Mbarrier {
  __device__ __forceinline__ void arrive() { detail::arrive(*this); }
};

}  // namespace detail

/// The barriers of a ring of buffers. This one serves any buffers.
template <int kSlots>
using Ring = detail::Ring<kSlots, Barrier, ProxyFence>;
/// For OperandTiles, which TMA fills and wgmma reads.
template <int kSlots>
using OperandRing = detail::Ring<kSlots, OperandBarrier, detail::NoFence>;
/// For buffers that threads both fill and read.
template <int kSlots>
using ThreadRing = detail::Ring<kSlots, detail::ThreadBarrier, detail::NoFence>;

/// A named barrier, after which wgmma may read what its threads wrote. Number 0 is __syncthreads.
__device__ __forceinline__ void sync_named(int number, int threads, ProxyFence = {}) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

/// Named barriers that only decide when a warp goes on. They hand none of its loads and stores on to TMA or wgmma.
__device__ __forceinline__ void wait_for_turn(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
__device__ __forceinline__ void pass_turn(int number, int threads) {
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
