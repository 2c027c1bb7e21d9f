// Stores a tile of up to 128 rows of one group and 128 columns: as it is, in fp8, and in fp8 transposed.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/device/reduce_scatter.cuh"
#include "cubind/formats/fp8.cuh"
#include "cubind/formats/shared_scale.cuh"
#include "cubind/ops/matmul/grouped/rows/vectors.cuh"

namespace cubind::grouped {

template <packed::Type kType, int kWords>
__device__ __forceinline__ unsigned largest_of_words(const unsigned (&words)[kWords]) {
  unsigned largest = words[0];
#pragma unroll
  for (int i = 1; i < kWords; ++i) largest = packed::larger_magnitude<kType>(largest, words[i]);
  return largest;
}

using TileMaxima = cubind::fp8::TileMaxima<kTileThreads / 32>;

/// The scales of kCount blocks, each of which kLanes lanes share. A lane works out only one of them.
template <packed::Type kType, int kLanes, int kCount>
struct SharedScales {
  using Lanes = device::ReduceScatter<1, kLanes, kCount>;
  cubind::fp8::Scale own;

  /// `maxima` has this lane's largest pair of each block. With `tile`, the whole thread block must call it.
  __device__ __forceinline__ explicit SharedScales(unsigned (&maxima)[kCount], TileMaxima* tile = nullptr) {
    Lanes::reduce(maxima, packed::larger_magnitude<kType>);
    const unsigned word = packed::larger_magnitude<kType>(maxima[0], __byte_perm(maxima[0], 0, 0x1032));
    const float largest = fmaxf(fabsf(packed::element<kType>(&word, 0)), 0.0F);
    own = cubind::fp8::scale_of(tile != nullptr ? tile->share(largest) : largest, {.shows_infinity = true});
  }

  __device__ __forceinline__ float inverse(int block) const {
    const float inverses[] = {own.inverse};
    return kCount == 1 ? own.inverse : Lanes::fetch(inverses, block);
  }
};

/// Of 2 * kWords words.
template <packed::Type kType, int kWords>
__device__ __forceinline__ Words<kWords> encoded(const unsigned* words, float factor) {
  Words<kWords> bytes = {};
#pragma unroll
  for (int word = 0; word < kWords; ++word) {
    float scaled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scaled[i] = packed::element<kType>(words, 4 * word + i) * factor;
    bytes.word[word] = mxfp8::encode_word(scaled, mxfp8::Format::kE4m3);
  }
  return bytes;
}

/// Which tile a thread block has. 16 lanes share a row, and a thread's vectors lie kDown rows apart.
struct TilePlace {
  static constexpr int kDown = kTileThreads / 16;

  RowBlock block;
  int block_number;
  int block_count;
  int first_column;
  int columns;  ///< From the first to the end of the matrix, or of its half.
  bool aligned;

  __device__ __forceinline__ static int left() { return threadIdx.x % 16 * 8; }
  __device__ __forceinline__ static int top() { return threadIdx.x / 16; }
  __device__ __forceinline__ unsigned row(int vector) const { return block.first_row + top() + vector * kDown; }
  __device__ __forceinline__ bool has(int vector) const { return vector * kDown < block.rows - top(); }
  /// Of a vector's eight elements, those inside the group and the matrix. It may exceed 8.
  __device__ __forceinline__ int count(int vector) const { return has(vector) ? columns - left() : 0; }
};

template <packed::Type kType>
class TileStore {
 public:
  /// The tile starts `skipped` columns further right in a matrix of `width`. `stage` has kTileBytes, for transposing.
  __device__ __forceinline__ TileStore(const TilePlace& tile, const Forms& forms, FormFlags wanted, int width,
                                       int skipped, Vector* stage)
      : tile_(tile),
        forms_(forms),
        wanted_(wanted),
        width_(width),
        column_(tile.first_column + skipped),
        stage_(stage) {}

  /// Whole warps call it, with their vectors from `first` on. For a transposed form they must put all, with zeros
  /// outside the group.
  template <int kCount>
  __device__ __forceinline__ void put(unsigned first, const Vector (&vectors)[kCount]) const {
    const unsigned column = column_ + tile_.left();
    unsigned maxima[kCount];
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) {
      unsigned short* to = row_at(forms_.wide + column, tile_.row(first + i), width_);
      if ((wanted_ & kWideForm) != 0) store_vector(to, vectors[i], tile_.count(first + i), tile_.aligned);
      if ((wanted_ & kColumnForm) != 0) staged(first + i, tile_.top(), threadIdx.x % 16) = vectors[i];
      maxima[i] = largest_of_words<kType>(vectors[i].word);
    }
    if ((wanted_ & kRowForm) == 0) return;
    using Scales = SharedScales<kType, 16, kCount>;
    const Scales scales(maxima);
    if (const int own = first + Scales::Lanes::first(); Scales::Lanes::is_owner() && tile_.has(own)) {
      *row_at(forms_.row_scales + column_ / kSide, tile_.row(own), device::ceil_div(width_, kSide)) = scales.own.value;
    }
#pragma unroll
    for (unsigned i = 0; i < kCount; ++i) {
      store_vector(row_at(forms_.row_data + column, tile_.row(first + i), width_),
                   encoded<kType, 2>(vectors[i].word, scales.inverse(i)), tile_.count(first + i), tile_.aligned);
    }
  }

  /// Follows a barrier after the last `put`. Four lanes take a column, with 16 rows each of either half.
  __device__ __forceinline__ void store_transposed() const {
    constexpr int kWarps = kTileThreads / 32;
    constexpr int kChunks = kSide / 8 / kWarps;
    if ((wanted_ & kColumnForm) == 0) return;
    const unsigned lane = threadIdx.x % 32;
    unsigned words[kChunks][16];
    unsigned maxima[kChunks];
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const unsigned from = device::shared_address(&staged(lane % 8 / 2, lane / 8 * 2 + lane % 2, threadIdx.x / 32));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        device::load_matrices_transposed(words[chunk] + 4 * i,
                                         from + (i / 2 * 64 + i % 2 * 8) * 2 * kSide + chunk * kWarps * 16);
      }
      maxima[chunk] = largest_of_words<kType>(words[chunk]);
    }
    using Scales = SharedScales<kType, 4, kChunks>;
    __shared__ TileMaxima of_tile;
    const Scales scales(maxima, (wanted_ & kSharesScales) != 0 ? &of_tile : nullptr);
    const int left = threadIdx.x / 4;
    if (const int own = left + Scales::Lanes::first() * kWarps * 8; Scales::Lanes::is_owner() && own < tile_.columns) {
      *row_at(forms_.column_scales + column_ + own, tile_.block_number, width_) = scales.own.value;
    }
    auto* corner = reinterpret_cast<Vector*>(forms_.column_data) + (tile_.block_number * (kSide / 16) + lane % 4);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      const float inverse = scales.inverse(chunk);
      const int own = left + chunk * kWarps * 8;
      if (own >= tile_.columns) continue;
      Vector* to = row_at(corner, column_ + own, tile_.block_count * (kSide / 16));
      to[0] = encoded<kType, 4>(words[chunk], inverse);
      to[4] = encoded<kType, 4>(words[chunk] + 8, inverse);
    }
  }

 private:
  /// In the row 16 * `band` + `row`. The swizzle spreads the rows that `store_transposed` loads together over the
  /// banks.
  __device__ __forceinline__ Vector& staged(unsigned band, unsigned row, unsigned chunk) const {
    return stage_[(16 * band + row) * (kSide / 8) + (chunk ^ row % 2 ^ band % 4 * 2)];
  }

  const TilePlace& tile_;
  const Forms& forms_;
  FormFlags wanted_;
  unsigned width_;
  unsigned column_;
  Vector* stage_;
};

}  // namespace cubind::grouped
