// The quantizer of blockwise fp8. It takes the same tiles and prologues as MXFP8's, and only a square tile can give
// transposed data or a 2D block. Options fold away where they are constants.
#pragma once

#include "cubind/formats/shared_scale.cuh"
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

  using WarpMaxima = Vector[Tile::kLanesAcross];
  struct SquareSmem {
    Transposer<Tile> transposer;
    /// Beside a stage there is no room for them, and they go in the transposer, which is filled later.
    WarpMaxima own_maxima[Tile::kStaged ? 1 : Tile::kThreads / 32];
    alignas(16) float inverses[kSide];
    cubind::fp8::TileMaxima<Tile::kThreads / 32> of_tile;

    __device__ __forceinline__ WarpMaxima* maxima() {
      return Tile::kStaged ? reinterpret_cast<WarpMaxima*>(transposer.bytes) : own_maxima;
    }
  };
  template <bool kSquare, class = void>
  struct Columns {};
  template <class Unused>
  struct Columns<true, Unused> : SquareSmem {};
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
    if constexpr (Tile::kSquare) {
      const bool has_columns = options_.colwise || options_.block_2d;
      if (has_columns) share_maxima(Largest::largest_down(x));
      // Its own blocks need no other warp, so their stores are under way at the barrier.
      if (!options_.block_2d) cast_rows(x, rows, 0, visit);
      if (has_columns) scale_columns(rows, columns);
      if (options_.block_2d) cast_rows(x, rows, smem_.columns.inverses[0], visit);
      if (options_.colwise) cast_columns(x);
    } else {
      cast_rows(x, rows, 0, visit);
    }
  }

  /// Stores what has gathered in shared memory.
  __device__ __forceinline__ void finish(const Quantized& rows, const Quantized& columns) const {
    if constexpr (Tile::kSquare || Tile::kStaged) __syncthreads();
    if (options_.rowwise) tile_.flush(rows.data, smem_.row_data);
    if constexpr (Tile::kSquare) {
      if (options_.colwise) smem_.columns.transposer.flush(tile_, columns.data, blockwise_.pads);
    }
  }

 private:
  static constexpr int kBlockLanes = kSide / kVector;  ///< Those that share a rowwise block.
  /// The vectors whose rowwise scales are found together.
  static constexpr int kBatch = kThreadRows < 4 ? kThreadRows : 4;

  /// `largest` has any sign. It is NaN if the whole block is, which counts as 0.
  __device__ __forceinline__ cubind::fp8::Scale scale_for(float largest) const {
    return cubind::fp8::scale_of(fmaxf(fabsf(largest), 0.0F), {blockwise_.rounding, blockwise_.shows_infinity});
  }

  __device__ __forceinline__ void store_scale(const Quantized& side, Index line, Index block, float value) const {
    const Index place = scale_offset(side.grid, line, block, blockwise_.block_major, false);
    reinterpret_cast<float*>(side.scales)[tile_.matrix * side.grid.lines * side.grid.blocks + place] = value;
  }

  /// Each pass widens a vector anew. If the compiler shared that work among them, it would spill the results.
  __device__ __forceinline__ static Vector anew(Vectors& x, int vector) {
#pragma unroll
    for (unsigned& word : x[vector].word) asm volatile("" : "+r"(word));
    return x[vector];
  }
  template <class Source>
  __device__ __forceinline__ static Vector anew(Source& x, int vector) {
    return x[vector];
  }

  /// `of_tile` is the inverse of a 2D block's scale.
  template <class Source, class Visit>
  __device__ __forceinline__ void cast_rows(Source& x, const Quantized& rows, float of_tile, Visit visit) const {
#pragma unroll
    for (int first = 0; first < kThreadRows; first += kBatch) {
      Vector batch[kBatch];
      float factors[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        batch[i] = anew(x, first + i);
        factors[i] = of_tile;
      }
      if (options_.rowwise && !options_.block_2d) scale_rows(batch, first, rows, factors);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        visit(batch[i]);
        if (!options_.rowwise) continue;
        const auto bytes = encoded<kType>(batch[i], Format::kE4m3, [&](int) { return factors[i]; });
        tile_.store(rows.data, smem_.row_data, first + i, bytes);
      }
    }
  }

  /// Four rows of one column make a word of the transposed data.
  template <class Source>
  __device__ __forceinline__ void cast_columns(Source& x) const {
    Words<4> factors[kVector / 4];
#pragma unroll
    for (int i = 0; i < kVector / 4; ++i)
      factors[i] = reinterpret_cast<Words<4>*>(smem_.columns.inverses + tile_.left)[i];
#pragma unroll
    for (int first = 0; first < kThreadRows; first += 4) {
      const Vector batch[] = {anew(x, first), anew(x, first + 1), anew(x, first + 2), anew(x, first + 3)};
      const unsigned inside = __funnelshift_lc(~0U, 0, 8 * max(0, tile_.rows - tile_.row(first)));
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        const float factor = float_of(factors[at / 4].word[at % 4]);
        float scaled[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) scaled[i] = packed::element<kType>(batch[i].word, at) * factor;
        const unsigned word = encode_word(scaled, Format::kE4m3);
        smem_.columns.transposer.put(tile_, first, at, blockwise_.pads ? word & inside : word);
      }
    }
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

  /// Those of the warp's rows: of each column, or for a 2D block of them all.
  __device__ __forceinline__ void share_maxima(Vector maxima) const {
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
    if (threadIdx.x % 32 < Tile::kLanesAcross) smem_.columns.maxima()[threadIdx.x / 32][threadIdx.x % 32] = maxima;
  }

  /// One thread finds the scale of a column, stores it, and shares its inverse.
  __device__ __forceinline__ void scale_columns(const Quantized& rows, const Quantized& columns) const {
    auto& smem = smem_.columns;
    __syncthreads();
    const int column = threadIdx.x;
    float largest = 0;
    if (column < kSide) {
      constexpr int kPerWord = packed::kPerWord<kType>;
      const auto word_of = [&](int warp) {
        return reinterpret_cast<unsigned*>(smem.maxima()[warp])[column / kPerWord];
      };
      unsigned word = word_of(0);
#pragma unroll
      for (int warp = 1; warp < Tile::kThreads / 32; ++warp) word = Largest::merge(word, word_of(warp));
      word >>= column % kPerWord * 16;
      largest = fmaxf(fabsf(packed::element<kType>(&word, 0)), 0.0F);
    }
    if (blockwise_.shares_scales) largest = smem.of_tile.share(column < tile_.columns ? largest : 0);
    if (column < kSide) {
      const cubind::fp8::Scale scale = scale_for(largest);
      smem.inverses[column] = scale.inverse;
      if (!options_.block_2d) {
        if (column < tile_.columns) store_scale(columns, tile_.first_column + column, tile_.first_block, scale.value);
      } else if (column == 0) {
        if (options_.rowwise) store_scale(rows, tile_.first_block, tile_.first_column >> 7, scale.value);
        if (options_.colwise) store_scale(columns, tile_.first_column >> 7, tile_.first_block, scale.value);
      }
    }
    __syncthreads();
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
