// What the cast kernels take, for the host and the device alike.
#pragma once

#include "cubind/ops/cast/form.cuh"

namespace cubind::mxfp8 {

using Byte = unsigned char;

/// How a kernel divides a matrix. It is a template argument.
struct Tiling {
  int lanes_across = 8;  ///< The lanes of a warp that share a row, with 16 bytes of the wide type each.
  int thread_rows = 8;
  int warps_across = 4;
  int warps_down = 1;
  bool aligned = false;  ///< Every row starts at a whole vector.
  bool staged = true;    ///< Stores go through shared memory, which lines them up with global memory.
  int load_hint = 0;     ///< A vector_io::LoadHint.
  int store_hint = 0;    ///< A vector_io::StoreHint.
  bool prefetches = false;
  /// If not 0, the kernel serves only this n, which whole tiles of a multiple of 128 columns divide.
  int width = 0;
  bool full = false;  ///< With a width: whole tiles divide m too, and no scales are padding.
  int tiles = 1;      ///< Those that a thread block of a norm takes, side by side.
  /// The tile is a 2D block of blockwise fp8. A thread's rows are then adjacent, as its transposed bytes must be.
  bool square = false;
  bool transposed_aligned = false;  ///< Every row of the transposed data starts and ends at a multiple of 16 bytes.
};

/// Serves any shape, alignment and options.
inline constexpr Tiling kPortableTiling = {};

/// The same for blockwise fp8.
template <packed::Type kWide>
inline constexpr Tiling kPortableSquare = {.lanes_across = kWide == packed::Type::kFp32 ? 32 : 16,
                                           .warps_across = 1,
                                           .warps_down = kWide == packed::Type::kFp32 ? 16 : 8,
                                           .square = true};

/// In a thread block of the kernels in reductions.cuh.
inline constexpr int kReductionThreads = 512;

/// Up to 32 rows of one group.
struct alignas(8) Strip {
  unsigned first_row;
  int rows;
};

struct Groups {
  const void* sizes;    ///< [batch, count]
  const Strip* strips;  ///< [batch, strips], or null.
  int count;
  bool are_int64;
};

struct Matrices {
  Index m;
  Index n;
  Index size;  ///< The elements of the whole batch.
  device::Divisor tiles_across;
  device::Divisor tiles_down;
};

struct Quantized {
  Byte* data;
  Byte* scales;
  ScaleGrid grid;
};

struct QuantizeParams {
  const Byte* x;
  Quantized rows;
  Quantized columns;
  Matrices matrices;
  Groups groups;
  Index prefetch_rows;
};

struct DequantizeParams {
  Quantized from;
  Byte* y;
  Matrices matrices;
  Groups groups;
};

/// Of the kernels that convert or transpose quantized arrays.
struct ConversionParams {
  Quantized from;
  Quantized to;
  Matrices matrices;
  bool swizzled;  ///< The MXFP8 scales.
  bool block_2d;
};

/// They take tiles of bytes, in vectors of 8. A flat one fills whole sectors of the scales.
CUBIND_HOST_DEVICE constexpr Tiling conversion_tiling(bool aligned, bool square) {
  return {.lanes_across = square ? 16 : 32,
          .thread_rows = square ? 8 : 4,
          .warps_across = square ? 1 : 4,
          .warps_down = square ? 8 : 2,
          .aligned = aligned,
          .staged = !aligned,
          .square = square,
          .transposed_aligned = aligned};
}

/// Scales [batch, blocks, lines], on their way to [batch, lines, blocks].
struct TurnedScales {
  const float* from;
  float* to;
  ScaleGrid grid;
};

struct TurnParams {
  TurnedScales rows;
  TurnedScales columns;
  Index row_squares;  ///< The thread blocks that take `rows`, which come first.
};

/// A thread block of `turn_scales` takes a square of this side.
inline constexpr int kTurnedSide = 32;
inline constexpr int kTurningThreads = 256;

/// An array whose type is known only at run time.
struct WideArray {
  const Byte* data;
  packed::Type type;
};

struct NormParams {
  WideArray gamma;
  WideArray beta;
  device::Divisor matrices_per_gamma;  ///< Under vmap, gamma and beta have rows.
  float* mean;                         ///< One for each row, or null.
  float* rstd;
  float epsilon;
};

struct FusedParams {
  QuantizeParams cast;
  const Byte* g;
  float* column_sums;  ///< A row for each strip of tiles, from which the bias gradient is added up.
  NormParams norm;
};

struct DbiasParams {
  const float* column_sums;  ///< [batch, strips, n]
  float* dbias;              ///< [batch, n], or with groups [batch, groups, n].
  Groups groups;
  Index m;
  Index n;
  Index strips;
};

struct StripsParams {
  Groups groups;
  Strip* list;  ///< [batch, strips]
  Index m;
  Index strips;
};

struct StatsParams {
  WideArray x;
  float* mean;  ///< Null for RMSNorm.
  float* rstd;
  Index rows;
  Index n;
  float epsilon;
};

}  // namespace cubind::mxfp8
