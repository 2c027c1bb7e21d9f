// What the plain kernels (mma.sync, sm_80 and later) share: their tiles in shared memory, and a warp's products.
//
// A block takes some heads of one group, 16 to a warp. If a result is too wide for a warp's registers, several warps
// score the same heads, and each keeps a *slice* of the columns.
#pragma once

#include "cubind/ops/attention/gather/row_sums.cuh"
#include "cubind/ops/attention/shared/gathered_rows.cuh"

namespace cubind::attention::gather {

using generated::Tiling;

inline constexpr int kHeads = 16 * Tiling::head_warps;
inline constexpr int kWarps = Tiling::head_warps * Tiling::slices;
inline constexpr int kKeys = Tiling::keys;
inline constexpr int kSlice = Tiling::slice_columns;

__device__ __forceinline__ int warp_head() { return threadIdx.x / 32 % Tiling::head_warps * 16; }
__device__ __forceinline__ int lane_head() { return warp_head() + lane_index() / 4; }
__device__ __forceinline__ int warp_column() { return threadIdx.x / 32 / Tiling::head_warps * kSlice; }

/// The eight spare elements of a row put the eight rows of an ldmatrix in different banks.
template <int kRows, int kWidth>
struct alignas(16) PaddedTile {
  Element rows[kRows][kWidth + 8];

  /// This lane's address for a square of 16 x 16 whose four matrices go down first: mma's `a`, or transposed its `b`.
  __device__ __forceinline__ uint32_t down(int row, int column) const {
    return shared_address(&rows[row + threadIdx.x % 16][column + threadIdx.x / 16 % 2 * 8]);
  }
  /// They go across first: mma's `b`, or transposed its `a`.
  __device__ __forceinline__ uint32_t across(int row, int column) const {
    return shared_address(&rows[row + threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8][column + threadIdx.x / 8 % 2 * 8]);
  }
};

template <int kRows, int kFeatures>
struct VectorTile : PaddedTile<kRows, padded_width(kFeatures)> {
  static constexpr int kWidth = padded_width(kFeatures);

  /// The block starts to copy the rows `row_at(0)` and so on of an array. Padding and rows of -1 become zeros.
  template <class RowAt>
  __device__ __forceinline__ void copy(const void* array, const RowAt& row_at) {
    for (int first = threadIdx.x / 32 * 4; first < kRows; first += 4 * kWarps) {
      const int place = first + lane_index() / 8;
      const int row = row_at(place);
      const Element* from = static_cast<const Element*>(array) + int64_t{max(row, 0)} * kFeatures;
#pragma unroll
      for (int line = 0; line < kWidth; line += 64) {
        const int column = line + threadIdx.x % 8 * 8;
        if (column >= kWidth) continue;
        copy_async_if(row >= 0 && column < kFeatures, shared_address(&this->rows[place][column]), from + column);
      }
    }
  }
};

/// Lane i has the row of key i.
template <bool kWithValues>
struct KeyTiles {
  VectorTile<kKeys, kDim> k;

  __device__ __forceinline__ void copy(const Params& params, int own) {
    k.copy(params.k, [&](int place) { return __shfl_sync(kWholeWarp, own, place); });
  }
  __device__ __forceinline__ const auto& values() const { return k; }
};

template <>
struct KeyTiles<true> : KeyTiles<false> {
  VectorTile<kKeys, kValueDim> v;

  __device__ __forceinline__ void copy(const Params& params, int own) {
    KeyTiles<false>::copy(params, own);
    v.copy(params.v, [&](int place) { return __shfl_sync(kWholeWarp, own, place); });
  }
  __device__ __forceinline__ const auto& values() const { return v; }
};

__device__ __forceinline__ uint32_t present_keys(int own) {
  return __ballot_sync(kWholeWarp, own >= 0 && lane_index() < kKeys);
}

/// The dot product of each of the warp's heads with each key.
template <class Heads, class Keys>
__device__ __forceinline__ void dot_products(float (&dots)[kKeys / 2], const Heads& heads, const Keys& keys) {
  clear(dots);
#pragma unroll
  for (int feature = 0; feature < Heads::kWidth; feature += 16) {
    uint32_t a[4];
    load_matrices(a, heads.down(warp_head(), feature));
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      uint32_t b[4];
      load_matrices(b, keys.across(key, feature));
      mma<Element>(dots + key / 2, a, b[0], b[1]);
      mma<Element>(dots + key / 2 + 4, a, b[2], b[3]);
    }
  }
}

/// Adds the tile's rows, from `first_column` on, with the weights that each sum has for them.
template <int kCount, int kPairs, class Rows>
__device__ __forceinline__ void add_weighted(float (&sums)[kCount], const uint32_t (&weights)[kPairs], const Rows& tile,
                                             int first_column) {
#pragma unroll
  for (int column = 0; column < 2 * kCount; column += 16) {
    // The last slice may reach past the tile. Those sums are never stored.
    const int real = min(first_column + column, Rows::kWidth - 16);
#pragma unroll
    for (int row = 0; row < 4 * kPairs; row += 16) {
      uint32_t b[4];
      load_matrices_transposed(b, tile.down(row, real));
      mma<Element>(sums + column / 2, weights + row / 4, b[0], b[1]);
      mma<Element>(sums + column / 2 + 4, weights + row / 4, b[2], b[3]);
    }
  }
}

}  // namespace cubind::attention::gather
