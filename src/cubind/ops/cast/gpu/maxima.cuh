// What the quantizers of both formats do with a thread's vectors: find their largest magnitudes, and encode them.
#pragma once

#include "cubind/device/reduce_scatter.cuh"
#include "cubind/formats/fp8.cuh"
#include "cubind/ops/cast/gpu/tile.cuh"

namespace cubind::mxfp8 {

/// Of values of kType, which a prologue may have made wider than the tile's own. Words hold magnitudes with any sign.
template <class Tile, packed::Type kType>
struct Maxima {
  static constexpr int kThreadRows = Tile::kThreadRows;
  static constexpr int kInputWords = Tile::kVector / packed::kPerWord<kType>;
  using Vector = Words<kInputWords>;
  using Vectors = Vector[kThreadRows];

  __device__ __forceinline__ static unsigned merge(unsigned left, unsigned right) {
    return packed::larger_magnitude<kType>(left, right);
  }

  /// Over the lanes whose numbers differ in the bits from `first` up to below `end`.
  __device__ __forceinline__ static unsigned merge_lanes(unsigned word, int first, int end) {
#pragma unroll
    for (int bit = first; bit < end; bit *= 2) word = merge(word, __shfl_xor_sync(~0U, word, bit));
    return word;
  }

  __device__ __forceinline__ static unsigned merge_words(const Vector& vector) {
    unsigned word = vector.word[0];
#pragma unroll
    for (int i = 1; i < kInputWords; ++i) word = merge(word, vector.word[i]);
    return word;
  }

  __device__ __forceinline__ static float largest_in(unsigned word) {
    if constexpr (kType != packed::Type::kFp32) word = merge(word, __byte_perm(word, 0, 0x1032));
    return fabsf(packed::element<kType>(&word, 0));
  }

  /// A source that computes its vectors is told that it will be asked for each once more.
  __device__ __forceinline__ static Vector preview(Vectors& x, int vector) { return x[vector]; }
  template <class Source>
  __device__ __forceinline__ static Vector preview(Source& x, int vector) {
    return x.preview(vector);
  }

  /// The largest magnitude that this thread has of each column, with any sign.
  template <class Source>
  __device__ __forceinline__ static Vector largest_down(Source& x) {
    Vector maxima = preview(x, 0);
#pragma unroll
    for (int i = 1; i < kThreadRows; ++i) {
      const Vector vector = preview(x, i);
#pragma unroll
      for (int word = 0; word < kInputWords; ++word) maxima.word[word] = merge(maxima.word[word], vector.word[word]);
    }
    return maxima;
  }
};

/// `factor` takes a place in the vector.
template <packed::Type kType, int kInputWords, class Factor>
__device__ __forceinline__ auto encoded(const Words<kInputWords>& vector, Format format, Factor factor) {
  constexpr int kWords = kInputWords * packed::kPerWord<kType> / 4;
  Words<kWords> bytes;
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    float scaled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scaled[i] = packed::element<kType>(vector.word, 4 * word + i) * factor(4 * word + i);
    bytes.word[word] = encode_word(scaled, format);
  }
  return bytes;
}

}  // namespace cubind::mxfp8
