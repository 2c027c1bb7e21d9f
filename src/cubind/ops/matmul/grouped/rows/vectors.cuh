// Runs of eight 16-bit elements in rows of any width, and floats whose type is known only at run time.
#pragma once

#include "cubind/device/packed.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/ops/matmul/grouped/rows/params.cuh"

namespace cubind::grouped {

using vector_io::Words;
using Vector = Words<4>;

/// It takes one instruction. A row has fewer than 2^32 bytes.
template <class Element>
__device__ __forceinline__ Element* row_at(Element* first, unsigned row, unsigned width) {
  return reinterpret_cast<Element*>(reinterpret_cast<unsigned long long>(first) +
                                    static_cast<unsigned long long>(row) * (width * unsigned{sizeof(Element)}));
}

/// Of the eight elements, only the first `count` are read. The others are zero.
template <vector_io::LoadHint kHint = vector_io::LoadHint::kSkipL1>
__device__ __forceinline__ Vector load_vector(const unsigned short* from, int count, bool aligned) {
  Vector vector = {};
  if (aligned) {
    if (count > 0) vector = vector_io::load<4, kHint>(from);
  } else {
    vector = vector_io::load_bytes<4>(reinterpret_cast<const unsigned char*>(from), 2 * min(count, 8));
  }
  return vector;
}

template <int kWords>
__device__ __noinline__ void store_bytes(unsigned char* to, Words<kWords> words, int size_bytes) {
#pragma unroll
  for (int i = 0; i < 4 * kWords; ++i) {
    if (i < size_bytes) to[i] = words.word[i / 4] >> 8 * (i % 4);
  }
}

/// The first `count` of eight elements.
template <int kWords>
__device__ __forceinline__ void store_vector(void* to, Words<kWords> words, int count, bool aligned) {
  if (!aligned) return store_bytes(static_cast<unsigned char*>(to), words, min(count, 8) * kWords / 2);
  if (count > 0) *static_cast<Words<kWords>*>(to) = words;
}

template <packed::Type kType>
__device__ __forceinline__ Vector rounded(const float (&values)[8]) {
  Vector vector;
#pragma unroll
  for (int word = 0; word < 4; ++word) vector.word[word] = packed::pack<kType>(values + 2 * word);
  return vector;
}

__device__ __forceinline__ float float_at(Floats floats, int at) {
  if (floats.type == packed::Type::kFp32) return static_cast<const float*>(floats.data)[at];
  const unsigned bits = static_cast<const unsigned short*>(floats.data)[at];
  return floats.type == packed::Type::kBf16 ? packed::element<packed::Type::kBf16>(&bits, 0)
                                            : packed::element<packed::Type::kFp16>(&bits, 0);
}

__device__ __forceinline__ void store_float(Floats floats, int at, float value) {
  if (floats.type == packed::Type::kFp32) packed::store<packed::Type::kFp32>(floats.data, at, value);
  if (floats.type == packed::Type::kBf16) packed::store<packed::Type::kBf16>(floats.data, at, value);
  if (floats.type == packed::Type::kFp16) packed::store<packed::Type::kFp16>(floats.data, at, value);
}

}  // namespace cubind::grouped
