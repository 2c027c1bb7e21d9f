// Casts the rows of a wide operand inside a product: to E4M3 with "rceil", and so to the bytes that `quantize` gives.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/device/math.cuh"
#include "cubind/device/packed.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/formats/blockwise.cuh"
#include "cubind/formats/fp8.cuh"
#include "cubind/ops/matmul/shared/params.cuh"

namespace cubind::mxfp8 {

using namespace cubind::device;
using packed::Type;
using vector_io::Words;

/// A lane's neighbouring elements of a row. Its loads are plain ones, which ptxas keeps behind the wait for the
/// previous kernel.
template <Type kType>
class WideRun {
 public:
  static constexpr int kItemBytes = 4 / packed::kPerWord<kType>;

  /// From an address that is a multiple of 16 bytes.
  __device__ __forceinline__ void load(const unsigned char* from) {
#pragma unroll
    for (int i = 0; i < kItemBytes; ++i) vectors_[i] = reinterpret_cast<const Words<4>*>(from)[i];
  }

  /// From any address. The elements from `count` on are 0.
  __device__ __forceinline__ void load(const unsigned char* from, int count) {
#pragma unroll
    for (int i = 0; i < kItemBytes; ++i) {
      const int size_bytes = clamp(count, 0, kCastRun) * kItemBytes - 16 * i;
      if (size_bytes >= 16 && vector_io::misalignment(from, 16) == 0) {
        vectors_[i] = reinterpret_cast<const Words<4>*>(from)[i];
      } else {
        vectors_[i] = size_bytes > 0 ? vector_io::load_bytes<4>(from + 16 * i, size_bytes) : Words<4>{};
      }
    }
  }

  /// Over a block of kTerms, which neighbouring lanes hold. All lanes call it.
  template <int kTerms>
  __device__ __forceinline__ float largest() const {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < 4 * kItemBytes; ++i) word = packed::larger_magnitude<kType>(word, vectors_[i / 4].word[i % 4]);
    const float last = packed::element<kType>(&word, packed::kPerWord<kType> - 1);
    return max_of_lanes<kTerms / kCastRun>(fmaxf(fabsf(packed::element<kType>(&word, 0)), fabsf(last)));
  }

  __device__ __forceinline__ Words<4> times(float inverse_scale) const {
    Words<4> bytes = {};
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      float values[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        constexpr int kPerVector = 16 / kItemBytes;
        const int at = 4 * word + i;
        values[i] = packed::element<kType>(vectors_[at / kPerVector].word, at % kPerVector) * inverse_scale;
      }
      bytes.word[word] = encode_word(values, Format::kE4m3);
    }
    return bytes;
  }

 private:
  Words<4> vectors_[kItemBytes];
};

/// Each thread casts one run. Rows count as whole blocks of kTerms.
template <int kTerms, Type kType>
__device__ __forceinline__ void cast_run(const RowCast& cast) {
  constexpr int kLanes = kTerms / kCastRun;
  const unsigned blocks = ceil_div(cast.k, kTerms);
  const Index block = Index{blockIdx.x} * (kCastThreads / kLanes) + threadIdx.x / kLanes;
  const Index row = block / blocks;
  const int term = (block - row * blocks) * kTerms + threadIdx.x % kLanes * kCastRun;
  const int count = row < cast.rows ? cast.k - term : 0;
#if __CUDA_ARCH__ >= 900
  wait_for_previous_kernel();
  let_next_kernel_start();
#endif
  WideRun<kType> run;
  run.load(cast.from + (row * cast.k + term) * run.kItemBytes, count);
  const float largest = run.template largest<kTerms>();
  if (count <= 0) return;
  const cubind::fp8::Scale scale = scale_of_cast(largest, kTerms);
  const Words<4> bytes = run.times(scale.inverse);
  unsigned char* to = cast.data + row * cast.k + term;
  if (count >= kCastRun && vector_io::misalignment(to, 16) == 0) {
    *reinterpret_cast<Words<4>*>(to) = bytes;
  } else {
#pragma unroll
    for (int i = 0; i < kCastRun; ++i) {
      if (i < count) to[i] = bytes.word[i / 4] >> 8 * (i % 4);
    }
  }
  if (threadIdx.x % kLanes != 0) return;
  if constexpr (kTerms == kBlock) {
    cast.scales[block] = scale_code(largest, Format::kE4m3);
  } else {
    reinterpret_cast<float*>(cast.scales)[block] = scale.value;
  }
}

template <int kTerms>
__device__ __forceinline__ void cast_rows_of_any_type(const RowCast& cast) {
  if (cast.type == Type::kFp32) return cast_run<kTerms, Type::kFp32>(cast);
  cast.type == Type::kBf16 ? cast_run<kTerms, Type::kBf16>(cast) : cast_run<kTerms, Type::kFp16>(cast);
}

}  // namespace cubind::mxfp8
