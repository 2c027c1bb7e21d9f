// The prologue of RMSNorm and LayerNorm. The tiles of a cluster hold whole rows, and exchange sums.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/mxfp8/fused_params.cuh"

namespace cubind::mxfp8 {

/// A thread's part of gamma or beta. It is widened only when it is used, so that nothing waits for the load till then.
template <packed::Type kType, int kLength>
class Weights {
 public:
  /// `count` elements, and then zeros.
  __device__ __forceinline__ void load(const Byte* array, Index first, int count) {
    const Byte* from = array + first * (4 / kPerWord);
    if (count >= kLength && vector_io::misalignment(from, 4 * kRun) == 0) {
#pragma unroll
      for (int word = 0; word < kWords; word += kRun) {
        const Words<kRun> run = vector_io::load<kRun>(from + 4 * word);
#pragma unroll
        for (int i = 0; i < kRun; ++i) words_[word + i] = run.word[i];
      }
    } else {
      using Item = unsigned short;
#pragma unroll
      for (int half = 0; half < 2 * kWords; ++half) {
        if (half * kPerWord / 2 >= count) continue;
        words_[half / 2] |= unsigned{__ldg(reinterpret_cast<const Item*>(from) + half)} << 16 * (half % 2);
      }
    }
  }

  __device__ __forceinline__ float operator[](int at) const { return packed::element<kType>(words_, at); }

 private:
  static constexpr int kPerWord = packed::kPerWord<kType>;
  static constexpr int kWords = kLength / kPerWord;
  static constexpr int kRun = kWords < 4 ? kWords : 4;

  unsigned words_[kWords] = {};
};

/// With kCluster = 0, an earlier kernel has found the statistics. The tile waits in dynamic shared memory, which holds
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
    Moments of_warps[kWarpsAcross][Tile::kRows];
    Moments of_tiles[kCluster > 1 ? kCluster : 1][Tile::kRows];
    float4 shifts[kCenters ? Tile::kRows : 1];  ///< Four times minus the mean, as a product starts from it.
    float rstd[Tile::kRows];
    device::Barrier tiles_arrived;
  };

  /// The whole cluster calls this.
  __device__ __forceinline__ NormPrologue(const FusedParams& params, const Tile& tile, Smem& smem)
      : norm_(params.norm), tile_(tile), smem_(smem), slots_(first_slot()) {
    if constexpr (kCluster > 1) {
      if (threadIdx.x == 0) smem.tiles_arrived.init(1);
      // The card initializes a barrier on behalf of the whole warp, not of one lane.
      __syncthreads();
      if (threadIdx.x == 0) smem.tiles_arrived.arrive_expecting(sizeof(smem.of_tiles));
      __syncwarp();
      device::arrive_in_cluster();
    }
    start_loading(params.cast.x);
    const Index first = norm_.matrices_per_gamma.quotient(tile.matrix) * tile.n + tile.first_column + tile.left;
    gamma_.load(norm_.gamma.data, first, own_columns());
    if constexpr (kForm.beta) beta_.load(norm_.beta.data, first, own_columns());
    tile.prefetch(params.cast.x, params.cast.prefetch_rows);
    device::wait_for_copies<0>();
    if constexpr (kCluster > 0) {
      if constexpr (kSumsByProducts) {
        sum_by_products();
      } else {
        sum_within_warps();
      }
      __syncthreads();
    }
    if constexpr (kCluster > 1) device::wait_for_cluster();
    if (threadIdx.x < Tile::kRows) finish_row(tile.matrix * params.cast.matrices.m + tile.first_row + threadIdx.x);
    __syncthreads();
    if constexpr (kReadTwice) keep_results();
  }

  /// One of the thread's vectors, normalized, in fp32.
  __device__ __forceinline__ Words<kVector> operator[](int vector) const {
    if constexpr (!kReadTwice) return normalized(vector);
    const Words<4> first = vector_io::load_shared_anew(slot(vector));
    Words<kVector> result = kept_[vector];
#pragma unroll
    for (int at = 0; at < 4; ++at) result.word[at] = first.word[at];
    return result;
  }

 private:
  static constexpr bool kIsBf16 = Tile::kWide == packed::Type::kBf16;
  static constexpr bool kSumsByProducts = kIsBf16 && Tile::kWarpRows % 8 == 0 && (Tile::kWhole || !kCenters);
  static constexpr unsigned kOnes = 0x3F803F80;  ///< A pair of bf16.

  /// A thread has a slot for each vector that it loads.
  __device__ __forceinline__ static unsigned first_slot() { return device::shared_address(slots() + threadIdx.x); }
  __device__ __forceinline__ unsigned slot(int vector) const { return slots_ + vector * Tile::kThreads * 16; }
  __device__ __forceinline__ static Words<4>* slots() {
    extern __shared__ Words<4> tile_slots[];
    return tile_slots;
  }

  __device__ __forceinline__ void start_loading(const Byte* x) const {
    if constexpr (Tile::kAligned) {
      constexpr int kItemBytes = 16 / kVector;
      const Byte* from = x + (tile_.start + tile_.top * tile_.n + tile_.left) * kItemBytes;
#pragma unroll
      for (int i = 0; i < Tile::kThreadRows; ++i, from += tile_.n * (Tile::kLanesDown * kItemBytes)) {
        device::copy_async_or_zeros(slot(i), from, tile_.holds(i) ? 16 : 0);
      }
      device::commit_copies();
    } else {
      Words<4> vectors[Tile::kThreadRows];
      tile_.load(x, vectors);
#pragma unroll
      for (int i = 0; i < Tile::kThreadRows; ++i) slots()[i * Tile::kThreads + threadIdx.x] = vectors[i];
    }
  }

  __device__ __forceinline__ Words<kVector> normalized(int vector) const {
    const int row = tile_.row(vector);
    const Words<4> x = vector_io::load_shared_anew(slot(vector));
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

  /// The results are too many for the registers, so the first four of a vector take its place in shared memory.
  __device__ __forceinline__ void keep_results() {
#pragma unroll
    for (int i = 0; i < Tile::kThreadRows; ++i) {
      kept_[i] = normalized(i);
      const unsigned* words = kept_[i].word;
      slots()[i * Tile::kThreads + threadIdx.x] = {words[0], words[1], words[2], words[3]};
    }
  }

  /// How many of a vector's elements are inside the matrix.
  __device__ __forceinline__ int own_columns() const {
    return Tile::kAligned ? (tile_.holds_columns() ? kVector : 0) : tile_.columns - tile_.left;
  }

  /// Tensor cores add up 8 rows at a time: the product of the rows with themselves has their squares on its
  /// diagonal, and that with ones has their sums. Where a run of 64 values of bf16 is so close that subtracting the
  /// square of its mean cancels, both sums are exact.
  __device__ __forceinline__ void sum_by_products() const {
    constexpr int kRun = kCenters ? 64 : kWarpColumns;
    constexpr int kRuns = kWarpColumns / kRun;
    const unsigned lane = device::lane_index();
    const unsigned line = lane / 4;
    const bool is_odd = line % 2 == 1;
    const unsigned corner = slots_ - lane * 16;
    const unsigned own = corner + 16 * (line / Tile::kLanesDown * Tile::kThreads +
                                        line % Tile::kLanesDown * Tile::kLanesAcross + lane % 4);
    // Odd rows take the halves of 64 columns in the other order, from the other banks.
    const unsigned halves[2] = {own + (is_odd ? 64 : 0), own + (is_odd ? 0 : 64)};
    Moments* to = &smem_.of_warps[unsigned(tile_.left) / kWarpColumns][tile_.top - lane / Tile::kLanesAcross + line];
    __syncwarp();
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
          const Words<4> x = vector_io::load_shared_anew(
              halves[half % 2] + 16 * (band / Tile::kLanesDown * Tile::kThreads + 8 * (run + half / 2)));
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
      const Moments moments = join<kRun>(runs, kWarpColumns);
      if (lane % 4 == line / 2) to[band] = moments;
    }
  }

  /// LayerNorm adds up the distances from the first element that the warp has of a row. Unlike the elements themselves,
  /// those cannot be much larger than their spread.
  __device__ __forceinline__ void sum_within_warps() const {
    float origins[Tile::kThreadRows] = {};
    float sums[Tile::kThreadRows] = {};
    float squares[Tile::kThreadRows] = {};
#pragma unroll
    for (int i = 0; i < Tile::kThreadRows; ++i) {
      const Words<4> x = vector_io::load_shared_anew(slot(i));
      if (kCenters) origins[i] = __shfl_sync(~0U, packed::element<Tile::kWide>(x.word, 0), 0, Tile::kLanesAcross);
#pragma unroll
      for (int at = 0; at < kVector; ++at) {
        const bool is_inside = (Tile::kAligned ? 0 : at) < own_columns();
        const float distance = packed::element<Tile::kWide>(x.word, at) - (is_inside ? origins[i] : 0.0F);
        sums[i] = at == 0 ? distance : sums[i] + distance;
        squares[i] += distance * distance;
      }
    }
    const int vector = device::share_out_sums<1, Tile::kLanesAcross>(squares);
    const int warp = tile_.left / kWarpColumns;
    Moments moments = {0, squares[0]};
    if constexpr (kCenters) {
      device::share_out_sums<1, Tile::kLanesAcross>(sums);
      float origin = origins[0];
#pragma unroll
      for (int i = 1; i < Tile::kThreadRows; ++i) origin = i == vector ? origins[i] : origin;
      const float count = device::clamp(tile_.columns - warp * kWarpColumns, 1, kWarpColumns);
      moments = {sums[0] + count * origin, squares[0] - sums[0] * device::fast_reciprocal(count) * sums[0]};
    }
    if (device::lane_index() % Tile::kLanesAcross < Tile::kThreadRows)
      smem_.of_warps[warp][tile_.row(vector)] = moments;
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

  __device__ __forceinline__ void finish_row(Index row) const {
    const bool is_inside = threadIdx.x < tile_.rows;
    RowStats stats = {0, 0};
    if constexpr (kCluster > 0) {
      Moments moments = join<kWarpColumns>(smem_.of_warps, tile_.columns);
      if constexpr (kCluster > 1) {
        auto& ours = reinterpret_cast<float2&>(smem_.of_tiles[blockIdx.x % kCluster][threadIdx.x]);
#pragma unroll
        for (int rank = 0; rank < kCluster; ++rank) {
          device::send(rank, ours, float2{moments.sum, moments.squares}, smem_.tiles_arrived);
        }
        smem_.tiles_arrived.wait(0);
        moments = join<Tile::kColumns>(smem_.of_tiles, tile_.n);
      }
      const auto n = static_cast<float>(static_cast<int>(tile_.n));
      stats = {kCenters ? moments.sum / n : 0.0F, rsqrtf(moments.squares / n + norm_.epsilon)};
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
  unsigned slots_;
  Words<kVector> kept_[Tile::kThreadRows];
  Weights<kGamma, kVector> gamma_;
  Weights<kBeta, kVector> beta_;
};

}  // namespace cubind::mxfp8
