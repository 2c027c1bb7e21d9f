// Asynchronous matrix products of a warpgroup (sm_90a): 64 rows, 8 to 256 columns, fp32 sums.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/device/fragment.cuh"

namespace cubind::device {

/// An operand in a Tile. The contraction runs along the tile's columns, or if kTransposed down its rows.
template <int kPanelBytes, bool kTransposed>
struct SharedOperand {
  static constexpr int kTransposeFlag = kTransposed ? 1 : 0;
  /// The descriptor's high word: groups of eight rows are 1024 bytes apart, with the 128-byte swizzle.
  static constexpr uint32_t kHighWord = 1024 / 16 | 1u << 30;

  uint32_t low_word;

  __device__ __forceinline__ explicit SharedOperand(uint32_t address)
      : low_word(address / 16 % 0x4000 | kPanelBytes / 16 << 16) {}

  /// For a transposed operand whose next 64 columns lie `bytes` after its first, and not in the next panel.
  __device__ __forceinline__ SharedOperand with_next_panel_at(uint32_t bytes) const {
    static_assert(kTransposed);
    SharedOperand moved = *this;
    moved.low_word = low_word % 0x10000 | bytes / 16 << 16;
    return moved;
  }

  /// For the 16 terms of `step`, or its 32 of fp8.
  __device__ __forceinline__ uint64_t descriptor(int step) const {
    const int offset_bytes = kTransposed ? step * 16 * 128 : step % 4 * 32 + step / 4 * kPanelBytes;
    // Volatile, or the compiler keeps every step's descriptor in registers across the loop.
    uint64_t whole;
    asm volatile("{.reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3};}"
                 : "=l"(whole)
                 : "r"(low_word), "r"(offset_bytes / 16), "n"(kHighWord));
    return whole;
  }
};

/// The tile's rows from `first_row` are the product's rows (as A) or its columns (as B). The terms start at
/// `first_panel`.
template <class SharedTile>
__device__ __forceinline__ auto rows_of(const SharedTile& tile, int first_row = 0, int first_panel = 0) {
  return SharedOperand<SharedTile::kPanelBytes, false>(shared_address(tile.at(first_panel, first_row)));
}

/// The tile's columns from `first_panel` are, and its rows from `first_row` are the terms.
template <class SharedTile>
__device__ __forceinline__ auto columns_of(const SharedTile& tile, int first_panel = 0, int first_row = 0) {
  return SharedOperand<SharedTile::kPanelBytes, true>(shared_address(tile.at(first_panel, first_row)));
}

// Inline PTX needs every register spelled out, and numbers the operands that follow the sums by their count.
// clang-format off
#define CUBIND_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define CUBIND_SUMS_8(i) CUBIND_SUMS_4(i), CUBIND_SUMS_4(i + 4)
#define CUBIND_SUMS_16(i) CUBIND_SUMS_8(i), CUBIND_SUMS_8(i + 8)
#define CUBIND_SUMS_24(i) CUBIND_SUMS_16(i), CUBIND_SUMS_8(i + 16)
#define CUBIND_SUMS_32(i) CUBIND_SUMS_16(i), CUBIND_SUMS_16(i + 16)
#define CUBIND_SUMS_40(i) CUBIND_SUMS_32(i), CUBIND_SUMS_8(i + 32)
#define CUBIND_SUMS_48(i) CUBIND_SUMS_32(i), CUBIND_SUMS_16(i + 32)
#define CUBIND_SUMS_56(i) CUBIND_SUMS_32(i), CUBIND_SUMS_24(i + 32)
#define CUBIND_SUMS_64(i) CUBIND_SUMS_32(i), CUBIND_SUMS_32(i + 32)
#define CUBIND_SUMS_96(i) CUBIND_SUMS_64(i), CUBIND_SUMS_32(i + 64)
#define CUBIND_SUMS_128(i) CUBIND_SUMS_64(i), CUBIND_SUMS_64(i + 64)
#define CUBIND_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define CUBIND_THIRTY CUBIND_TEN() CUBIND_TEN(1) CUBIND_TEN(2)
#define CUBIND_SIXTY CUBIND_THIRTY CUBIND_TEN(3) CUBIND_TEN(4) CUBIND_TEN(5)
#define CUBIND_NINETY CUBIND_SIXTY CUBIND_TEN(6) CUBIND_TEN(7) CUBIND_TEN(8)
#define CUBIND_WGMMA_OF(count, columns, registers, operands, ...) \
  CUBIND_WGMMA_WITH(count, columns, registers, operands, __VA_ARGS__)
#define CUBIND_WGMMA_WITH(count, columns, registers, operands, transposes, ...) \
  if constexpr (kCount == count && sizeof(Element) == 1) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k32.f32.e4m3.e4m3 {" registers "}, " operands ";" \
                 : CUBIND_SUMS_##count(0) : __VA_ARGS__); \
  else if constexpr (kCount == count && Element::kIsBf16) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.bf16.bf16 {" registers "}, " operands \
                 transposes ";" : CUBIND_SUMS_##count(0) : __VA_ARGS__); \
  else if constexpr (kCount == count) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" registers "}, " operands \
                 transposes ";" : CUBIND_SUMS_##count(0) : __VA_ARGS__); \
  else
#define CUBIND_WGMMA(form, ...) \
  CUBIND_WGMMA_OF(4, 8, "%0,%1,%2,%3", form(4, 5, 6, 7, 8, 9, 10), __VA_ARGS__) \
  CUBIND_WGMMA_OF(8, 16, "%0,%1,%2,%3,%4,%5,%6,%7", form(8, 9, 10, 11, 12, 13, 14), __VA_ARGS__) \
  CUBIND_WGMMA_OF(16, 32, CUBIND_TEN() "%10,%11,%12,%13,%14,%15", form(16, 17, 18, 19, 20, 21, 22), __VA_ARGS__) \
  CUBIND_WGMMA_OF(24, 48, CUBIND_TEN() CUBIND_TEN(1) "%20,%21,%22,%23", form(24, 25, 26, 27, 28, 29, 30), __VA_ARGS__) \
  CUBIND_WGMMA_OF(32, 64, CUBIND_THIRTY "%30,%31", form(32, 33, 34, 35, 36, 37, 38), __VA_ARGS__) \
  CUBIND_WGMMA_OF(40, 80, CUBIND_THIRTY "%30,%31,%32,%33,%34,%35,%36,%37,%38,%39", \
                  form(40, 41, 42, 43, 44, 45, 46), __VA_ARGS__) \
  CUBIND_WGMMA_OF(48, 96, CUBIND_THIRTY CUBIND_TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47", \
                  form(48, 49, 50, 51, 52, 53, 54), __VA_ARGS__) \
  CUBIND_WGMMA_OF(56, 112, CUBIND_THIRTY CUBIND_TEN(3) CUBIND_TEN(4) "%50,%51,%52,%53,%54,%55", \
                  form(56, 57, 58, 59, 60, 61, 62), __VA_ARGS__) \
  CUBIND_WGMMA_OF(64, 128, CUBIND_SIXTY "%60,%61,%62,%63", form(64, 65, 66, 67, 68, 69, 70), __VA_ARGS__) \
  CUBIND_WGMMA_OF(96, 192, CUBIND_NINETY "%90,%91,%92,%93,%94,%95", form(96, 97, 98, 99, 100, 101, 102), __VA_ARGS__) \
  CUBIND_WGMMA_OF(128, 256, \
                  CUBIND_NINETY CUBIND_TEN(9) CUBIND_TEN(10) CUBIND_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127", \
                  form(128, 129, 130, 131, 132, 133, 134), __VA_ARGS__) \
  static_assert(kCount == 0, "no wgmma has this many columns")
#define CUBIND_A_IN_SMEM(a, b, add, a_flag, b_flag, ...) "%" #a ", %" #b ", %" #add ", 1, 1", ", %" #a_flag ", %" #b_flag
#define CUBIND_A_IN_REGISTERS(a0, a1, a2, a3, b, add, b_flag) \
  "{%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "}, %" #b ", %" #add ", 1, 1", ", %" #b_flag
// clang-format on

template <class Element, bool kAdd, int kCount, int kPanelBytes, bool kTransposed, class B>
__device__ __forceinline__ void wgmma_step(float (&sums)[kCount], SharedOperand<kPanelBytes, kTransposed> a, B b,
                                           int step) {
  CUBIND_WGMMA(CUBIND_A_IN_SMEM, "l"(a.descriptor(step)), "l"(b.descriptor(step)), "n"(int{kAdd}),
               "n"(int{kTransposed}), "n"(B::kTransposeFlag));
}

template <class Element, bool kAdd, int kCount, int kPairs, class B>
__device__ __forceinline__ void wgmma_step(float (&sums)[kCount], const uint32_t (&a)[kPairs], B b, int step) {
  CUBIND_WGMMA(CUBIND_A_IN_REGISTERS, "r"(a[4 * step]), "r"(a[4 * step + 1]), "r"(a[4 * step + 2]),
               "r"(a[4 * step + 3]), "l"(b.descriptor(step)), "n"(int{kAdd}), "n"(B::kTransposeFlag));
}

/// Two floats of shared memory, for starting sums. The compiler may neither move the load nor share it.
__device__ __forceinline__ float2 load_afresh(const float* pair) {
  float2 values;
  asm volatile("ld.volatile.shared.v2.f32 {%0, %1}, [%2];"
               : "=f"(values.x), "=f"(values.y)
               : "r"(shared_address(pair))
               : "memory");
  return values;
}

/// Keeps the compiler from moving uses of these registers across the instructions around it.
template <int kCount>
__device__ __forceinline__ void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

/// Starts sums = a * b, or with kAdd sums += a * b, over the terms from kFirstTerm up to kTerms, as one group.
/// Operands of fp8 cannot be transposed, and a panel holds 128 of their terms.
template <class Element, int kTerms, bool kAdd, int kFirstTerm = 0, int kCount, class A, class B>
__device__ __forceinline__ void start_product(float (&sums)[kCount], const A& a, B b) {
  if constexpr (kAdd && kFirstTerm == 0) pin(sums);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  constexpr int kStep = 32 / sizeof(Element);
  wgmma_step<Element, kAdd>(sums, a, b, kFirstTerm / kStep);
#pragma unroll
  for (int step = kFirstTerm / kStep + 1; step < kTerms / kStep; ++step) wgmma_step<Element, true>(sums, a, b, step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Starts sums += a * b as one more group, for sums that only products have touched since `start_product`.
template <class Element, int kTerms, int kCount, class A, class B>
__device__ __forceinline__ void extend_product(float (&sums)[kCount], const A& a, B b) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int step = 0; step < kTerms / 16; ++step) wgmma_step<Element, true>(sums, a, b, step);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

/// Waits for all products but the last kPending, and names the sums that are then ready.
template <int kPending, class... Sums>
__device__ __forceinline__ void await_products(Sums&... ready) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  (pin(ready), ...);
}

}  // namespace cubind::device
