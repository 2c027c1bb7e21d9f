// Stores a tile of up to 128 rows of one group and 128 columns: as it is, in fp8, and in fp8 transposed.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/formats/blockwise.cuh"
#include "cubind/formats/fp8.cuh"
#include "cubind/ops/matmul/grouped/rows/vectors.cuh"

namespace cubind::grouped {

/// Over the vectors, and over each run of kLanes lanes.
template <packed::Type kType, int kLanes, int kWords>
__device__ __forceinline__ cubind::fp8::Scale scale_of_lanes(const unsigned (&words)[kWords]) {
  unsigned largest = words[0];
#pragma unroll
  for (int i = 1; i < kWords; ++i) largest = packed::larger_magnitude<kType>(largest, words[i]);
#pragma unroll
  for (int lanes = 1; lanes < kLanes; lanes *= 2) {
    largest = packed::larger_magnitude<kType>(largest, __shfl_xor_sync(device::kWholeWarp, largest, lanes));
  }
  largest = packed::larger_magnitude<kType>(largest, __byte_perm(largest, 0, 0x1032));
  return cubind::fp8::scale_of(fmaxf(fabsf(packed::element<kType>(&largest, 0)), 0.0F), {.shows_infinity = true});
}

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

/// Which tile a thread block has. 16 lanes share a row.
struct TilePlace {
  RowBlock block;
  int block_number;
  int block_count;
  int first_column;
  int columns;  ///< From the first to the end of the matrix, or of its half.
  bool aligned;

  __device__ __forceinline__ static int left() { return threadIdx.x % 16 * 8; }
  /// Of the thread's eight elements of a row of the tile, those inside the group and the matrix. It may exceed 8.
  __device__ __forceinline__ int count(int row) const { return row < block.rows ? columns - left() : 0; }
};

template <packed::Type kType>
class TileStore {
 public:
  /// The tile starts `skipped` columns further right in a matrix of `width`. `stage` has kTileBytes, for transposing.
  __device__ __forceinline__ TileStore(const TilePlace& tile, const Forms& forms, int width, int skipped, Vector* stage)
      : tile_(tile), forms_(forms), width_(width), column_(tile.first_column + skipped), stage_(stage) {}

  /// Whole warps call it. For a transposed form, every row of the tile must be put, with zeros outside the group.
  __device__ __forceinline__ void put(int row, const Vector& vector) const {
    const long long line = tile_.block.first_row + row;
    const long long at = line * width_ + column_ + tile_.left();
    if (forms_.wide != nullptr) store_vector(forms_.wide + at, vector, tile_.count(row), tile_.aligned);
    if (forms_.column_data != nullptr) stage_[place_in_stage(row, threadIdx.x % 16)] = vector;
    if (forms_.row_data == nullptr) return;
    const cubind::fp8::Scale scale = scale_of_lanes<kType, 16>(vector.word);
    store_vector(forms_.row_data + at, encoded<kType, 2>(vector.word, scale.inverse), tile_.count(row), tile_.aligned);
    if (tile_.left() == 0 && row < tile_.block.rows) {
      forms_.row_scales[line * device::ceil_div(width_, kSide) + column_ / kSide] = scale.value;
    }
  }

  /// Follows a barrier after the last `put`. Four lanes take a column, with 16 rows each of either half.
  __device__ __forceinline__ void store_transposed() const {
    if (forms_.column_data == nullptr) return;
    const int lane = device::lane_index();
    const int first_row = lane % 8 / 2 * 16 + lane / 8 * 2 + lane % 2;
#pragma unroll 1
    for (int chunk = threadIdx.x / 32; chunk < kSide / 8; chunk += kTileThreads / 32) {
      unsigned words[16];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Vector* from = stage_ + place_in_stage(first_row + i / 2 * 64 + i % 2 * 8, chunk);
        device::load_matrices_transposed(words + 4 * i, device::shared_address(from));
      }
      const cubind::fp8::Scale scale = scale_of_lanes<kType, 4>(words);
      const int own = 8 * chunk + lane / 4;
      if (own >= tile_.columns) continue;
      const long long column = column_ + own;
      auto* to = reinterpret_cast<Vector*>(forms_.column_data + (column * tile_.block_count + tile_.block_number) * kSide);
      to[lane % 4] = encoded<kType, 4>(words, scale.inverse);
      to[lane % 4 + 4] = encoded<kType, 4>(words + 8, scale.inverse);
      if (lane % 4 == 0) forms_.column_scales[static_cast<long long>(tile_.block_number) * width_ + column] = scale.value;
    }
  }

 private:
  /// The swizzle spreads the eight rows of each matrix that `store_transposed` loads over the banks.
  __device__ __forceinline__ static int place_in_stage(int row, int chunk) {
    return row * (kSide / 8) + (chunk ^ (row / 16 % 4 * 2 + row % 2));
  }

  const TilePlace& tile_;
  const Forms& forms_;
  int width_;
  int column_;
  Vector* stage_;
};

}  // namespace cubind::grouped
