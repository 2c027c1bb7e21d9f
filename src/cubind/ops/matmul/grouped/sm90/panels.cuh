// How an epilogue turns a warp's 16 rows of sums into vectors of rows. H is in the order of the pairs, which no tensor
// map can reach.
#pragma once

#include "cubind/ops/matmul/grouped/rows/vectors.cuh"
#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"

namespace cubind::grouped {

/// It lies in shared memory, and takes the sums in rounds of two panels: 64 columns of both u and w, or 128 of D.
class Panels {
 public:
  using Words = unsigned[32];

  /// Of the warp, in its fragment.
  __device__ __forceinline__ static int first_row() { return threadIdx.x / 32 % 4 * 16; }

  template <packed::Type kType, bool kGated, int kCount>
  __device__ __forceinline__ static void pack_round(Words& words, const float (&sums)[kCount], int round) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      words[i] =
          packed::pack<kType>(sums + (kGated ? i / 16 * kCount / 2 + round * 32 + i % 16 * 2 : round * 64 + 2 * i));
    }
  }

  __device__ __forceinline__ void put(const Words& words) {
    __syncwarp();
    device::store_fragment(own(), 0, 0, words);
    __syncwarp();
  }

  /// `row` counts from the warp's first.
  __device__ __forceinline__ Vector& vector(int panel, unsigned row, unsigned chunk = threadIdx.x % 8) {
    return reinterpret_cast<Vector*>(own().at(panel, first_row() + row))[chunk ^ row % 8];
  }

 private:
  using Tile = device::Tile<device::Bf16, device::kFragmentRows, 2 * device::kPanelColumns>;

  __device__ __forceinline__ Tile& own() { return tiles_[threadIdx.x / device::kWarpgroupThreads % 2]; }

  Tile tiles_[2];
};

__device__ __forceinline__ void keep_hidden(const TileParams& params, int pair, int column, const Vector& u,
                                            const Vector& w) {
  if (params.kept == nullptr) return;
  unsigned short* to = row_at(params.kept + column, pair, 2 * params.width);
  vector_io::store<vector_io::StoreHint::kEvictFirst>(to, u);
  vector_io::store<vector_io::StoreHint::kEvictFirst>(to + params.width, w);
}

}  // namespace cubind::grouped
