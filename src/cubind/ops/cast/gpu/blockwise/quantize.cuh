// The quantizer of blockwise fp8. It takes the same tiles and prologues as MXFP8's, and only a square tile can give
// transposed data or a 2D block. Options fold away where they are constants.
#pragma once

#include "cubind/ops/cast/gpu/blockwise/transposer.cuh"
#include "cubind/ops/cast/gpu/maxima.cuh"

namespace cubind::mxfp8 {

/// It takes values of kType, which a prologue may have made wider than the tile's own.
template <class Tile, packed::Type kType = Tile::kWide>
class BlockwiseQuantizer {
 public:
  static constexpr int kSide = cubind::fp8::kBlock;
  static constexpr int kVector = Tile::kVector;
  static constexpr int kThreadRows = Tile::kThreadRows;
  using Largest = Maxima<Tile, kType>;
  using Vector = typename Largest::Vector;
  using Vectors = typename Largest::Vectors;
  static_assert(Tile::kLanesAcross * kVector >= kSide, "a warp holds whole rowwise blocks");
  static_assert(!Tile::kSquare || (Tile::kRows == kSide && Tile::kColumns == kSide));

  /// Barriers lie between the last read of each member and its next write, unless rows are staged.
  static constexpr bool kReusesSmem = !Tile::kStaged;

  /// The members that a tile does not use take no room.
  template <bool kSquare, class = void>
  struct Columns {};
  template <class Unused>
  struct Columns<true, Unused> {
    Transposer<Tile> transposer;
    Vector maxima[Tile::kThreads / 32][Tile::kLanesAcross];  ///< Of each warp's rows.
    alignas(16) float inverses[kSide];
  };
  struct Smem {
    typename Tile::template Stage<kVector / 4> row_data;
    Columns<Tile::kSquare> columns;
  };

  __device__ __forceinline__ BlockwiseQuantizer(const Tile& tile, Smem& smem, Options options, Blockwise blockwise)
      : tile_(tile), smem_(smem), options_(options), blockwise_(blockwise) {}

  /// The whole thread block calls this, and then `finish`. `x[i]` gives a Vector, which must be zero or NaN outside the
  /// matrix.
  template <class Source>
  __device__ __forceinline__ void cast(Source& x, const Quantized& rows, const Quantized& columns) const {
    cast(x, rows, columns, [](const Vector&) {});
  }

  /// `visit` gets each vector as it is cast, and so may share the work of widening it.
  template <class Source, class Visit>
  __device__ __forceinline__ void cast(Source& x, const Quantized& rows, const Quantized& columns, Visit visit) const {
    float column_factors[kVector] = {};
    if constexpr (Tile::kSquare) {
      if (options_.colwise || options_.block_2d) scale_columns(Largest::largest_down(x), rows, columns, column_factors);
    }
    Words<(kThreadRows + 3) / 4> runs[kVector];
#pragma unroll
    for (int first = 0; first < kThreadRows; first += kBatch) {
      Vector batch[kBatch];
      float row_factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = x[first + i];
        row_factors[i] = column_factors[0];
      }
      if (options_.rowwise && !options_.block_2d) scale_rows(batch, first, rows, row_factors);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        visit(batch[i]);
        if (!options_.rowwise) continue;
        const auto bytes = encoded<kType>(batch[i], Format::kE4m3, [&](int) { return row_factors[i]; });
        tile_.store(rows.data, smem_.row_data, first + i, bytes);
      }
      if constexpr (Tile::kSquare) {
#pragma unroll
        for (int at = 0; options_.colwise && at < kVector; ++at) {
          runs[at].word[first / 4] = encoded_down(batch, at, column_factors[at]);
        }
      }
    }
    if constexpr (Tile::kSquare) {
#pragma unroll
      for (int at = 0; options_.colwise && at < kVector; ++at) smem_.columns.transposer.put(tile_, at, runs[at]);
    }
  }

  /// Stores what has gathered in shared memory.
  __device__ __forceinline__ void finish(const Quantized& rows, const Quantized& columns) const {
    if constexpr (Tile::kSquare || Tile::kStaged) __syncthreads();
    if (options_.rowwise) tile_.flush(rows.data, smem_.row_data);
    if constexpr (Tile::kSquare) {
      if (options_.colwise) smem_.columns.transposer.flush(tile_, columns.data);
    }
  }

 private:
  static constexpr int kBlockLanes = kSide / kVector;  ///< Those that share a rowwise block.
  /// The vectors whose rowwise scales are found together, and whose bytes of one column make a word.
  static constexpr int kBatch = kThreadRows < 4 ? kThreadRows : 4;

  /// `largest` has any sign. It is NaN if the whole block is, which counts as 0.
  __device__ __forceinline__ cubind::fp8::Scale scale_for(float largest) const {
    return cubind::fp8::scale_of(fmaxf(fabsf(largest), 0.0F), {blockwise_.rounding, blockwise_.shows_infinity});
  }

  __device__ __forceinline__ void store_scale(const Quantized& side, Index line, Index block, float value) const {
    const Index place = scale_offset(side.grid, line, block, blockwise_.block_major, false);
    reinterpret_cast<float*>(side.scales)[tile_.matrix * side.grid.lines * side.grid.blocks + place] = value;
  }

  /// Stores the scale of each vector's rowwise block, and gives its inverse.
  __device__ __forceinline__ void scale_rows(const Vector (&batch)[kBatch], int first, const Quantized& rows,
                                             float (&factors)[kBatch]) const {
    using Rows = device::ReduceScatter<1, kBlockLanes, kBatch>;
    unsigned maxima[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) maxima[i] = Largest::merge_words(batch[i]);
    Rows::reduce(maxima, Largest::merge);
    const cubind::fp8::Scale scale = scale_for(Largest::largest_in(maxima[0]));
    const int row = tile_.row(first + Rows::first());
    const int block = unsigned(tile_.left) / kSide;
    if (Rows::is_owner() && (Tile::kFull || (row < tile_.rows && block * kSide < tile_.columns))) {
      store_scale(rows, tile_.first_row + row, (tile_.first_column >> 7) + block, scale.value);
    }
    const float own[] = {scale.inverse};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) factors[i] = Rows::fetch(own, i);
  }

  /// The same for each of the thread's columns, or for the 2D block. One thread finds the scale of a column.
  __device__ __forceinline__ void scale_columns(Vector maxima, const Quantized& rows, const Quantized& columns,
                                                float (&factors)[kVector]) const {
    auto& smem = smem_.columns;
    unsigned of_warp = 0;
    if (options_.block_2d) {
      const float largest = Largest::largest_in(Largest::merge_lanes(Largest::merge_words(maxima), 1, 32));
      const float pair[] = {largest, largest};
      of_warp = packed::pack<kType>(pair);
    }
#pragma unroll
    for (int i = 0; i < Largest::kInputWords; ++i) {
      maxima.word[i] = options_.block_2d ? of_warp : Largest::merge_lanes(maxima.word[i], Tile::kLanesAcross, 32);
    }
    if (threadIdx.x % 32 < Tile::kLanesAcross) smem.maxima[threadIdx.x / 32][threadIdx.x % 32] = maxima;
    __syncthreads();
    if (const int column = threadIdx.x; column < kSide) {
      constexpr int kPerWord = packed::kPerWord<kType>;
      const auto word_of = [&](int warp) { return reinterpret_cast<unsigned*>(smem.maxima[warp])[column / kPerWord]; };
      unsigned word = word_of(0);
#pragma unroll
      for (int warp = 1; warp < Tile::kThreads / 32; ++warp) word = Largest::merge(word, word_of(warp));
      word >>= column % kPerWord * 16;
      const cubind::fp8::Scale scale = scale_for(packed::element<kType>(&word, 0));
      smem.inverses[column] = scale.inverse;
      if (!options_.block_2d) {
        if (column < tile_.columns) store_scale(columns, tile_.first_column + column, tile_.first_block, scale.value);
      } else if (column == 0) {
        if (options_.rowwise) store_scale(rows, tile_.first_block, tile_.first_column >> 7, scale.value);
        if (options_.colwise) store_scale(columns, tile_.first_column >> 7, tile_.first_block, scale.value);
      }
    }
    __syncthreads();
#pragma unroll
    for (int at = 0; at < kVector; at += 4) {
      const float4 four = *reinterpret_cast<const float4*>(smem.inverses + tile_.left + at);
      factors[at] = four.x;
      factors[at + 1] = four.y;
      factors[at + 2] = four.z;
      factors[at + 3] = four.w;
    }
  }

  /// Four rows of one column.
  __device__ __forceinline__ static unsigned encoded_down(const Vector (&batch)[kBatch], int at, float factor) {
    float scaled[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) scaled[i] = packed::element<kType>(batch[i].word, at) * factor;
    return encode_word(scaled, Format::kE4m3);
  }

  const Tile& tile_;
  Smem& smem_;
  Options options_;
  Blockwise blockwise_;
};

template <class Tile>
__device__ __forceinline__ void quantize_blockwise_tile(const QuantizeParams& params, Options options,
                                                        Blockwise blockwise) {
  __shared__ typename BlockwiseQuantizer<Tile>::Smem smem;
  const Tile tile(params.matrices);
  const BlockwiseQuantizer<Tile> quantizer(tile, smem, options, blockwise);
  typename BlockwiseQuantizer<Tile>::Vectors x;
  tile.load(params.x, x);
  tile.prefetch(params.x, params.prefetch_rows);
  quantizer.cast(x, params.rows, params.columns);
  quantizer.finish(params.rows, params.columns);
}

}  // namespace cubind::mxfp8
