// The quantize kernel: load a tile, find its scales, store. Options fold away where they are constants.
#pragma once

#include "cubind/ops/cast/gpu/maxima.cuh"

namespace cubind::mxfp8 {

/// scale_code and inverse_scale, in fewer instructions. `largest` is NaN if the whole block is, which counts as 0.
class Scale {
 public:
  Scale() = default;
  __device__ __forceinline__ Scale(float largest, Options options) {
    if (options.rounding != Rounding::kRceil) {
      bits_ = (scale_code(fmaxf(largest, 0.0F), options.format, options.rounding) + 1) << 23;
    } else {
      // Twice the ratio is normal wherever the code is above 0. The bits of NaN wrap around to below the least.
      const float ratio = __fmul_rn(largest, traits_of(options.format).inverse_largest);
      bits_ = max(static_cast<int>(__float_as_uint(ratio + ratio) + 0x7FFFFF), 1 << 23);
    }
  }

  __device__ __forceinline__ unsigned code() const { return (bits_ >> 23) - 1; }
  __device__ __forceinline__ float inverse() const {
    return fmaxf(float_of(~bits_ & kInfinityBits), float_of(kSmallestScaleBits));
  }

 private:
  unsigned bits_ = 0;  ///< Those of a float whose exponent field is one more than the code.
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
  using Largest = Maxima<Tile, kType>;
  static constexpr int kInputWords = Largest::kInputWords;
  using Vector = Words<kInputWords>;
  using Vectors = Vector[kThreadRows];

  /// The two halves of a gated gradient each need their own Smem.
  static constexpr bool kReusesSmem = false;

  /// Scales gather here, so that neighbours in global memory are written together.
  struct Smem {
    typename Tile::template Stage<kWords> row_data;
    typename Tile::template Stage<kWords> column_data;
    alignas(8) Byte column_codes[(Tile::kRows + kBlock - 1) / kBlock][Tile::kColumns];
    alignas(4) Byte row_codes[Tile::kRows][Tile::kColumns / kBlock];
  };

  __device__ __forceinline__ Quantizer(const Tile& tile, Smem& smem, Options options)
      : tile_(tile), smem_(smem), options_(options) {}

  /// The whole thread block calls this, and then `finish`. `x[i]` gives a Vector, which must be zero or NaN outside the
  /// matrix.
  template <class Source>
  __device__ __forceinline__ void cast(Source& x, const Quantized& rows, const Quantized& columns) const {
    cast(x, rows, columns, [](const Vector&) {});
  }

  /// `visit` gets each vector as it is cast, and so may share the work of widening it.
  template <class Source, class Visit>
  __device__ __forceinline__ void cast(Source& x, const Quantized& rows, const Quantized& columns, Visit visit) const {
    Vector column_maxima = {};
    Scale of_tile;
    if (kHoldsColumns && (options_.colwise || options_.block_2d)) column_maxima = Largest::largest_down(x);
    if (options_.block_2d) of_tile = Scale(largest_of_block(column_maxima), options_);
    const bool colwise = kHoldsColumns && options_.colwise;
    float column_factors[kVector];
    if (colwise) scale_columns(column_maxima, of_tile, column_factors);
    // Both directions take each vector in turn, so that it is widened once and its registers are then free.
#pragma unroll
    for (int first = 0; first < kThreadRows; first += kBatch) {
      Vector batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = x[first + i];
      float row_factors[kBatch];
      if (options_.rowwise) scale_rows(batch, first, of_tile, row_factors);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        visit(batch[i]);
        const auto of_column = [&](int at) { return column_factors[at]; };
        const auto of_row = [&](int) { return row_factors[i]; };
        if (colwise)
          tile_.store(columns.data, smem_.column_data, first + i, encoded<kType>(batch[i], options_.format, of_column));
        if (options_.rowwise)
          tile_.store(rows.data, smem_.row_data, first + i, encoded<kType>(batch[i], options_.format, of_row));
      }
    }
  }

  /// Stores what has gathered in shared memory.
  __device__ __forceinline__ void finish(const Quantized& rows, const Quantized& columns) const {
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

  /// For a tile without rows: it only zeroes the scales that it owns.
  __device__ __forceinline__ void pad(const Quantized& rows, const Quantized& columns) const {
    if (options_.rowwise) store_scales<false, true>(rows);
    if constexpr (kHoldsColumns) {
      if (options_.colwise) store_scales<true, true>(columns);
    }
  }

 private:
  static constexpr int kBlockLanes = kBlock / kVector;  ///< Those that share a rowwise block.
  /// The vectors whose rowwise scales are found together, one in each of those lanes.
  static constexpr int kBatch = kBlockLanes < kThreadRows ? kBlockLanes : kThreadRows;

  __device__ __forceinline__ static float largest_of_block(const Vector& column_maxima) {
    return Largest::largest_in(Largest::merge_lanes(
        Largest::merge_lanes(Largest::merge_words(column_maxima), 1, kBlockLanes), Tile::kLanesAcross, 32));
  }

  /// Keeps the scale of each vector's rowwise block, and gives its inverse.
  __device__ __forceinline__ void scale_rows(const Vector (&batch)[kBatch], int first, Scale of_tile,
                                             float (&factors)[kBatch]) const {
    using Rows = device::ReduceScatter<1, kBlockLanes, kBatch>;
    unsigned maxima[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) maxima[i] = Largest::merge_words(batch[i]);
    if (!options_.block_2d) Rows::reduce(maxima, Largest::merge);
    const Scale scale = options_.block_2d ? of_tile : Scale(Largest::largest_in(maxima[0]), options_);
    if (Rows::is_owner())
      smem_.row_codes[tile_.row(first + Rows::first())][unsigned(tile_.left) / kBlock] = scale.code();
    const float own[] = {scale.inverse()};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) factors[i] = options_.block_2d ? own[0] : Rows::fetch(own, i);
  }

  /// The same for each of the thread's columns.
  __device__ __forceinline__ void scale_columns(Vector maxima, Scale of_tile, float (&factors)[kVector]) const {
    using Columns = device::ReduceScatter<Tile::kLanesAcross, 32, kVector>;
    if (!options_.block_2d)
      device::ReduceScatter<Tile::kLanesAcross, 32, kInputWords>::reduce(maxima.word, Largest::merge);
    float own[Columns::kEach];
#pragma unroll
    for (int i = 0; i < Columns::kEach; ++i) {
      const Scale scale = options_.block_2d ? of_tile : Scale(fabsf(packed::element<kType>(maxima.word, i)), options_);
      smem_.column_codes[unsigned(tile_.top) / kBlock][tile_.left + Columns::first() + i] = scale.code();
      own[i] = scale.inverse();
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) factors[i] = options_.block_2d ? own[0] : Columns::fetch(own, i);
  }

  /// Threads take the scales in the order of their addresses, and so fill as much of a sector as the tile has.
  template <bool kColwise, bool kZeros = false>
  __device__ __forceinline__ void store_scales(const Quantized& side) const {
    constexpr unsigned kLines = kColwise ? Tile::kColumns : Tile::kRows;
    constexpr unsigned kBlocks = (kColwise ? Tile::kRows : Tile::kColumns) / kBlock;
    constexpr unsigned kRun = kBlocks < 4 ? kBlocks : 4;
    constexpr unsigned kBand = kLines < 32 ? kLines : 32;
    constexpr unsigned kBands = kLines < 128 ? kLines / kBand : 4;
    int lines = kLines;
    int blocks = kBlocks;
    if constexpr (!Tile::kFull) {
      lines =
          Tile::within(side.grid.lines - tile_.first_line(kColwise), kColwise ? tile_.owned_columns : tile_.owned_rows);
      blocks = Tile::within(side.grid.blocks - tile_.first_block_of(kColwise),
                            kColwise ? kBlocks : tile_.owned_columns / kBlock);
    }
    Byte* corner = tile_.scales_of(side, kColwise, options_.swizzled);
    if constexpr (Tile::kWhole) {
      if (!options_.swizzled && !options_.block_2d) {
        constexpr unsigned kWordsAcross = (kColwise ? kLines : kBlocks) / 4;
        const auto* words = reinterpret_cast<const unsigned*>(kColwise ? smem_.column_codes[0] : smem_.row_codes[0]);
        const Index stride = kColwise ? tile_.n : tile_.n / kBlock;
#pragma unroll
        for (unsigned first = 0; first < kLines * kBlocks / 4; first += Tile::kThreads) {
          const unsigned index = first + threadIdx.x;
          if (index >= (kColwise ? blocks : lines) * kWordsAcross) break;
          const unsigned down = (kColwise ? kBlocks : kLines) > 1 ? index / kWordsAcross : 0;
          reinterpret_cast<unsigned*>(corner + down * stride)[index - down * kWordsAcross] = kZeros ? 0 : words[index];
        }
        return;
      }
    }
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
      const Byte code = kZeros ? 0 : kColwise ? smem_.column_codes[block][line] : smem_.row_codes[line][block];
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
  const Quantizer<Tile> quantizer(tile, smem, options);
  if (options.grouped && tile.rows == 0) {
    quantizer.pad(params.rows, params.columns);
    return;
  }
  typename Quantizer<Tile>::Vectors x;
  tile.load(params.x, x);
  tile.prefetch(params.x, params.prefetch_rows);
  quantizer.cast(x, params.rows, params.columns);
  quantizer.finish(params.rows, params.columns);
}

}  // namespace cubind::mxfp8
