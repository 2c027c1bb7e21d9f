// The quantize kernel: load a tile, find its scales, store. Options fold away where they are constants.
#pragma once

#include "cubind/device/fp8.cuh"
#include "cubind/ops/mxfp8/tile.cuh"

namespace cubind::mxfp8 {

struct QuantizeParams {
  const Byte* x;
  Quantized rows;
  Quantized columns;
  Matrices matrices;
  Groups groups;
};

/// It takes values of kType, which a prologue may have made wider than the tile's own.
template <class Tile, packed::Type kType = Tile::kWide>
class Quantizer {
 public:
  static constexpr int kVector = Tile::kVector;
  static constexpr int kThreadRows = Tile::kThreadRows;
  static constexpr int kWords = kVector / 4;
  /// Only then can it quantize colwise or in 2D.
  static constexpr bool kHoldsColumns = Tile::kWarpRows == kBlock;
  static constexpr int kInputWords = kVector / packed::kPerWord<kType>;
  using Vector = Words<kInputWords>;
  using Vectors = Vector[kThreadRows];

  /// Scales gather here, so that neighbours in global memory are written together.
  struct Smem {
    typename Tile::template Stage<kWords> row_data;
    typename Tile::template Stage<kWords> column_data;
    alignas(8) Byte column_codes[(Tile::kRows + kBlock - 1) / kBlock][Tile::kColumns];
    Byte row_codes[Tile::kRows][Tile::kColumns / kBlock];
  };

  __device__ __forceinline__ Quantizer(const Tile& tile, Smem& smem, Options options)
      : tile_(tile), smem_(smem), options_(options) {}

  /// The whole thread block calls this. `x[i]` gives a Vector, which must be zero or NaN outside the matrix.
  template <class Source>
  __device__ __forceinline__ void operator()(const Source& x, const Quantized& rows, const Quantized& columns) const {
    (*this)(x, rows, columns, [](const Vector&) {});
  }

  /// `visit` gets each vector as it is cast, and so may share the work of widening it.
  template <class Source, class Visit>
  __device__ __forceinline__ void operator()(const Source& x, const Quantized& rows, const Quantized& columns,
                                             Visit visit) const {
    Vector column_maxima = {};
    int tile_code = 0;
    if (kHoldsColumns && (options_.colwise || options_.block_2d)) column_maxima = largest_down(x);
    if (options_.block_2d) tile_code = scale_code(largest_across(column_maxima), options_);
    const bool colwise = kHoldsColumns && options_.colwise;
    float column_factors[kVector];
    if (colwise) scale_columns(column_maxima, tile_code, column_factors);
    // Both directions take each vector in turn, so that it is widened once and its registers are then free.
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const Vector& vector = x[i];
      visit(vector);
      if (colwise)
        tile_.store(columns.data, smem_.column_data, i, cast(vector, [&](int at) { return column_factors[at]; }));
      if (!options_.rowwise) continue;
      const float factor = scale_row(vector, i, tile_code);
      tile_.store(rows.data, smem_.row_data, i, cast(vector, [&](int) { return factor; }));
    }
    __syncthreads();
    if (options_.rowwise) {
      tile_.flush(rows.data, smem_.row_data);
      store_scales<false>(rows);
    }
    if constexpr (kHoldsColumns) {
      if (!options_.colwise) return;
      tile_.flush(columns.data, smem_.column_data);
      store_scales<true>(columns);
    }
  }

 private:
  __device__ __forceinline__ static unsigned merge(unsigned left, unsigned right) {
    return packed::larger_magnitude<kType>(left, right);
  }

  /// Over the lanes whose numbers differ in the bits from `first` up to below `end`.
  __device__ __forceinline__ static unsigned merge_lanes(unsigned word, int first, int end) {
#pragma unroll
    for (int bit = first; bit < end; bit *= 2) word = merge(word, __shfl_xor_sync(~0U, word, bit));
    return word;
  }

  /// The largest magnitude of each column, with any sign.
  __device__ __forceinline__ static Vector largest_down(const Vectors& x) {
    Vector maxima = {};
#pragma unroll
    for (int word = 0; word < kInputWords; ++word) {
#pragma unroll
      for (int i = 0; i < kThreadRows; ++i) maxima.word[word] = merge(maxima.word[word], x[i].word[word]);
      maxima.word[word] = merge_lanes(maxima.word[word], Tile::kLanesAcross, 32);
    }
    return maxima;
  }

  /// The same for vectors that are computed on demand, and so are asked for only once.
  template <class Source>
  __device__ __forceinline__ static Vector largest_down(const Source& x) {
    Vector maxima = {};
#pragma unroll
    for (int i = 0; i < kThreadRows; ++i) {
      const Vector vector = x[i];
#pragma unroll
      for (int word = 0; word < kInputWords; ++word) maxima.word[word] = merge(maxima.word[word], vector.word[word]);
    }
#pragma unroll
    for (int word = 0; word < kInputWords; ++word) {
      maxima.word[word] = merge_lanes(maxima.word[word], Tile::kLanesAcross, 32);
    }
    return maxima;
  }

  /// The largest magnitude in the 32 columns that this vector is part of.
  __device__ __forceinline__ static float largest_across(const Vector& vector) {
    unsigned word = 0;
#pragma unroll
    for (int i = 0; i < kInputWords; ++i) word = merge(word, vector.word[i]);
    word = merge_lanes(word, 1, kBlock / kVector);
    if constexpr (kType != packed::Type::kFp32) word = merge(word, __byte_perm(word, 0, 0x1032));
    return fabsf(packed::element<kType>(&word, 0));
  }

  /// `factor` takes a place in the vector.
  template <class Factor>
  __device__ __forceinline__ Words<kWords> cast(const Vector& vector, Factor factor) const {
    Words<kWords> bytes = {};
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      float scaled[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scaled[i] = packed::element<kType>(vector.word, 4 * word + i) * factor(4 * word + i);
        if constexpr (!fp8::kHasInstructions) bytes.word[word] |= unsigned(encode(scaled[i], options_.e5m2)) << 8 * i;
      }
      if constexpr (fp8::kHasInstructions) {
        bytes.word[word] = options_.e5m2 ? fp8::from_floats<true>(scaled) : fp8::from_floats<false>(scaled);
      }
    }
    return bytes;
  }

  /// Keeps the scale of the block that vector `index` is part of, and gives its inverse.
  __device__ __forceinline__ float scale_row(const Vector& vector, int index, int tile_code) const {
    const int code = options_.block_2d ? tile_code : scale_code(largest_across(vector), options_);
    if (tile_.left % kBlock == 0) smem_.row_codes[tile_.row(index)][tile_.left / kBlock] = code;
    return inverse_scale(code);
  }

  /// The same for each of the thread's columns.
  __device__ __forceinline__ void scale_columns(const Vector& maxima, int tile_code, float (&factors)[kVector]) const {
    Words<kWords> codes = {};
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float largest = fabsf(packed::element<kType>(maxima.word, i));
      const unsigned code = options_.block_2d ? tile_code : scale_code(largest, options_);
      factors[i] = inverse_scale(code);
      codes.word[i / 4] += code << 8 * (i % 4);
    }
    if (tile_.top % kBlock == 0) {
      *reinterpret_cast<Words<kWords>*>(&smem_.column_codes[tile_.top / kBlock][tile_.left]) = codes;
    }
  }

  /// Threads take the scales in the order of their addresses, and so fill as much of a sector as the tile has.
  template <bool kColwise>
  __device__ __forceinline__ void store_scales(const Quantized& side) const {
    constexpr unsigned kLines = kColwise ? Tile::kColumns : Tile::kRows;
    constexpr unsigned kBlocks = (kColwise ? Tile::kRows : Tile::kColumns) / kBlock;
    constexpr unsigned kRun = kBlocks < 4 ? kBlocks : 4;
    constexpr unsigned kBand = kLines < 32 ? kLines : 32;
    constexpr unsigned kBands = kLines < 128 ? kLines / kBand : 4;
    const int lines =
        Tile::within(side.grid.lines - tile_.first_line(kColwise), kColwise ? tile_.owned_columns : tile_.owned_rows);
    const int blocks = Tile::within(side.grid.blocks - tile_.first_block_of(kColwise),
                                    kColwise ? kBlocks : tile_.owned_columns / kBlock);
    Byte* corner = tile_.scales_of(side, kColwise, options_.swizzled);
#pragma unroll
    for (unsigned first = 0; first < kLines * kBlocks; first += Tile::kThreads) {
      const unsigned index = first + threadIdx.x;
      int line = kColwise ? index % kLines : index / kBlocks;
      int block = kColwise ? index / kLines : index % kBlocks;
      if (options_.swizzled) {
        const unsigned place = index / kRun % kLines;
        line = place / 128 * 128 + place % kBands * 32 + place / kBands % kBand;
        block = index / kRun / kLines * kRun + index % kRun;
      }
      if (line >= lines || block >= blocks) continue;
      const Byte code = kColwise ? smem_.column_codes[block][line] : smem_.row_codes[line][block];
      // A 2D block's scale must not be repeated into the padding.
      const bool is_padding = options_.block_2d && line >= (kColwise ? tile_.columns : tile_.rows);
      corner[tile_.scale_distance(side.grid, line, block, kColwise, options_.swizzled)] = is_padding ? 0 : code;
    }
  }

  const Tile& tile_;
  Smem& smem_;
  Options options_;
};

template <class Tile>
__device__ __forceinline__ void quantize_tile(const QuantizeParams& params, Options options) {
  __shared__ typename Quantizer<Tile>::Smem smem;
  const Tile tile(params.matrices, params.groups, options.grouped);
  typename Quantizer<Tile>::Vectors x;
  tile.load(params.x, x);
  Quantizer<Tile>(tile, smem, options)(x, params.rows, params.columns);
}

}  // namespace cubind::mxfp8
