// The prologue of RMSNorm and LayerNorm. The thread blocks of a cluster hold whole rows, and exchange sums.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/ops/cast/gpu/operands.cuh"

namespace cubind::mxfp8 {

/// A thread's part of gamma or beta. It is widened only when it is used, so that nothing waits for the load till then.
template <packed::Type kType, int kLength>
class Weights {
 public:
  /// `count` elements, and then zeros.
  __device__ __forceinline__ void load(const Byte* array, Index corner, unsigned left, int count) {
    const Byte* from = array + corner * (4 / kPerWord) + left * (4 / kPerWord);
    const bool is_whole = count >= kLength && vector_io::misalignment(from, 4 * kRun) == 0;
#pragma unroll
    for (int word = 0; word < kWords; word += kRun) {
      const Words<kRun> run = is_whole
                                  ? vector_io::load<kRun>(from + 4 * word)
                                  : vector_io::load_bytes<kRun>(from + 4 * word, count * (4 / kPerWord) - 4 * word);
#pragma unroll
      for (int i = 0; i < kRun; ++i) words_[word + i] = run.word[i];
    }
  }

  __device__ __forceinline__ float operator[](int at) const { return packed::element<kType>(words_, at); }

 private:
  static constexpr int kPerWord = packed::kPerWord<kType>;
  static constexpr int kWords = kLength / kPerWord;
  static constexpr int kRun = kWords < 4 ? kWords : 4;

  unsigned words_[kWords] = {};
};

/// With kCluster = 0, an earlier kernel has found the statistics. The tiles wait in dynamic shared memory, which holds
/// more than the registers do, so that other thread blocks have work while one waits for its cluster.
/// kReadTwice says that the quantizer looks down the columns before it casts.
template <class Tile, Form kForm, int kCluster, bool kReadTwice, packed::Type kGamma, packed::Type kBeta>
class NormPrologue {
 public:
  static constexpr int kVector = Tile::kVector;
  static constexpr int kWarpColumns = Tile::kLanesAcross * kVector;
  static constexpr int kWarpsAcross = Tile::kColumns / kWarpColumns;
  static constexpr bool kCenters = kForm.norm == Normalization::kLayer;
  static_assert(Tile::kRows <= Tile::kThreads, "a thread finishes the statistics of one row");

  /// Of a run of columns. LayerNorm takes the squares about the run's own mean, so that nothing cancels.
  struct alignas(8) Moments {
    float sum;
    float squares;
  };

  struct Smem {
    Moments of_warps[Tile::kTiles * kWarpsAcross][Tile::kRows];
    Moments of_blocks[kCluster > 1 ? kCluster : 1][Tile::kRows];
    float4 shifts[kCenters ? Tile::kRows : 1];  ///< Four times minus the mean, as a product starts from it.
    float rstd[Tile::kRows];
    device::Barrier rows_arrived;
    device::Barrier blocks_arrived;
  };

  /// The whole cluster calls this.
  __device__ __forceinline__ NormPrologue(const FusedParams& params, const Tile& tile, Smem& smem)
      : norm_(params.norm),
        tile_(tile),
        smem_(smem),
        slots_(device::shared_address(own_slots())),
        weights_row_(device::uniform(norm_.matrices_per_gamma.quotient(tile.matrix))) {
    init_barriers();
    start_loading(params.cast.x);
    tile.prefetch(params.cast.x, params.cast.prefetch_rows);
    move_to(0);
    if constexpr (kLoadsInBulk) {
      smem.rows_arrived.wait(0);
    } else {
      device::wait_for_copies<0>();
    }
    if constexpr (kCluster > 0) {
      if constexpr (kSumsWithMma) __syncwarp();
#pragma unroll
      for (int number = 0; number < Tile::kTiles; ++number) {
        if constexpr (kSumsWithMma) {
          sum_with_mma(number);
        } else {
          sum_within_warps(number);
        }
      }
      __syncthreads();
    }
    if constexpr (kCluster > 1) exchange_moments();
    if (threadIdx.x < Tile::kRows) finish_row(tile.matrix * params.cast.matrices.m + tile.first_row + threadIdx.x);
    __syncthreads();
  }

  /// Vectors are of the thread block's first tile, until this names another.
  __device__ __forceinline__ void move_to(int number) {
    const Tile tile = tile_.to_right(number);
    const Index corner = weights_row_ * tile.n + tile.first_column;
    gamma_.load(norm_.gamma.data, corner, tile.left, own_columns(tile));
    if constexpr (kForm.beta) beta_.load(norm_.beta.data, corner, tile.left, own_columns(tile));
    current_ = number;
  }

  /// One of the thread's vectors, normalized, in fp32.
  __device__ __forceinline__ Words<kVector> operator[](int vector) const {
    if constexpr (!kReadTwice) return normalized(vector);
    const Words<4> first = vector_io::load_shared_anew(slots_ + 16 * slot(current_, vector));
    Words<kVector> result = kept_[vector];
#pragma unroll
    for (int at = 0; at < 4; ++at) result.word[at] = first.word[at];
    return result;
  }

  /// The first of two reads. The results are too many for the registers, so four of them take the vector's slot.
  __device__ __forceinline__ Words<kVector> preview(int vector) {
    kept_[vector] = normalized(vector);
    // No load passes a store to shared memory, so each store waits for the next vector's loads.
    if (vector > 0) stash(vector - 1);
    if (vector == Tile::kThreadRows - 1) stash(vector);
    return kept_[vector];
  }

 private:
  static constexpr bool kIsBf16 = Tile::kWide == packed::Type::kBf16;
  static constexpr bool kSumsWithMma = kIsBf16 && Tile::kWarpRows % 8 == 0 && (Tile::kWhole || !kCenters);
  /// Loads by threads would queue up in front of the other thread blocks' shuffles and reads of shared memory.
  static constexpr bool kLoadsInBulk = Tile::kAligned && __CUDA_ARCH__ >= 900;
  static constexpr int kItemBytes = 16 / kVector;
  static constexpr int kRowSlots = Tile::kBlockColumns / kVector;
  static constexpr unsigned kOnes = 0x3F803F80;  ///< A pair of bf16.

  /// The tiles lie in shared memory as in the matrix. This is the place of a thread's vector, counted from its first.
  __device__ __forceinline__ static int slot(int number, int vector) {
    return vector * Tile::kRowStep * kRowSlots + number * (Tile::kColumns / kVector);
  }
  __device__ __forceinline__ static Words<4>* all_slots() {
    // Off a multiple of 128 bytes, cp.async asks L2 for each sector on its own.
    extern __shared__ __align__(128) Words<4> slots[];
    return slots;
  }
  __device__ __forceinline__ Words<4>* own_slots() const {
    return all_slots() + (tile_.top * kRowSlots + unsigned(tile_.left) / kVector);
  }

  __device__ __forceinline__ void init_barriers() const {
    if constexpr (kLoadsInBulk || kCluster > 1) {
      if (threadIdx.x == 0) {
        smem_.rows_arrived.init(1);
        smem_.blocks_arrived.init(1);
      }
      // The card initializes a barrier on behalf of the whole warp, not of one lane.
      __syncthreads();
      if (threadIdx.x == 0) {
        if (kLoadsInBulk) smem_.rows_arrived.arrive_expecting(tile_.rows * tile_.block_columns() * kItemBytes);
        if (kCluster > 1) smem_.blocks_arrived.arrive_expecting(sizeof(smem_.of_blocks));
      }
      __syncwarp();
      if constexpr (kCluster > 1) device::arrive_in_cluster();
    }
  }

  /// What lies outside the matrix is zero.
  __device__ __forceinline__ void start_loading(const Byte* x) const {
    if constexpr (kLoadsInBulk) {
      if (const int row = Tile::bulk_copy_row(); row < tile_.rows && tile_.columns > 0) {
        device::load_bytes({all_slots() + row * kRowSlots, smem_.rows_arrived},
                           x + (tile_.start + row * tile_.n) * kItemBytes, tile_.block_columns() * kItemBytes);
      }
    }
#pragma unroll
    for (int number = 0; number < Tile::kTiles; ++number) {
      const Tile tile = tile_.to_right(number);
      Words<4> vectors[Tile::kThreadRows] = {};
      if constexpr (!Tile::kAligned) tile.load(x, vectors);
#pragma unroll
      for (int i = 0; i < Tile::kThreadRows; ++i) {
        if (!Tile::kAligned || !tile.holds(i)) {
          own_slots()[slot(number, i)] = vectors[i];
        } else if constexpr (!kLoadsInBulk) {
          device::copy_async(slots_ + 16 * slot(number, i),
                             x + (tile.start + tile.row(i) * tile.n + tile.left) * kItemBytes);
        }
      }
    }
    if constexpr (!kLoadsInBulk) device::commit_copies();
  }

  __device__ __forceinline__ Words<kVector> normalized(int vector) const {
    const int row = tile_.row(vector);
    const Words<4> x = own_slots()[slot(current_, vector)];
    float values[kVector];
    center(x, row, values);
    Words<kVector> result;
#pragma unroll
    for (int at = 0; at < kVector; ++at) {
      result.word[at] = __float_as_uint(normalize(kForm, values[at], {0, smem_.rstd[row]}, gamma_[at], beta_[at]));
    }
    return result;
  }

  /// A product with the identity widens four elements and subtracts the mean, in one instruction instead of eight. It
  /// spreads Inf and NaN along a row, as the mean does anyway.
  __device__ __forceinline__ void center(const Words<4>& x, int row, float (&values)[kVector]) const {
    if constexpr (kCenters && kIsBf16) {
      const float4 loaded = smem_.shifts[row];
      const float shifts[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      const int line = device::lane_index() / 4;
      const unsigned identity = line / 2 == device::lane_index() % 4 ? (kOnes >> 16) << 16 * (line % 2) : 0;
#pragma unroll
      for (int at = 0; at < kVector; ++at) values[at] = shifts[at % 4];
      device::mma_k8(values, x.word, identity);
      device::mma_k8(values + 4, x.word + 2, identity);
    } else {
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        values[at] = packed::element<Tile::kWide>(x.word, at);
        if (kCenters) values[at] += smem_.shifts[row].x;
      }
    }
  }

  __device__ __forceinline__ void stash(int vector) const {
    const unsigned* words = kept_[vector].word;
    own_slots()[slot(current_, vector)] = {words[0], words[1], words[2], words[3]};
  }

  /// How many of a vector's elements are inside the matrix.
  __device__ __forceinline__ static int own_columns(const Tile& tile) {
    return Tile::kAligned ? (tile.holds_columns() ? kVector : 0) : tile.columns - tile.left;
  }

  /// Tensor cores add up 8 rows at a time: the product of the rows with themselves has their squares on its
  /// diagonal, and that with ones has their sums. Where a run of 64 values of bf16 is so close that subtracting the
  /// square of its mean cancels, both sums are exact.
  __device__ __forceinline__ void sum_with_mma(int number) const {
    constexpr int kRun = kCenters ? 64 : kWarpColumns;
    constexpr int kRuns = kWarpColumns / kRun;
    const unsigned lane = device::lane_index();
    const unsigned line = lane / 4;
    const bool is_odd = line % 2 == 1;
    const unsigned down = line - lane / Tile::kLanesAcross;
    const unsigned own = slots_ + 16 * (slot(number, 0) + down * kRowSlots + lane % 4 - lane % Tile::kLanesAcross);
    // Odd rows take the halves of 64 columns in the other order, from the other banks.
    const unsigned halves[2] = {own + (is_odd ? 64 : 0), own + (is_odd ? 0 : 64)};
    const unsigned warp = number * kWarpsAcross + unsigned(tile_.left) / kWarpColumns;
    Moments* to = &smem_.of_warps[warp][tile_.top + down];
    // A store to shared memory in between would keep the bands from overlapping.
    Moments of_bands[(Tile::kWarpRows + 7) / 8];
#pragma unroll
    for (int band = 0; band < Tile::kWarpRows; band += 8) {
      Moments runs[kRuns];
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        float sums[4] = {};
        float upper[4] = {};
        float lower[4] = {};
#pragma unroll
        for (int half = 0; half < kRun / 32; ++half) {
          const Words<4> x =
              vector_io::load_shared_anew(halves[half % 2] + 16 * (band * kRowSlots + 8 * (run + half / 2)));
#pragma unroll
          for (int word = 0; word < 4; word += 2) {
            device::mma_k8(upper, x.word + word, x.word[word]);
            device::mma_k8(lower, x.word + word, x.word[word + 1]);
          }
          if (kCenters) device::mma<device::Bf16>(sums, x.word, kOnes, kOnes);
        }
        runs[run] = {sums[0] + sums[2], is_odd ? upper[1] + lower[3] : upper[0] + lower[2]};
        if (kCenters) runs[run].squares = fmaf(runs[run].sum * (-1.0F / kRun), runs[run].sum, runs[run].squares);
      }
      of_bands[band / 8] = join<kRun>(runs, kWarpColumns);
    }
#pragma unroll
    for (int band = 0; band < Tile::kWarpRows; band += 8) {
      if (lane % 4 == line / 2) to[band] = of_bands[band / 8];
    }
  }

  /// LayerNorm adds up the distances from the first element that the warp has of a row. Unlike the elements themselves,
  /// those cannot be much larger than their spread.
  __device__ __forceinline__ void sum_within_warps(int number) const {
    using Rows = device::ReduceScatter<1, Tile::kLanesAcross, Tile::kThreadRows>;
    const Tile tile = tile_.to_right(number);
    float origins[Tile::kThreadRows] = {};
    float sums[Tile::kThreadRows] = {};
    float squares[Tile::kThreadRows] = {};
#pragma unroll
    for (int i = 0; i < Tile::kThreadRows; ++i) {
      const Words<4> x = own_slots()[slot(number, i)];
      if (kCenters) origins[i] = __shfl_sync(~0U, packed::element<Tile::kWide>(x.word, 0), 0, Tile::kLanesAcross);
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        const bool is_inside = (Tile::kAligned ? 0 : at) < own_columns(tile);
        const float distance = packed::element<Tile::kWide>(x.word, at) - (is_inside ? origins[i] : 0.0F);
        sums[i] = at == 0 ? distance : sums[i] + distance;
        squares[i] += distance * distance;
      }
    }
    Rows::sum(squares);
    const int vector = Rows::first();
    const int warp = tile_.left / kWarpColumns;
    Moments moments = {0, squares[0]};
    if constexpr (kCenters) {
      Rows::sum(sums);
      float origin = origins[0];
#pragma unroll
      for (int i = 1; i < Tile::kThreadRows; ++i) origin = i == vector ? origins[i] : origin;
      const float count = device::clamp(tile.columns - warp * kWarpColumns, 1, kWarpColumns);
      moments = {sums[0] + count * origin, squares[0] - sums[0] * device::fast_reciprocal(count) * sums[0]};
    }
    if (Rows::is_owner()) smem_.of_warps[number * kWarpsAcross + warp][tile.row(vector)] = moments;
  }

  /// Of a row, from runs of kRun columns, of which `columns` exist in all.
  template <int kRun, int kParts>
  __device__ __forceinline__ static Moments join(const Moments (&parts)[kParts], int columns) {
    Moments whole = parts[0];
#pragma unroll
    for (int part = 1; part < kParts; ++part) {
      if (kCenters) whole.sum += parts[part].sum;
      whole.squares += parts[part].squares;
    }
    if constexpr (kCenters && kParts > 1) {
      const float mean = whole.sum * (Tile::kWhole ? 1.0F / (kRun * kParts) : device::fast_reciprocal(max(columns, 1)));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const float count = Tile::kWhole ? kRun : device::clamp(columns - part * kRun, 0, kRun);
        const float excess = parts[part].sum - count * mean;
        whole.squares += excess * (Tile::kWhole ? 1.0F / kRun : device::fast_reciprocal(fmaxf(count, 1))) * excess;
      }
    }
    return whole;
  }

  /// The same for this thread's row.
  template <int kRun, int kParts>
  __device__ __forceinline__ static Moments join(const Moments (&of_rows)[kParts][Tile::kRows], int columns) {
    Moments parts[kParts];
#pragma unroll
    for (int part = 0; part < kParts; ++part) parts[part] = of_rows[part][threadIdx.x];
    return join<kRun>(parts, columns);
  }

  __device__ __forceinline__ Moments moments_of_block() const {
    return join<kWarpColumns>(smem_.of_warps, tile_.block_columns());
  }

  __device__ __forceinline__ void exchange_moments() const {
    static_assert(kCluster <= 1 || Tile::kRows <= 32, "the first warp has all the rows");
    device::wait_for_cluster();
    if (threadIdx.x >= 32) return;
    if (threadIdx.x < Tile::kRows) {
      const Moments moments = moments_of_block();
      auto& ours = reinterpret_cast<float2&>(smem_.of_blocks[blockIdx.x % kCluster][threadIdx.x]);
#pragma unroll
      for (int rank = 0; rank < kCluster; ++rank) {
        device::send(rank, ours, float2{moments.sum, moments.squares}, smem_.blocks_arrived);
      }
    }
    // The whole warp waits. Lanes that wait alone yield to the others, and ptxas does not always gather a warp again
    // before the next __syncthreads.
    __syncwarp();
    smem_.blocks_arrived.wait(0);
    __syncwarp();
  }

  __device__ __forceinline__ void finish_row(Index row) const {
    const bool is_inside = threadIdx.x < tile_.rows;
    RowStats stats = {0, 0};
    if constexpr (kCluster > 0) {
      const Moments moments = kCluster > 1 ? join<Tile::kBlockColumns>(smem_.of_blocks, tile_.n) : moments_of_block();
      const auto n = static_cast<float>(static_cast<int>(tile_.n));
      stats = {kCenters ? moments.sum / n : 0.0F, rsqrtf(moments.squares * (1.0F / n) + norm_.epsilon)};
      if (is_inside && tile_.first_column == 0 && norm_.rstd != nullptr) {
        if (kCenters) norm_.mean[row] = stats.mean;
        norm_.rstd[row] = stats.rstd;
      }
    } else if (is_inside) {
      stats = {kCenters ? norm_.mean[row] : 0.0F, norm_.rstd[row]};
    }
    // A row outside the matrix would come out as beta. As NaN, it counts for no scale.
    if (!is_inside) stats.rstd = __uint_as_float(0x7FFFFFFF);
    if (kCenters) smem_.shifts[threadIdx.x] = {-stats.mean, -stats.mean, -stats.mean, -stats.mean};
    smem_.rstd[threadIdx.x] = stats.rstd;
  }

  const NormParams& norm_;
  const Tile& tile_;
  Smem& smem_;
  unsigned slots_;        ///< The address of own_slots().
  unsigned weights_row_;  ///< Under vmap, gamma and beta have rows.
  int current_ = 0;
  Words<kVector> kept_[Tile::kThreadRows];
  Weights<kGamma, kVector> gamma_;
  Weights<kBeta, kVector> beta_;
};

}  // namespace cubind::mxfp8
