// Integer names and the 16-bit floats, without CUDA's headers, which are slow to compile.
#pragma once

namespace cubind::device {

using int64_t = long long;
using uint32_t = unsigned int;
using uint64_t = unsigned long long;

inline constexpr uint32_t kWholeWarp = 0xFFFFFFFF;

/// A register holds a pair, with the first element in its low half.
struct Bf16 {
  static constexpr bool kIsBf16 = true;
  unsigned short bits;

  static __device__ __forceinline__ uint32_t pack(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
  static __device__ __forceinline__ float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
};

struct Fp16 {
  static constexpr bool kIsBf16 = false;
  unsigned short bits;

  static __device__ __forceinline__ uint32_t pack(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }
  static __device__ __forceinline__ float2 unpack(uint32_t pair) {
    float2 values;
    asm("{.reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
};

struct E4m3 {
  static constexpr bool kIsBf16 = false;
  unsigned char bits;
};

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// The kernel must have no static shared memory, which is what keeps this aligned for swizzled tiles.
template <class Layout>
__device__ __forceinline__ Layout& dynamic_smem() {
  extern __shared__ __align__(1024) char dynamic_smem_bytes[];
  // Through a shuffle, or ptxas reads a special register for the address again in every trip of a loop.
  const uint32_t address = __shfl_sync(kWholeWarp, shared_address(dynamic_smem_bytes), 0);
  return *static_cast<Layout*>(__cvta_shared_to_generic(address));
}

}  // namespace cubind::device
