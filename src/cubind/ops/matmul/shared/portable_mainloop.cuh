// The portable main loop, which sums one tile of a product with 16-bit mma.sync.
//
// A stretch of k arrives as bytes while the last one is multiplied. The whole thread block then widens and scales it,
// once for all its warps. A code that is not from kLowestCode to kHighestCode is clamped, and its residual scale is
// applied to the block's own sums. All the scales of blockwise fp8 are applied in that way.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/device/packed.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/formats/fp8.cuh"
#include "cubind/ops/matmul/shared/params.cuh"

namespace cubind::mxfp8::portable {

using namespace cubind::device;
using packed::Type;
using vector_io::Words;

inline constexpr int kPanelSide = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelSide;
inline constexpr int kStageBlocks = kTileDepth / kBlock;
/// The lines of a and of b that a warp multiplies.
inline constexpr int kWarpRows = 64;
inline constexpr int kWarpColumns = 32;

/// kTileDepth steps of one factor as bf16, in the order of global memory. The 16-byte chunks of each row are swizzled.
using Panels = Words<4>[kTileSide / kPanelSide][kPanelSide][kPanelRowBytes / 16];

/// What a factor holds. Only kMx and kHalves may be colwise.
enum class Form { kMx, kBlockwise, kHalves, kRowsOfHalves };
template <Form kForm>
inline constexpr bool kIsQuantized = kForm == Form::kMx || kForm == Form::kBlockwise;

template <bool kQuantized>
struct FactorSmem {
  Panels panels;
  Panels next_panels;  ///< A 16-bit factor is double-buffered in the two.
};

template <>
struct FactorSmem<true> {
  Panels panels;
  Words<4> arriving[2][kThreads];
  unsigned short scales[kStageBlocks][kTileSide];  ///< bf16.
  float residuals[kStageBlocks][kTileSide];
};

/// The sums take the place of the factors. The spare columns keep a warp's stores in different banks.
struct Smem {
  float sums[kTileSide][kTileSide + 8];
};
static_assert(sizeof(Smem) == kSmemBytes, "the Plan reserves a different size");

struct Tile {
  unsigned entry;
  int row;
  int column;
  int rows;
  int columns;
  int first_term;
  int end_term;

  __device__ __forceinline__ explicit Tile(const ProductParams& params)
      : Tile(params, ceil_div(params.a.lines, kTileSide)) {}

  /// Thread blocks go down bands of tiles, so that those that run together share their operands in L2.
  __device__ __forceinline__ Tile(const ProductParams& params, unsigned down) : first_term(0), end_term(params.k) {
    constexpr unsigned kBandTiles = 16;
    const unsigned across = ceil_div(params.b.lines, kTileSide);
    entry = blockIdx.x / (down * across);
    const unsigned index = blockIdx.x % (down * across);
    const unsigned band_top = index / (kBandTiles * across) * kBandTiles;
    const unsigned height = min(kBandTiles, down - band_top);
    const unsigned place = index - band_top * across;
    row = (band_top + place % height) * kTileSide;
    column = place / height * kTileSide;
    rows = min(kTileSide, params.a.lines - row);
    columns = min(kTileSide, params.b.lines - column);
  }
};

/// Loads one factor from global memory to a warp's fragments. A thread carries 16 elements of each panel, and one
/// scale.
template <Form kForm, bool kIsA>
class FactorLoader {
 public:
  static constexpr bool kQuantized = kIsQuantized<kForm>;
  static constexpr int kWarpLines = kIsA ? kWarpRows : kWarpColumns;
  using Fragments = uint32_t[kWarpLines / 16][4];

  __device__ __forceinline__ FactorLoader(const FactorParams& factor, const int& k, const Tile& tile, int warp_line,
                                          FactorSmem<kQuantized>& smem)
      : factor_(factor), smem_(smem), k_(k), end_(tile.end_term), lines_(kIsA ? tile.rows : tile.columns) {
    const int first_line = kIsA ? tile.row : tile.column;
    const Index first_row = colwise() ? tile.first_term : first_line;
    const Index first_column = colwise() ? first_line : tile.first_term;
    from_ = factor.data + kItemBytes * (factor.data_start(tile.entry, k) + (first_row + row()) * factor.row_length(k) +
                                        first_column + column());
    const int line = first_line + own_line();
    if constexpr (kForm == Form::kMx) scales_ = factor.scales_of(tile.entry) + factor.code_offset(line, own_block());
    if constexpr (kForm == Form::kBlockwise) {
      scales_ = has_scales_by_block() ? factor.scales + Index{line} * 4
                                      : reinterpret_cast<const unsigned char*>(factor.float_scales(tile.entry, line));
    }
    const int lane = lane_index();
    // Which 8 of 16 lines, and of 16 steps, this lane's matrix holds. mma wants a's and b's in different orders.
    const int line_half = kIsA ? lane / 8 % 2 : lane / 16;
    const int step_half = kIsA ? lane / 16 : lane / 8 % 2;
    const int matrix_row =
        lane % 8 + (colwise() ? (warp_line & kPanelSide) + 8 * step_half : warp_line + 8 * line_half);
    const int chunk = colwise() ? warp_line % kPanelSide / 8 + line_half : step_half;
    matrix_address_ = shared_address(smem.panels) + matrix_row * kPanelRowBytes + (chunk ^ lane % 8) * 16;
  }

  /// Starts the loads of the steps from `step` on, which are those after the last call's. What lies outside is zero.
  __device__ __forceinline__ void fetch(int step) {
    const Index row_bytes = Index{factor_.row_length(k_)} * kItemBytes;
    const bool aligned = ((reinterpret_cast<uint64_t>(factor_.data) | row_bytes) & 15) == 0;
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const int rows = colwise() ? end_ - step : lines_ - panel * kPanelSide;
      const int columns = colwise() ? lines_ - panel * kPanelSide : min(kPanelSide, end_ - step);
      const unsigned char* from = from_ + panel * kPanelSide * (colwise() ? kItemBytes : row_bytes);
#pragma unroll
      for (int part = 0; part < kItemBytes; ++part) {
        const int size_bytes = row() < rows ? clamp((columns - column()) * kItemBytes - 16 * part, 0, 16) : 0;
        Words<4>& to = destination(step, panel, part);
        if (aligned) {
          copy_async_or_zeros(shared_address(&to), from + 16 * part, size_bytes);
        } else {
          to = vector_io::load_bytes<4>(from + 16 * part, size_bytes);
        }
      }
    }
    from_ += kTileDepth * (colwise() ? row_bytes : kItemBytes);
    if constexpr (kForm == Form::kMx) {
      const bool exists = own_line() < lines_ && step + own_block() * kBlock < end_;
      code_ = exists ? __ldg(scales_ + factor_.code_offset(0, step / kBlock)) : 127;
    } else if constexpr (kForm == Form::kBlockwise) {
      const Index at = Index{step / kWideBlock} * (has_scales_by_block() ? factor_.lines : 1);
      scale_ = own_line() < lines_ ? __ldg(reinterpret_cast<const float*>(scales_) + at) : 0;
    }
  }

  /// Gives true if this thread's scale has a residual. A barrier must follow.
  __device__ __forceinline__ bool share_scale() const {
    if constexpr (kForm != Form::kMx) {
      return false;
    } else {
      smem_.scales[own_block()][own_line()] = code_ == 255 ? 0x7FFF : kept_code() << 7;
      return kept_code() != code_;
    }
  }

  /// Fills the panels with what has arrived. A barrier must follow.
  __device__ __forceinline__ void widen() const {
    if constexpr (kForm == Form::kBlockwise) {
      smem_.residuals[own_block()][own_line()] = scale_;
      widen_as<Format::kE4m3>();
    } else if constexpr (kForm == Form::kMx) {
      smem_.residuals[own_block()][own_line()] = float_of((127 + code_ - kept_code()) << 23);
      factor_.format != Format::kE4m3 ? widen_as<Format::kE5m2>() : widen_as<Format::kE4m3>();
    }
  }

  /// The i-th 16 of the warp's lines, for 16 steps of the stretch that starts at `step`.
  __device__ __forceinline__ void load(uint32_t (&pairs)[4], int i, int step, int slice) const {
    constexpr int kSixteenRows = 16 * kPanelRowBytes;
    const uint32_t address = matrix_address_ + (kQuantized ? 0 : step / kTileDepth % 2 * sizeof(Panels));
    if (colwise()) {
      load_matrices_transposed(pairs, (address ^ 32 * i) + slice * kSixteenRows);
    } else {
      load_matrices(pairs, (address ^ 32 * slice) + i * kSixteenRows);
    }
  }

  __device__ __forceinline__ void load(Fragments& fragments, int step, int slice) const {
#pragma unroll
    for (int i = 0; i < kWarpLines / 16; ++i) load(fragments[i], i, step, slice);
  }

  __device__ __forceinline__ float residual(int slice, int line) const {
    if constexpr (kQuantized) return smem_.residuals[slice * 16 / kBlock][line];
    return 1;
  }

 private:
  static constexpr int kItemBytes = kQuantized ? 1 : 2;

  /// Of this thread's elements, in a panel.
  __device__ __forceinline__ static int row() { return threadIdx.x / 4; }
  __device__ __forceinline__ static int column() { return threadIdx.x % 4 * 16; }
  /// Of this thread's scale.
  __device__ __forceinline__ static int own_line() { return threadIdx.x % kTileSide; }
  __device__ __forceinline__ static int own_block() { return threadIdx.x / kTileSide; }

  __device__ __forceinline__ bool colwise() const {
    return (kForm == Form::kMx || kForm == Form::kHalves) && factor_.colwise;
  }
  __device__ __forceinline__ bool has_scales_by_block() const { return factor_.scaling == Scaling::kRowsByBlock; }
  __device__ __forceinline__ int kept_code() const { return clamp(code_, kLowestCode, kHighestCode); }

  __device__ __forceinline__ static Words<4>& chunk(Panels& panels, int panel, int half) {
    return panels[panel][row()][(column() / 8 + half) ^ row() % 8];
  }

  __device__ __forceinline__ Words<4>& destination(int step, int panel, int part) const {
    if constexpr (kQuantized) {
      return smem_.arriving[panel][threadIdx.x];
    } else {
      return chunk(step / kTileDepth % 2 == 0 ? smem_.panels : smem_.next_panels, panel, part);
    }
  }

  template <Format kFormat>
  __device__ __forceinline__ void widen_as() const {
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const Words<4> bytes = smem_.arriving[panel][threadIdx.x];
      if constexpr (kForm == Form::kBlockwise) {
        for (int half = 0; half < 2; ++half) chunk(smem_.panels, panel, half) = to_bf16<kFormat>(&bytes.word[2 * half]);
        continue;
      }
      const uint32_t row_scale = smem_.scales[column() / kBlock][panel * kPanelSide + row()] * 0x00010001U;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Words<4> scales = {row_scale, row_scale, row_scale, row_scale};
        if (colwise()) {
          scales =
              reinterpret_cast<const Words<4>*>(&smem_.scales[row() / kBlock][panel * kPanelSide + column()])[half];
        }
        Words<4> pairs = to_bf16<kFormat>(&bytes.word[2 * half]);
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs.word[i] = multiply_bf16_pairs(pairs.word[i], scales.word[i]);
        chunk(smem_.panels, panel, half) = pairs;
      }
    }
  }

  /// Eight elements as bf16, which is exact.
  template <Format kFormat>
  __device__ __forceinline__ static Words<4> to_bf16(const uint32_t* words) {
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t spread = __byte_perm(words[i / 2], 0, i % 2 == 0 ? 0x1404 : 0x3424);
      float2 values;
      if constexpr (kFormat == Format::kE5m2) {
        values = Fp16::unpack(spread);
      } else if constexpr (fp8::kHasInstructions) {
        values = Fp16::unpack(fp8::to_fp16_pair<Format::kE4m3>(words[i / 2] >> 16 * (i % 2)));
      } else {
        // As fp16 these fields are worth 2^-8 of the element. Only those of NaN carry into the exponent's top bit.
        const uint32_t fields = (spread & 0x7F007F00) >> 1;
        values = Fp16::unpack((spread & 0x80008000) | fields | ((fields + 0x00800080) & 0x40004000));
        values = {values.x * 256, values.y * 256};
      }
      pairs.word[i] = __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
    }
    return pairs;
  }

  const FactorParams& factor_;
  FactorSmem<kQuantized>& smem_;
  const int& k_;
  int end_;
  int lines_;
  const unsigned char* from_;
  const unsigned char* scales_;
  uint32_t matrix_address_;
  int code_ = 127;
  float scale_ = 0;
};

/// A warp's part of the tile.
class WarpSums {
 public:
  __device__ __forceinline__ static int row() { return threadIdx.x / 128 * kWarpRows; }
  __device__ __forceinline__ static int column() { return threadIdx.x / 32 % 4 * kWarpColumns; }

  /// Adds 16 steps of k.
  template <class Element, class LoaderA, class LoaderB>
  __device__ __forceinline__ void add(const LoaderA& a, const LoaderB& b, int step, int slice) {
    typename LoaderA::Fragments a_pairs;
    typename LoaderB::Fragments b_pairs;
    a.load(a_pairs, step, slice);
    b.load(b_pairs, step, slice);
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        mma<Element>(sums_[i][j], a_pairs[i], b_pairs[j / 2][j % 2 * 2], b_pairs[j / 2][j % 2 * 2 + 1]);
      }
    }
  }

  /// Adds kSlices times 16 steps, times the residual scales that they share. There are registers for 16 by 16 at once.
  template <int kSlices, class LoaderA, class LoaderB>
  __device__ __forceinline__ void add_scaled(const LoaderA& a, const LoaderB& b, int step, int first_slice) {
#pragma unroll
    for (int j = 0; j < kWarpColumns / 8; j += 2) {
      uint32_t b_pairs[kSlices][4];
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) b.load(b_pairs[slice], j / 2, step, first_slice + slice);
      float b_scales[2][2];
#pragma unroll
      for (int at = 0; at < 4; ++at) b_scales[at / 2][at % 2] = b.residual(first_slice, column_of(j + at / 2, at));
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i) {
        float own[2][4] = {};
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
          uint32_t a_pairs[4];
          a.load(a_pairs, i, step, first_slice + slice);
          for (int half = 0; half < 2; ++half) {
            mma<Bf16>(own[half], a_pairs, b_pairs[slice][2 * half], b_pairs[slice][2 * half + 1]);
          }
        }
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          const float scale = a.residual(first_slice, row_of(i, at % 4)) * b_scales[at / 4][at % 2];
          sums_[i][j + at / 4][at % 4] += own[at / 4][at % 4] * scale;
        }
      }
    }
  }

  __device__ __forceinline__ void store(Smem& smem) const {
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
#pragma unroll
        for (int at = 0; at < 4; at += 2) {
          *reinterpret_cast<float2*>(&smem.sums[row_of(i, at)][column_of(j, at)]) = {sums_[i][j][at],
                                                                                     sums_[i][j][at + 1]};
        }
      }
    }
  }

 private:
  __device__ __forceinline__ static int row_of(int i, int at) {
    return row() + 16 * i + 8 * (at / 2) + lane_index() / 4;
  }
  __device__ __forceinline__ static int column_of(int j, int at) {
    return column() + 8 * j + lane_index() % 4 * 2 + at % 2;
  }

  float sums_[kWarpRows / 16][kWarpColumns / 8][4] = {};
};

/// Leaves the tile in smem.sums, for every thread to read.
template <Form kFormA, Form kFormB, class Element = Bf16>
__device__ __forceinline__ void sum_tile(const ProductParams& params, const Tile& tile, Smem& smem) {
  constexpr int kSlices = kTileDepth / 16;
  struct Factors {
    FactorSmem<kIsQuantized<kFormA>> a;
    FactorSmem<kIsQuantized<kFormB>> b;
  };
  static_assert(sizeof(Factors) <= sizeof(Smem));
  Factors& factors = reinterpret_cast<Factors&>(smem);
  WarpSums sums;
  FactorLoader<kFormA, true> a(params.a, params.k, tile, sums.row(), factors.a);
  FactorLoader<kFormB, false> b(params.b, params.k, tile, sums.column(), factors.b);
  const bool has_work = sums.row() < tile.rows && sums.column() < tile.columns;
  // The first trip only fetches.
#pragma unroll 1
  for (int step = tile.first_term - kTileDepth; step < tile.end_term; step += kTileDepth) {
    bool has_residuals = false;
    if (step >= tile.first_term) {
      wait_for_copies<0>();
      has_residuals = __syncthreads_or(a.share_scale() | b.share_scale());
      a.widen();
      b.widen();
    }
    if (step + kTileDepth < tile.end_term) {
      a.fetch(step + kTileDepth);
      b.fetch(step + kTileDepth);
      commit_copies();
    }
    if constexpr (a.kQuantized || b.kQuantized) __syncthreads();
    if (step < tile.first_term || !has_work) continue;
    if constexpr (kFormA == Form::kBlockwise) {
      sums.add_scaled<kSlices>(a, b, step, 0);
    } else if ((a.kQuantized || b.kQuantized) && has_residuals) {
#pragma unroll 1
      for (int slice = 0; slice < kSlices; slice += kBlock / 16) sums.add_scaled<kBlock / 16>(a, b, step, slice);
    } else {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) sums.add<Element>(a, b, step, slice);
    }
  }
  __syncthreads();
  sums.store(smem);
  __syncthreads();
}

/// Stores the sums in the matrix `matrix` of c, whose shape is that of the product.
__device__ __forceinline__ void store_tile(const MatmulParams& params, Index matrix, const Tile& tile,
                                           const Smem& smem) {
  const Index n = params.product.b.lines;
  const int column = threadIdx.x % kTileSide;
  if (column >= tile.columns) return;
  const Index start = (matrix * params.product.a.lines + tile.row) * n + tile.column + column;
#pragma unroll 4
  for (int row = threadIdx.x / kTileSide; row < tile.rows; row += kThreads / kTileSide) {
    const float sum = smem.sums[row][column];
    if (params.type == Type::kFp32) {
      static_cast<float*>(params.c)[start + row * n] = sum;
    } else {
      const uint32_t pair = params.type == Type::kBf16 ? Bf16::pack(sum, 0) : Fp16::pack(sum, 0);
      static_cast<unsigned short*>(params.c)[start + row * n] = pair;
    }
  }
}

/// The whole kernel of a matmul.
template <Form kForm>
__device__ __forceinline__ void multiply(const MatmulParams& params) {
  Smem& smem = dynamic_smem<Smem>();
  const Tile tile(params.product);
  sum_tile<kForm, kForm>(params.product, tile, smem);
  store_tile(params, tile.entry, tile, smem);
}

}  // namespace cubind::mxfp8::portable
