// How a thread block of the cast kernels finds its tile of the matrix, loads it into registers and stores it.
#pragma once

#include "cubind/device/garbage.cuh"
#include "cubind/device/packed.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/ops/cast/gpu/groups.cuh"

namespace cubind::mxfp8 {

using vector_io::Words;

/// A thread holds kThreadRows vectors, one above the other. A vector is 16 bytes of the wide type.
template <packed::Type kWideType, Tiling kTiling>
struct Tile {
  static constexpr packed::Type kWide = kWideType;
  static constexpr int kVector = 4 * packed::kPerWord<kWide>;
  static constexpr int kThreadRows = kTiling.thread_rows;
  static constexpr int kLanesAcross = kTiling.lanes_across;
  static constexpr int kLanesDown = 32 / kLanesAcross;
  static constexpr bool kSquare = kTiling.square;
  static constexpr int kRowStep = kSquare ? 1 : kLanesDown;  ///< From one of a thread's vectors to the next.
  static constexpr int kWarpRows = kLanesDown * kThreadRows;
  static constexpr int kRows = kWarpRows * kTiling.warps_down;
  static constexpr int kColumns = kVector * kLanesAcross * kTiling.warps_across;
  static constexpr int kThreads = 32 * kTiling.warps_across * kTiling.warps_down;
  static constexpr int kTiles = kTiling.tiles;
  static constexpr int kBlockColumns = kTiles * kColumns;  ///< Of all the thread block's tiles.
  static constexpr bool kAligned = kTiling.aligned;
  static constexpr bool kTransposedAligned = kTiling.transposed_aligned;
  static constexpr bool kStaged = kTiling.staged;
  static constexpr vector_io::StoreHint kStoreHint{kTiling.store_hint};
  static constexpr bool kWhole = kTiling.width > 0;
  static constexpr bool kFull = kTiling.full;
  static_assert(kTiling.aligned || kStaged, "only staged stores can write unaligned rows");
  static_assert(kLanesAcross * kVector >= kBlock && kWarpRows <= kBlock, "a warp holds whole rowwise blocks");

  /// Shared memory for a result with kWords to a vector, on its way to unaligned rows.
  template <int kWords>
  struct alignas(16) Stage {
    Byte bytes[(kStaged ? kThreads * kThreadRows * 4 * kWords : 0) + 16];
  };

  Index matrix;
  Index first_row;
  Index first_column;
  Index start;  ///< In elements.
  Index m;
  Index n;
  Index size;
  int rows;  ///< Those inside the matrix: none, in a tile that only pads the scales.
  int columns;
  int top;            ///< The row of this thread's first vector, in the tile.
  int left;           ///< And its first column.
  Index first_block;  ///< Its first row of colwise scales.
  unsigned strip;     ///< Among those of the whole batch.
  /// The rows and columns whose scales it writes, if the padded matrix has them.
  int owned_rows = kRows;
  int owned_columns = kColumns;
  bool on_grid = true;  ///< Its corner is a multiple of its size.

  __device__ __forceinline__ explicit Tile(const Matrices& matrices)
      : m(matrices.m), n(kWhole ? kTiling.width : matrices.n), size(matrices.size) {
    const unsigned across = kWhole ? kTiling.width / kBlockColumns : matrices.tiles_across.value;
    strip = kWhole ? blockIdx.x / across : matrices.tiles_across.quotient(blockIdx.x);
    const unsigned entry = matrices.tiles_down.quotient(strip);
    matrix = entry;
    first_row = Index{strip - entry * matrices.tiles_down.value} * kRows;
    first_column = Index{blockIdx.x - strip * across} * kBlockColumns;
    first_block = first_row >> (kSquare ? 7 : 5);
    start = (matrix * matrices.m + first_row) * n + first_column;
    rows = kFull ? kRows : within(matrices.m - first_row, kRows);
    columns = kWhole ? kColumns : within(n - first_column, kColumns);
    const unsigned warp = threadIdx.x / 32;
    const unsigned lane = threadIdx.x % 32;
    const unsigned warps_above = kTiling.warps_down > 1 ? warp / kTiling.warps_across : 0;
    top = warps_above * kWarpRows + lane / kLanesAcross * (kSquare ? kThreadRows : 1);
    left = ((warp - warps_above * kTiling.warps_across) * kLanesAcross + lane % kLanesAcross) * kVector;
  }

  /// With groups, a strip of tiles is 32 rows of one group.
  __device__ __forceinline__ Tile(const Matrices& matrices, const Groups& groups, bool grouped) : Tile(matrices) {
    if (kRows != kBlock || !grouped) return;
    const Strip found = find_strip(groups, matrix, matrices.m, matrices.tiles_down.value, first_block);
    first_row = found.first_row;
    start = (matrix * matrices.m + first_row) * n + first_column;
    rows = found.rows;
    if (rows > 0) owned_rows = rows;
    on_grid = false;
  }

  /// The same tile in the left or the right half of a matrix that is twice as wide.
  __device__ __forceinline__ Tile in_half(int half) const {
    Tile moved = *this;
    moved.n = 2 * n;
    moved.size = 2 * size;
    moved.start = 2 * start - first_column + half * n;
    moved.first_column += half * n;
    if (half == 0) moved.owned_columns = columns;
    if (half == 1) moved.on_grid = false;
    return moved;
  }

  /// Another of the thread block's tiles.
  __device__ __forceinline__ Tile to_right(int tiles) const {
    Tile moved = *this;
    moved.first_column += tiles * kColumns;
    moved.start += tiles * kColumns;
    if (!kWhole && kTiles > 1) moved.columns = within(n - moved.first_column, kColumns);
    return moved;
  }

  /// The columns inside the matrix, of this tile and those to its right. It must be the thread block's first.
  __device__ __forceinline__ int block_columns() const {
    return kWhole || kTiles == 1 ? kTiles * columns : within(n - first_column, kBlockColumns);
  }

  __device__ __forceinline__ static int within(Index count, int limit) { return max(0LL, min(count, Index{limit})); }
  __device__ __forceinline__ int row(int vector) const { return top + vector * kRowStep; }
  __device__ __forceinline__ bool holds_columns() const { return kWhole || left < columns; }
  __device__ __forceinline__ bool holds(int vector) const {
    return kFull || vector * kRowStep < (holds_columns() ? rows - top : 0);
  }

  /// Where the scales of the tile's corner are.
  __device__ __forceinline__ Byte* scales_of(const Quantized& side, bool colwise, bool swizzled) const {
    return side.scales + matrix * side.grid.lines * side.grid.blocks +
           scale_offset(side.grid, first_line(colwise), first_block_of(colwise), colwise, swizzled);
  }
  __device__ __forceinline__ Index first_line(bool colwise) const { return colwise ? first_column : first_row; }
  __device__ __forceinline__ Index first_block_of(bool colwise) const {
    return colwise ? first_block : first_column >> 5;
  }

  /// From there to a scale of the tile.
  __device__ __forceinline__ Index scale_distance(ScaleGrid grid, int line, int block, bool colwise,
                                                  bool swizzled) const {
    if (on_grid || !swizzled) return scale_offset(grid, line, block, colwise, swizzled);
    const int corner_line = first_line(colwise) % kPaddedSide;
    const int corner_block = first_block_of(colwise) % 4;
    return scale_offset(grid, corner_line + line, corner_block + block, colwise, true) -
           scale_offset(grid, corner_line, corner_block, colwise, true);
  }

  /// What lies outside the matrix is zero.
  template <int kWords>
  __device__ __forceinline__ void load(const Byte* buffer, Words<kWords> (&vectors)[kThreadRows]) const {
    constexpr int kItemBytes = 4 * kWords / kVector;
    const Byte* from = first_vector(buffer, kItemBytes);
    const Index step_bytes = n * (kRowStep * kItemBytes);
    if constexpr (kTiling.aligned) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i, from += step_bytes) {
        vectors[i] = {};
        if (holds(i)) vectors[i] = vector_io::load<kWords, vector_io::LoadHint{kTiling.load_hint}>(from);
      }
    } else {
      load_unaligned(from, step_bytes, vectors);
    }
  }

  /// The lanes of a warp issue bulk copies one after another, so the rows are spread over the warps.
  __device__ __forceinline__ static int bulk_copy_row() {
    return threadIdx.x % 32 * (kThreads / 32) + threadIdx.x / 32;
  }

  /// Asks L2 for the tiles that lie `rows_ahead` further down, so that memory stays busy while these compute.
  __device__ __forceinline__ void prefetch(const Byte* buffer, Index rows_ahead) const {
    constexpr int kItemBytes = 16 / kVector;
    if constexpr (kTiling.aligned && kTiling.prefetches) {
      const int line = bulk_copy_row();
      const Index at = start + (rows_ahead + line) * n;
      if (line < rows && columns > 0 && at < size) {
        vector_io::prefetch(buffer + at * kItemBytes, block_columns() * kItemBytes);
      }
    }
  }

  /// With staged stores, `flush` must follow, after a barrier.
  template <int kWords>
  __device__ __forceinline__ void store(Byte* buffer, Stage<kWords>& stage, int vector, Words<kWords> words) const {
    constexpr int kItemBytes = 4 * kWords / kVector;
    if constexpr (kStaged) {
      *reinterpret_cast<Words<kWords>*>(stage.bytes + (row(vector) * kColumns + left) * kItemBytes) = words;
      if (threadIdx.x == 0 && vector == 0) device::allow_garbage<16>(stage.bytes + sizeof(stage) - 16);
    } else {
      Byte* to = first_vector(buffer, kItemBytes) + n * (vector * kRowStep * kItemBytes);
      if (holds(vector)) vector_io::store<kStoreHint>(to, words);
    }
  }

  template <int kWords>
  __device__ __forceinline__ void flush(Byte* buffer, const Stage<kWords>& stage) const {
    constexpr int kItemBytes = 4 * kWords / kVector;
    if constexpr (kStaged) {
      const auto place_of = [&](int row, int at) { return stage.bytes + row * kColumns * kItemBytes + at; };
      vector_io::store_rows<kThreads, kRows, kColumns * kItemBytes, kStoreHint>(
          place_of, buffer + start * kItemBytes, n * kItemBytes, rows, columns * kItemBytes);
    }
  }

 private:
  template <class Pointer>
  __device__ __forceinline__ Pointer first_vector(Pointer buffer, int item_bytes) const {
    // A 32-bit offset holds one register fewer.
    const Index offset_bytes = kWhole ? unsigned(top * int(n) + left) * item_bytes : (top * n + left) * item_bytes;
    Pointer address = buffer + start * item_bytes + offset_bytes;
    // Hides the sum, or the compiler would make it anew for each vector instead of using a constant offset.
    if constexpr (kWhole) asm("" : "+l"(address));
    return address;
  }

  /// Cuts each vector out of the two aligned ones around it; L1 serves the overlap.
  template <int kWords>
  __device__ __forceinline__ void load_unaligned(const Byte* from, Index step_bytes,
                                                 Words<kWords> (&vectors)[kThreadRows]) const {
    constexpr int kBytes = 4 * kWords;
    constexpr int kItemBytes = kBytes / kVector;
    const int size_bytes = (columns - left) * kItemBytes;
    const bool leaves_buffer = start < kVector || start + (rows - 1) * n + columns + 2 * kVector > size;
    if (leaves_buffer) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        vectors[i] = vector_io::load_bytes<kWords>(from + i * step_bytes, holds(i) ? size_bytes : 0);
      }
    } else {
      Words<kWords> next[kThreadRows];
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        const Byte* low = from + i * step_bytes - vector_io::misalignment(from + i * step_bytes, kBytes);
        vectors[i] = next[i] = {};
        if (holds(i)) vectors[i] = vector_io::load<kWords>(low);
        if (holds(i)) next[i] = vector_io::load<kWords>(low + kBytes);
      }
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) {
        vectors[i] = vector_io::straddle(vectors[i], next[i], vector_io::misalignment(from + i * step_bytes, kBytes));
      }
    }
    if (size_bytes >= kBytes) return;
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      const unsigned mask = __funnelshift_lc(~0U, 0, 8 * max(0, size_bytes - 4 * word));
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) vectors[i].word[word] &= mask;
    }
  }
};

}  // namespace cubind::mxfp8
