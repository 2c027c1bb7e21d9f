// Sums one tile of a product with bf16 mma.sync.
//
// Elements are widened on their way to shared memory, and scaled once they are fragments: there a register holds two
// elements of one block, whichever way the operand lies in memory.
// A code that is not from kLowestCode to kHighestCode is clamped, and the rest of its scale is applied to the block's
// own sums.
#pragma once

#include "cubind/device/fp8.cuh"
#include "cubind/device/math.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/ops/mxfp8/product_kernels/tiling.cuh"
#include "cubind/ops/mxfp8/product_params.cuh"

namespace cubind::mxfp8::portable {

using namespace cubind::device;
using vector_io::Words;

inline constexpr int kPanelSide = 64;
inline constexpr int kPanelRowBytes = 2 * kPanelSide;
inline constexpr int kStageBlocks = kTileDepth / kBlock;
/// The lines of a and of b that a warp multiplies.
inline constexpr int kWarpRows = 64;
inline constexpr int kWarpColumns = 32;

struct ProductParams {
  FactorParams a;
  FactorParams b;
  int k;
};

/// kTileDepth steps of one factor.
struct FactorStage {
  /// bf16, in the order of global memory, with the 16-byte chunks of each row swizzled.
  unsigned char panels[kTileSide / kPanelSide][kPanelSide][kPanelRowBytes];
  uint32_t scale_pairs[kStageBlocks][kTileSide];  ///< By `scale_place`.
  float rests[kStageBlocks][kTileSide];
};

union Smem {
  struct Stage {
    FactorStage a, b;
  } stages[2];
  /// The spare columns keep a warp's stores in different banks.
  float sums[kTileSide][kTileSide + 8];
};
static_assert(sizeof(Smem) == kSmemBytes, "the Plan reserves a different size");

struct Tile {
  unsigned entry;
  int row;
  int column;
  int rows;
  int columns;

  /// Thread blocks go down bands of tiles, so that those that run together share their operands in L2.
  __device__ __forceinline__ explicit Tile(const ProductParams& params) {
    constexpr unsigned kBandTiles = 16;
    const unsigned down = ceil_div(params.a.lines, kTileSide);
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

/// Puts side by side the scales of the four lines, 8 apart, that a lane's fragments hold.
__device__ __forceinline__ int scale_place(int line) { return line / 32 * 32 + line % 8 * 4 + line / 8 % 4; }

/// Carries a thread's share of one factor from global memory, through registers, to a stage: 16 elements of each panel,
/// and one scale.
template <bool kQuantized>
class Carrier {
 public:
  __device__ __forceinline__ Carrier(const FactorParams& factor, int k, unsigned entry, int first_line)
      : factor_(factor), k_(k), first_line_(first_line) {
    const Index row = (colwise() ? 0 : first_line) + threadIdx.x / 4;
    const Index column = (colwise() ? first_line : 0) + threadIdx.x % 4 * 16;
    from_ = factor.data + (factor.data_start(entry, k) + row * factor.row_length(k) + column) * kItemBytes;
    if constexpr (kQuantized)
      codes_ = factor.scales_of(entry) + factor.code_offset(first_line + threadIdx.x % kTileSide, 0);
  }

  /// Starts the loads of the steps from `step` on, which are those after the last call's. What lies outside is zero.
  __device__ __forceinline__ void fetch(int step) {
    const Index row_bytes = Index{factor_.row_length(k_)} * kItemBytes;
    const bool aligned = ((reinterpret_cast<uint64_t>(factor_.data) | row_bytes) & 15) == 0;
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
      const int lines_left = factor_.lines - first_line_ - panel * kPanelSide;
      const bool has_row = static_cast<int>(threadIdx.x / 4) < (colwise() ? k_ - step : lines_left);
      const int elements = has_row ? (colwise() ? lines_left : k_ - step) - static_cast<int>(threadIdx.x % 4 * 16) : 0;
      const unsigned char* from = from_ + panel * kPanelSide * (colwise() ? 1 : row_bytes);
#pragma unroll
      for (int part = 0; part < kItemBytes; ++part) {
        const int size_bytes = min(elements, 16) * kItemBytes - 16 * part;
        vectors_[panel][part] = {};
        if (size_bytes <= 0) continue;
        vectors_[panel][part] =
            aligned ? vector_io::load<4>(from + 16 * part) : vector_io::load_bytes<4>(from + 16 * part, size_bytes);
      }
    }
    from_ += kTileDepth * (colwise() ? row_bytes : kItemBytes);
    if constexpr (kQuantized) {
      const int block = step / kBlock + threadIdx.x / kTileSide;
      const bool exists =
          first_line_ + static_cast<int>(threadIdx.x % kTileSide) < factor_.lines && block * kBlock < k_;
      code_ = exists ? __ldg(codes_ + factor_.code_offset(0, block)) : 127;
    }
  }

  /// Gives true if this thread's scale has a rest.
  __device__ __forceinline__ bool put(FactorStage& stage) const {
    if constexpr (!kQuantized) {
      put_elements(stage, [&](int panel, int half) { return vectors_[panel][half]; });
      return false;
    } else {
      if (factor_.e5m2) {
        put_elements(stage, [&](int panel, int half) { return widen<true>(&vectors_[panel][0].word[2 * half]); });
      } else {
        put_elements(stage, [&](int panel, int half) { return widen<false>(&vectors_[panel][0].word[2 * half]); });
      }
      const int kept = code_ == 255 ? 255 : clamp(code_, kLowestCode, kHighestCode);
      const int block = threadIdx.x / kTileSide;
      const int line = threadIdx.x % kTileSide;
      stage.scale_pairs[block][scale_place(line)] = kept == 255 ? 0x7FFF7FFF : kept * 0x00800080;
      stage.rests[block][line] = float_of((127 + code_ - kept) << 23);
      return kept != code_;
    }
  }

 private:
  static constexpr int kItemBytes = kQuantized ? 1 : 2;

  __device__ __forceinline__ bool colwise() const { return kQuantized && factor_.colwise; }

  template <class Chunk>
  __device__ __forceinline__ static void put_elements(FactorStage& stage, Chunk chunk) {
    const int row = threadIdx.x / 4;
#pragma unroll
    for (int panel = 0; panel < 2; ++panel) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        reinterpret_cast<Words<4>*>(stage.panels[panel][row])[(threadIdx.x % 4 * 2 + half) ^ (row % 8)] =
            chunk(panel, half);
      }
    }
  }

  /// Eight elements as bf16, which is exact.
  template <bool kE5m2>
  __device__ __forceinline__ static Words<4> widen(const uint32_t* words) {
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t spread = __byte_perm(words[i / 2], 0, i % 2 == 0 ? 0x1404 : 0x3424);
      float2 values;
      if constexpr (kE5m2) {
        values = Fp16::unpack(spread);
      } else if constexpr (fp8::kHasInstructions) {
        values = Fp16::unpack(fp8::to_fp16_pair<false>(words[i / 2] >> 16 * (i % 2)));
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
  int k_;
  int first_line_;
  const unsigned char* from_;
  const unsigned char* codes_;
  Words<4> vectors_[2][kItemBytes];
  int code_;
};

/// A warp's kLines lines of one factor, for 16 steps of k.
template <bool kQuantized, int kLines>
struct Fragments {
  uint32_t pairs[kLines / 16][4];

  __device__ __forceinline__ Fragments(const FactorStage& stage, bool colwise, int first_line, int slice) {
    const int lane = lane_index();
    const uint32_t panels = shared_address(stage.panels);
    if (kQuantized && colwise) {
      const int row = first_line / kPanelSide * kPanelSide + 16 * slice + lane / 16 * 8 + lane % 8;
#pragma unroll
      for (int i = 0; i < kLines / 16; ++i) {
        const int chunk = first_line % kPanelSide / 8 + 2 * i + lane / 8 % 2;
        load_matrices_transposed(pairs[i], panels + row * kPanelRowBytes + (chunk ^ lane % 8) * 16);
      }
    } else {
      const int chunk = 2 * slice + lane / 16;
#pragma unroll
      for (int i = 0; i < kLines / 16; ++i) {
        load_matrices(pairs[i], panels + (first_line + 16 * i + lane % 16) * kPanelRowBytes + (chunk ^ lane % 8) * 16);
      }
    }
    if constexpr (kQuantized) {
#pragma unroll
      for (int band = 0; band < kLines / 32; ++band) {
        const uint32_t* first = &stage.scale_pairs[slice / 2][first_line + 32 * band + scale_place(lane / 4)];
        const Words<4> scales = *reinterpret_cast<const Words<4>*>(first);
#pragma unroll
        for (int at = 0; at < 8; ++at) {
          uint32_t& pair = pairs[2 * band + at / 4][at % 4];
          pair = multiply_bf16_pairs(pair, scales.word[at / 4 * 2 + at % 2]);
        }
      }
    }
  }
};

/// A warp's part of the tile.
template <bool kQuantizedA, bool kQuantizedB>
class WarpSums {
 public:
  __device__ __forceinline__ static int row() { return threadIdx.x / 128 * kWarpRows; }
  __device__ __forceinline__ static int column() { return threadIdx.x / 32 % 4 * kWarpColumns; }

  /// Adds 16 steps of k.
  template <bool kWithRests>
  __device__ __forceinline__ void add(const ProductParams& params, const Smem::Stage& stage, int slice) {
    const Fragments<kQuantizedA, kWarpRows> a(stage.a, params.a.colwise, row(), slice);
    const Fragments<kQuantizedB, kWarpColumns> b(stage.b, params.b.colwise, column(), slice);
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        float own[4] = {};
        mma<Bf16>(kWithRests ? own : sums_[i][j], a.pairs[i], b.pairs[j / 2][j % 2], b.pairs[j / 2][2 + j % 2]);
#pragma unroll
        for (int at = 0; kWithRests && at < 4; ++at) {
          const float a_rest = kQuantizedA ? stage.a.rests[slice / 2][row_of(i, at)] : 1;
          sums_[i][j][at] += own[at] * (a_rest * stage.b.rests[slice / 2][column_of(j, at)]);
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
template <bool kQuantizedA, bool kQuantizedB>
__device__ __forceinline__ void sum_tile(const ProductParams& params, const Tile& tile, Smem& smem) {
  Carrier<kQuantizedA> a(params.a, params.k, tile.entry, tile.row);
  Carrier<kQuantizedB> b(params.b, params.k, tile.entry, tile.column);
  WarpSums<kQuantizedA, kQuantizedB> sums;
  const bool has_work = sums.row() < tile.rows && sums.column() < tile.columns;
  // Each trip multiplies what the last one fetched, while its own loads are in flight.
#pragma unroll 1
  for (int step = 0; step < params.k + kTileDepth; step += kTileDepth) {
    Smem::Stage& stage = smem.stages[step / kTileDepth % 2];
    const bool has_rests = step > 0 && __syncthreads_or(a.put(stage.a) | b.put(stage.b));
    a.fetch(step);
    b.fetch(step);
    if (step == 0 || !has_work) continue;
    if (kQuantizedB && has_rests) {
#pragma unroll 1
      for (int slice = 0; slice < kTileDepth / 16; ++slice) sums.template add<true>(params, stage, slice);
    } else {
#pragma unroll
      for (int slice = 0; slice < kTileDepth / 16; ++slice) sums.template add<false>(params, stage, slice);
    }
  }
  __syncthreads();
  sums.store(smem);
  __syncthreads();
}

}  // namespace cubind::mxfp8::portable
