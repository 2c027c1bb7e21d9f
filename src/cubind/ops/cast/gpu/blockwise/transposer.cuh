// Turns a square tile of bytes in shared memory, so that its columns are stored as rows.
#pragma once

#include "cubind/ops/cast/gpu/tile.cuh"

namespace cubind::mxfp8 {

template <class Tile>
struct alignas(16) Transposer {
  static constexpr int kSide = cubind::fp8::kBlock;

  Byte bytes[kSide * kSide];

  /// Four rows of a column: those of the thread's vectors from `first`, at the place `at`.
  __device__ __forceinline__ void put(const Tile& tile, int first, int at, unsigned word) {
    *reinterpret_cast<unsigned*>(bytes + offset(tile.left + at, tile.row(first))) = word;
  }

  /// After a barrier. `data` is the whole batch. With `pads`, its rows are rounded up to 16 bytes.
  __device__ __forceinline__ void flush(const Tile& tile, Byte* data, bool pads = false) const {
    const Index length = pads ? (tile.m + 15) & ~15 : tile.m;
    Byte* corner = data + (tile.matrix * tile.n + tile.first_column) * length + tile.first_row;
    if constexpr (Tile::kTransposedAligned) {
      const int start = threadIdx.x % 8 * 16;
#pragma unroll
      for (int first = 0; first < kSide; first += Tile::kThreads / 8) {
        const int line = first + threadIdx.x / 8;
        if (line >= tile.columns || start >= tile.rows) break;
        const Words<4> vector = *reinterpret_cast<const Words<4>*>(bytes + offset(line, start));
        vector_io::store<Tile::kStoreHint>(corner + line * length + start, vector);
      }
    } else {
      const auto place_of = [&](int line, int place) { return bytes + offset(line, place % kSide); };
      vector_io::store_rows<Tile::kThreads, kSide, kSide, Tile::kStoreHint>(place_of, corner, length, tile.columns,
                                                                            pads ? (tile.rows + 15) & ~15 : tile.rows);
    }
  }

 private:
  /// The lanes of a warp put the same place of different lines, so those are swizzled.
  __device__ __forceinline__ static unsigned offset(unsigned line, unsigned place) {
    return line * kSide + (place ^ line / Tile::kVector % 8 * 16);
  }
};

}  // namespace cubind::mxfp8
