// What the kernels between the grouped products take, for the host and the device alike.
//
// A pair is a token and one of its experts, and has the number token * top_k + slot. Sorted by expert, the pairs are
// the rows of the products.
#pragma once

#include "cubind/device/parameters.cuh"
#include "cubind/formats/activation.cuh"

namespace cubind::grouped {

using mxfp8::Activation;

/// Of a tile, and the length of a block that shares a scale.
inline constexpr int kSide = 128;
inline constexpr int kTileThreads = 256;
inline constexpr int kTileBytes = kSide * kSide * 2;
/// The sort counts this many pairs at a time, in this many groups.
inline constexpr int kChunkPairs = 1024;
inline constexpr int kWindowGroups = 256;
inline constexpr int kSumThreads = 256;
/// Those that add up a pair's parts of dp.
inline constexpr int kPairLanes = 8;
/// The shared memory through which a product's epilogue turns fragments into rows.
inline constexpr int kEpilogueBytes = 2 * kSide * 128;

struct Integers {
  const void* data;
  bool are_int64;
};

struct Floats {
  void* data;
  packed::Type type;
};

/// Up to 128 rows of one group. Those after the last group have none.
struct alignas(8) RowBlock {
  int first_row;
  int rows;
};

struct LayoutParams {
  Integers sizes;
  int* starts;        ///< [groups + 1]
  int* block_starts;  ///< [groups + 1]
  RowBlock* blocks;
  int block_count;
  int m;
};

/// Under vmap, each entry has its own pairs and its own groups.
struct RoutingParams {
  Integers experts;
  int* counts;  ///< [groups, chunks]
  int* sizes;
  const int* starts;
  int* pairs;              ///< Of each row.
  int* tokens;             ///< Of each row.
  int* rows;               ///< Of each pair, or -1.
  unsigned short* hidden;  ///< If it is not null, the pairs that have no expert get zeros.
  device::Divisor top_k;
  device::Divisor entry_pairs;
  int entry_groups;
  int pair_count;
  int groups;
  int chunks;
  int hidden_width;
};

enum class Source : unsigned char {
  kRows,          ///< Gives the rows of x.
  kGate,          ///< Gives A of H.
  kGateGradient,  ///< Gives dH and p * A of H and D, and the parts of dp.
};

using FormFlags = unsigned char;
inline constexpr FormFlags kWideForm = 1;
inline constexpr FormFlags kRowForm = 2;
inline constexpr FormFlags kColumnForm = 4;
inline constexpr FormFlags kSharesScales = 8;  ///< The columns of a tile take one scale, if `can_share_scale`.

struct TileOptions {
  FormFlags result = 0;
  FormFlags weighted = 0;
  Activation activation = Activation::kNone;
  bool aligned = false;  ///< Every row of every operand starts on a whole vector.
};

/// The forms in which a matrix [rows, width] is stored.
struct Forms {
  unsigned short* wide;
  unsigned char* row_data;
  float* row_scales;           ///< [rows, width / 128]
  unsigned char* column_data;  ///< [width, 128 * block_count]
  float* column_scales;        ///< [block_count, width]
};

struct TileParams {
  const unsigned short* x;  ///< Or H, whose rows are twice as wide.
  const int* x_rows;        ///< Where each row is in x. Null if x is sorted.
  const int* pairs;
  const unsigned short* d;
  Floats weights;
  unsigned short* kept;  ///< Gets H in the order of the pairs, unless it is null.
  float* dp_parts;       ///< [rows, tiles_across]
  Forms result;
  Forms weighted;
  const RowBlock* blocks;  ///< Null for one group of `rows`.
  device::Divisor tiles_across;
  device::Divisor
      band;  ///< Thread blocks go down bands of this many tiles, so that a row that is gathered stays in L2.
  int rows;
  int block_count;
  int width;
};

/// An operand of a product, whose row r is row `rows[r]` of `data`.
struct GatherParams {
  const unsigned char* data;
  const int* rows;
  unsigned row_bytes;
};

struct SumParams {
  const unsigned short* terms;  ///< [rows, width]
  const int* rows;
  Floats weights;  ///< Null for ones.
  unsigned short* sums;
  device::Divisor blocks_across;
  int top_k;
  int width;
};

struct WeightGradientParams {
  const float* dp_parts;
  const int* rows;
  Floats dp;
  int pairs;
  int parts;
};

}  // namespace cubind::grouped
