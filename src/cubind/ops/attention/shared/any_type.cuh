// Arrays whose type is known only at run time, for small ops whose host and device code are one.
#pragma once

#include "cubind/formats/encoding.cuh"

#ifdef __CUDACC__
#include "cubind/device/types.cuh"
#else
#include "cubind/base/dtype.h"
#include "cubind/base/float16.h"
#endif

namespace cubind::attention {

enum class AnyType : unsigned char { kBf16, kFp16, kFp32, kE4m3 };

/// kCount elements, which move at once. On a GPU their address must be a multiple of their size, or of 16.
template <class Bits, int kCount>
struct Run {
#ifdef __CUDACC__
  alignas(sizeof(Bits) * kCount < 16 ? sizeof(Bits) * kCount : 16)
#endif
      Bits bits[kCount];  // NOLINT(modernize-avoid-c-arrays): NVRTC has no <array>.
};

#ifdef __CUDACC__
__device__ __forceinline__ float widened(unsigned short bits, AnyType type) {
  return type == AnyType::kBf16 ? device::Bf16::unpack(bits).x : device::Fp16::unpack(bits).x;
}
__device__ __forceinline__ unsigned short narrowed(float value, AnyType type) {
  return type == AnyType::kBf16 ? device::Bf16::pack(value, 0) : device::Fp16::pack(value, 0);
}
#else
inline float widened(uint16_t bits, AnyType type) {
  return type == AnyType::kBf16 ? bf16_to_float(bits) : fp16_to_float(bits);
}
inline uint16_t narrowed(float value, AnyType type) {
  return type == AnyType::kBf16 ? float_to_bf16(value) : float_to_fp16(value);
}
inline AnyType any_type(DType dtype) {
  if (dtype == DType::kBfloat16 || dtype == DType::kFloat16) {
    return dtype == DType::kBfloat16 ? AnyType::kBf16 : AnyType::kFp16;
  }
  return dtype == DType::kFloat32 ? AnyType::kFp32 : AnyType::kE4m3;
}
#endif

template <int kCount>
using Floats = Run<float, kCount>;

struct AnyArray {
  char* data;
  AnyType type;

  /// Of any type but e4m3.
  template <int kCount>
  [[nodiscard]] CUBIND_HOST_DEVICE Floats<kCount> load(long long at) const {
    if (type == AnyType::kFp32) return run_at<float, kCount>(at);
    const auto halves = run_at<unsigned short, kCount>(at);
    Floats<kCount> values{};
    for (int i = 0; i < kCount; ++i) values.bits[i] = widened(halves.bits[i], type);
    return values;
  }

  /// Rounds to nearest even, and e4m3 saturates.
  template <int kCount>
  CUBIND_HOST_DEVICE void store(long long at, const Floats<kCount>& values) const {
    if (type == AnyType::kFp32) {
      run_at<float, kCount>(at) = values;
    } else if (type == AnyType::kE4m3) {
      Run<unsigned char, kCount> bytes{};
      for (int i = 0; i < kCount; ++i) bytes.bits[i] = mxfp8::encode(values.bits[i], mxfp8::Format::kE4m3);
      run_at<unsigned char, kCount>(at) = bytes;
    } else {
      Run<unsigned short, kCount> halves{};
      for (int i = 0; i < kCount; ++i) halves.bits[i] = narrowed(values.bits[i], type);
      run_at<unsigned short, kCount>(at) = halves;
    }
  }

  template <class Bits, int kCount>
  [[nodiscard]] CUBIND_HOST_DEVICE Run<Bits, kCount>& run_at(long long at) const {
    return *reinterpret_cast<Run<Bits, kCount>*>(data + at * sizeof(Bits));
  }
};

/// A thread takes this many elements of a row whose length it divides, and otherwise one.
inline constexpr int kRunElements = 8;

}  // namespace cubind::attention
