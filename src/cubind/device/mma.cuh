// Matrix products of a warp, and the loads that feed them (sm_80 and later).
//
// With g = lane / 4 and c = lane % 4 * 2, a lane holds these elements of the 16 x 8 x 16 product. A register of a or b
// is a pair: the element that is named, and the next one along k.
//
//   a[0..3]      (g, c)  (g + 8, c)  (g, c + 8)  (g + 8, c + 8)    of the 16 x 16 matrix, as (m, k)
//   b0, b1       (g, c)  (g, c + 8)                                of the 8 x 16 matrix, as (n, k)
//   sums[0..3]   (g, c)  (g, c + 1)  (g + 8, c)  (g + 8, c + 1)    of the 16 x 8 matrix, as (m, n)
//
// So the sums of two products side by side, packed in pairs, are the `a` of another.
#pragma once

#include "cubind/device/types.cuh"

namespace cubind::device {

#define CUBIND_MMA(type)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

/// Adds a times the transpose of b to four sums. Element is Bf16 or Fp16.
template <class Element>
__device__ __forceinline__ void mma(float* sums, const uint32_t* a, uint32_t b0, uint32_t b1) {
  if constexpr (Element::kIsBf16) {
    CUBIND_MMA("bf16");
  } else {
    CUBIND_MMA("f16");
  }
}
#undef CUBIND_MMA

/// The 16 x 8 x 8 product of bf16, which takes only a[0], a[1] and b0.
__device__ __forceinline__ void mma_k8(float* sums, const uint32_t* a, uint32_t b0) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a[0]), "r"(a[1]), "r"(b0));
}

/// Scales a register of a fragment. sm_80 has no mul for bf16, and adding -0 changes nothing.
__device__ __forceinline__ uint32_t multiply_bf16_pairs(uint32_t left, uint32_t right) {
  uint32_t product;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(left), "r"(right), "r"(0x80008000));
  return product;
}

/// Loads four 8 x 8 matrices of 16-bit elements. Lane 8 * i + r gives the shared address of row r of matrix i, and
/// pairs[i] gets its elements (g, c) and (g, c + 1).
__device__ __forceinline__ void load_matrices(uint32_t* pairs, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row_address)
               : "memory");
}

/// The same, but pairs[i] gets the elements (c, g) and (c + 1, g).
__device__ __forceinline__ void load_matrices_transposed(uint32_t* pairs, uint32_t row_address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(row_address)
               : "memory");
}

/// Starts a copy of 16 aligned bytes from global to shared memory, past L1.
__device__ __forceinline__ void copy_async(uint32_t to_address, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to_address), "l"(from) : "memory");
}

/// Reads only the first `size_bytes` of the 16, which may be none, and writes zeros for the rest.
__device__ __forceinline__ void copy_async_or_zeros(uint32_t to_address, const void* from, int size_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to_address), "l"(from), "r"(size_bytes)
               : "memory");
}

/// The same, and L2 fetches the aligned 256 bytes around the source at once.
__device__ __forceinline__ void copy_async_fetching_256(uint32_t to_address, const void* from, int size_bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(to_address), "l"(from), "r"(size_bytes)
               : "memory");
}

/// As `copy_async_or_zeros`, under a policy of L2. `to_address` must come from `as_one_register`, but for constants.
__device__ __forceinline__ void copy_async_under(uint64_t policy, uint32_t to_address, const void* from,
                                                 int size_bytes) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to_address), "l"(from),
               "r"(size_bytes), "l"(policy)
               : "memory");
}

/// Keeps ptxas from splitting off the part of an address that the warp shares. With that part in a uniform register,
/// ptxas 13.0 makes an illegal instruction of a copy under a policy. All lanes call it.
__device__ __forceinline__ uint32_t as_one_register(uint32_t address) {
  return __shfl_sync(kWholeWarp, address, threadIdx.x % 32);
}

/// As `copy_async_or_zeros`, for 4 aligned bytes.
__device__ __forceinline__ void copy_word_async(uint32_t to_address, const void* from, int size_bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to_address), "l"(from), "r"(size_bytes) : "memory");
}

/// Unless `wanted`, reads nothing and writes 16 zeros. It takes fewer instructions than a size of 0 or 16.
__device__ __forceinline__ void copy_async_if(bool wanted, uint32_t to_address, const void* from) {
  asm volatile(
      "{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip;}" ::"r"(to_address),
      "l"(from), "r"(uint32_t{wanted})
      : "memory");
}

/// Closes a group: the copies that this thread has started since the last one. It may be empty.
__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits for all of this thread's groups but the latest kPending. Other threads see the data after a barrier.
template <int kPending>
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace cubind::device
