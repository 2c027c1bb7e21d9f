// Turns a square tile of bytes in shared memory, so that its columns are stored as rows.
#pragma once

#include "cubind/ops/cast/gpu/tile.cuh"

namespace cubind::mxfp8 {

template <class Tile>
struct alignas(16) Transposer {
  static constexpr int kSide = cubind::fp8::kBlock;
  /// A thread's bytes of one column.
  using Run = Words<Tile::kThreadRows / 4>;

  Byte bytes[kSide * kSide + 16];

  /// `at` is a place in the thread's vectors.
  __device__ __forceinline__ void put(const Tile& tile, int at, Run run) {
    *reinterpret_cast<Run*>(bytes + offset(tile.left + at, tile.top)) = run;
    if (!Tile::kTransposedAligned && threadIdx.x == 0 && at == 0) device::allow_garbage<16>(bytes + kSide * kSide);
  }

  /// After a barrier. `data` is the whole batch.
  __device__ __forceinline__ void flush(const Tile& tile, Byte* data) const {
    Byte* corner = data + (tile.matrix * tile.n + tile.first_column) * tile.m + tile.first_row;
    if constexpr (Tile::kTransposedAligned) {
      const int start = threadIdx.x % 8 * 16;
#pragma unroll
      for (int first = 0; first < kSide; first += Tile::kThreads / 8) {
        const int line = first + threadIdx.x / 8;
        if (line >= tile.columns || start >= tile.rows) break;
        const Words<4> vector = *reinterpret_cast<const Words<4>*>(bytes + offset(line, start));
        vector_io::store<Tile::kStoreHint>(corner + line * tile.m + start, vector);
      }
    } else {
      vector_io::store_rows<Tile::kThreads, kSide, kSide, Tile::kStoreHint>(bytes, corner, tile.m, tile.columns,
                                                                            tile.rows);
    }
  }

 private:
  /// The lanes of a warp put the same place of different lines, so those are swizzled.
  __device__ __forceinline__ static unsigned offset(unsigned line, unsigned place) {
    return line * kSide + (Tile::kTransposedAligned ? place ^ line / Tile::kVector % 8 * 16 : place);
  }
};

}  // namespace cubind::mxfp8
