// The special function unit, and reductions inside a warp.
#pragma once

#include "cubind/device/types.cuh"

namespace cubind::device {

inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float infinity() { return __uint_as_float(0x7F800000); }

__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_tanh(float x) {
  float y;
  asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The two bytes of one half of a word, each as 16 bits. __byte_perm cannot copy a sign.
__device__ __forceinline__ uint32_t sign_extend_bytes(uint32_t word, int half) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(half == 0 ? 0x9180 : 0xB3A2));
  return pair;
}

/// For values from 0 up.
__device__ __forceinline__ constexpr int ceil_div(int value, int divisor) {
  return static_cast<int>((static_cast<uint32_t>(value) + divisor - 1) / divisor);
}

__device__ __forceinline__ int clamp(int value, int lowest, int highest) { return max(lowest, min(value, highest)); }

__device__ __forceinline__ int lane_index() { return threadIdx.x % 32; }

/// Over each run of kLanes lanes. Every lane gets the result.
template <int kLanes, class Number>
__device__ __forceinline__ Number sum_of_lanes(Number value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

template <int kLanes>
__device__ __forceinline__ float max_of_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  return value;
}

/// Over this lane and those before it.
template <class Number>
__device__ __forceinline__ Number running_sum_of_lanes(Number value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const Number earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

template <class Number>
struct Scan {
  Number before;  ///< The sum over the threads before this one.
  Number total;
};

/// All the threads of a block call it together. The order of the additions is fixed.
template <class Number>
__device__ Scan<Number> scan_block(Number value) {
  __shared__ Number warp_totals[32];
  const Number running = running_sum_of_lanes(value);
  __syncthreads();
  if (lane_index() == 31) warp_totals[threadIdx.x / 32] = running;
  __syncthreads();
  const Number of_warp = lane_index() < blockDim.x / 32 ? warp_totals[lane_index()] : Number(0);
  return {sum_of_lanes<32>(lane_index() < threadIdx.x / 32 ? of_warp : Number(0)) + running - value,
          sum_of_lanes<32>(of_warp)};
}

}  // namespace cubind::device
