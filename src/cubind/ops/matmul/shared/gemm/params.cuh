// The shapes and parameters of Hopper's main loop of products, for the host and the device alike.
#pragma once

#include "cubind/ops/matmul/shared/params.cuh"

namespace cubind::gemm {

using mxfp8::BatchMap;
using mxfp8::Index;

/// A tile of the result has this many rows, and a step of the loop takes this many bytes of each of its lines.
inline constexpr int kTileRows = 128;
inline constexpr int kStepBytes = 128;
/// The terms of fp8 that share a scale, which are those of one step.
inline constexpr int kBlockTerms = mxfp8::kWideBlock;

/// The warp that loads by TMA, the scheduler's warp and the copiers make one warpgroup. Two more sum.
inline constexpr int kCopierThreads = 64;
inline constexpr int kMathWarps = 8;
inline constexpr int kBlockThreads = 384;

/// The loop's barriers and its queue of tiles, rounded up to the alignment of the stages.
inline constexpr int kControlBytes = 1024;
/// A piece of a result on its way out has 128 bytes of each row of a tile.
inline constexpr int kPieceRowBytes = 128;

/// What the groups cut: nothing, in a batch of products; the rows of a and c; or the terms of both operands.
enum class Grouping : unsigned char { kNone, kRows, kTerms };

struct ScaleParams {
  const float* data;  ///< Fewer than 2^31.
  BatchMap batch;
  int matrix_stride;
  int line_stride;
  int block_stride;
  int line_shift;  ///< 7 if 128 lines share their scales, and else 0.
};

struct OperandParams {
  ScaleParams scales;
  BatchMap batch;
  int lines;
};

struct Params {
  OperandParams a;
  OperandParams b;
  const int* starts;        ///< [entries + 1]: where each group starts, and where the last one ends.
  const int* block_starts;  ///< The same in blocks, for groups of terms in fp8.
  const int* a_rows;        ///< If not null, the line of a's scales for each row.
  int k;
  int entries;  ///< Of the batch, or the groups.
  int band;     ///< Clusters go down bands of this many of their tiles, so that they share their operands in L2.
  bool clears_leftover;
};

/// Dense matrices that an epilogue writes.
struct Result {
  device::TensorMap map;  ///< Only if their rows are multiples of 16 bytes.
  void* data;
  int rows;
  int columns;
};

/// For the kernel that copies rows of any alignment to aligned ones.
struct PaddingParams {
  const unsigned char* from;
  unsigned char* to;
  Index rows;
  Index row_bytes;
};
inline constexpr int kPaddingThreads = 256;
/// The kernel that transposes scales takes squares of this side.
inline constexpr int kTransposedSide = 32;

}  // namespace cubind::gemm
