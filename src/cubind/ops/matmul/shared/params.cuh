// How the products find their operands, on the host and the device alike.
#pragma once

#include "cubind/formats/blockwise.cuh"
#include "cubind/formats/scale_layout.cuh"

namespace cubind::mxfp8 {

/// With a code in this range, each finite element of either format times its scale is 0 or a normal bf16.
inline constexpr int kLowestCode = 17;
inline constexpr int kHighestCode = 239;

/// Which of a buffer's matrices serves an entry of the batch. The buffer has at most two runs of batch dimensions, and
/// is broadcast along the others.
struct BatchMap {
  struct Run {
    unsigned repeats;
    unsigned count;
  } outer, inner;

  [[nodiscard]] CUBIND_HOST_DEVICE Index matrix(unsigned entry) const {
    return Index{entry / outer.repeats % outer.count} * inner.count + entry / inner.repeats % inner.count;
  }
};

/// What shares a scale: 32 terms of a line, an E8M0 code; or 128 terms of a line or of 128 lines, a float.
/// kRowsByBlock is kRows stored as [blocks, lines], which only the portable grouped products take.
enum class Scaling : unsigned char { kMx, kRows, kTiles, kRowsByBlock };
inline constexpr int kWideBlock = 128;

/// One side of a product: `lines` by k, or k by `lines` if colwise.
struct FactorParams {
  const unsigned char* data;
  const unsigned char* scales;  ///< Null if the data is bf16.
  ScaleGrid grid;
  BatchMap data_batch;
  BatchMap scales_batch;
  int lines;
  bool colwise;
  Format format;
  bool swizzled;
  Scaling scaling;

  /// The elements from one row in memory to the next.
  [[nodiscard]] CUBIND_HOST_DEVICE int row_length(int k) const { return colwise ? lines : k; }
  /// Where the data of a batch entry starts, in elements.
  [[nodiscard]] CUBIND_HOST_DEVICE Index data_start(unsigned entry, int k) const {
    return data_batch.matrix(entry) * lines * k;
  }
  [[nodiscard]] CUBIND_HOST_DEVICE const unsigned char* scales_of(unsigned entry) const {
    return scales + scales_batch.matrix(entry) * grid.lines * grid.blocks;
  }
  [[nodiscard]] CUBIND_HOST_DEVICE Index code_offset(Index line, Index block) const {
    return scale_offset(grid, line, block, colwise, swizzled);
  }
  /// The scales of a line's blocks, unless they are MXFP8's.
  [[nodiscard]] CUBIND_HOST_DEVICE const float* float_scales(unsigned entry, Index line) const {
    const Index row = scaling == Scaling::kTiles ? line / kWideBlock : line;
    return reinterpret_cast<const float*>(scales) + (scales_batch.matrix(entry) * grid.lines + row) * grid.blocks;
  }
};

struct ProductParams {
  FactorParams a;
  FactorParams b;
  int k;
};

/// For the portable kernels.
struct MatmulParams {
  ProductParams product;
  void* c;
  packed::Type type;
};

/// A wide operand that the product casts itself, and the buffers for its plain data and scales.
struct RowCast {
  const unsigned char* from;
  unsigned char* data;
  unsigned char* scales;
  Index rows;
  int k;
  packed::Type type;
};
/// A thread casts a run of this many elements.
inline constexpr int kCastRun = 16;
inline constexpr int kCastThreads = 256;

/// As each format's `linear` casts: blockwise fp8 turns infinity into NaN.
CUBIND_HOST_DEVICE cubind::fp8::Scale scale_of_cast(float largest, int block_terms) {
  return cubind::fp8::scale_of(largest, {.shows_infinity = block_terms == kWideBlock});
}

namespace portable {
/// A thread block sums a square of the result, kTileDepth steps of k at a time.
inline constexpr int kTileSide = 128;
inline constexpr int kTileDepth = 64;
inline constexpr int kThreads = 256;
inline constexpr int kSmemBytes = 68 * 1024;
}  // namespace portable

}  // namespace cubind::mxfp8
