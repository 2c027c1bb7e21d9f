// The shapes and parameters of Hopper's product kernels, for the host and the device alike.
#pragma once

#include "cubind/ops/matmul/shared/params.cuh"

namespace cubind::mxfp8::sm90 {

/// The barriers, rounded up to the alignment of the tiles.
inline constexpr int kBarrierBytes = 1024;

/// A thread block widens a patch of this many rows and columns, as they lie in memory.
inline constexpr int kWidenRows = 8;
inline constexpr int kWidenColumns = 1024;
inline constexpr int kWidenThreads = 256;

/// A warp surveys the scale codes of this many lines and blocks.
inline constexpr int kSurveySide = 32;
inline constexpr int kSurveyThreads = 128;
/// What it may find in either operand. Without these, no line is shifted.
inline constexpr int kHasTinyCodes = 1;
inline constexpr int kHasDrops = 2;

/// How a line was widened, as exact.cuh explains.
struct LineState {
  int drop;
  int is_lossy;
};

struct Operand {
  FactorParams factor;
  BatchMap tile_batch;  ///< For the matrices that TMA reads, and for `states`.
  LineState* states;    ///< [matrices, lines], or null unless the operand is widened in memory.

  [[nodiscard]] CUBIND_HOST_DEVICE LineState* states_of(unsigned entry) const {
    return states + tile_batch.matrix(entry) * factor.lines;
  }
};

struct Operands {
  Operand a;
  Operand b;
  int k;
};

/// How the operands of a large product were widened.
struct Widening {
  Operands operands;
  const int* extremes;  ///< What the survey has found. Null if no operand is MXFP8.
};

/// The skinny kernel takes this many terms in a step.
inline constexpr int kSkinnyDepth = 128;
/// The steps for which a block holds the float scales of each line, over all its teams.
inline constexpr int kHeldScales = 32;
/// The blocks of a cluster.
inline constexpr int kMostSplits = 8;

/// Its shared memory for the MXFP8 codes of each line, with a vector of padding in each half.
inline constexpr int kSkinnyCodeBytes = 2 * (128 + 16);

/// How the rows of a skinny product reach shared memory. Helper warps do what TMA does not.
enum class RowSource { kTma, kCopy, kCast };

struct SkinnyParams {
  Operands operands;
  void* c;
  unsigned splits;
};

}  // namespace cubind::mxfp8::sm90
