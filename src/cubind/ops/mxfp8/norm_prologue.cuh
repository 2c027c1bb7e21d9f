// The prologue of RMSNorm and LayerNorm. The tiles of a cluster hold whole rows, and exchange sums.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/mxfp8/fused_params.cuh"

namespace cubind::mxfp8 {

/// With kCluster = 0, an earlier kernel has found the statistics. The tile waits in dynamic shared memory, which holds
/// more than the registers do, so that other thread blocks have work while one waits for its cluster.
/// kReadTwice says that the quantizer looks down the columns before it casts.
template <class Tile, Form kForm, int kCluster, bool kReadTwice>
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
    alignas(8) RowStats stats[Tile::kRows];
    device::Barrier tiles_arrived;
  };

  /// The whole cluster calls this.
  __device__ __forceinline__ NormPrologue(const FusedParams& params, const Tile& tile, Smem& smem)
      : norm_(params.norm), tile_(tile), smem_(smem), slots_(first_slot()) {
    if constexpr (kCluster > 1) {
      if (threadIdx.x == 0) {
        smem.tiles_arrived.init(1);
        smem.tiles_arrived.arrive_expecting(sizeof(smem.of_tiles));
      }
      __syncwarp();
      device::arrive_in_cluster();
    }
    start_loading(params.cast.x);
    tile.prefetch(params.cast.x, params.prefetch_rows);
    const Index first = norm_.matrices_per_gamma.quotient(tile.matrix) * tile.n + tile.first_column + tile.left;
    norm_.gamma.load(first, own_columns(), gamma_);
    if constexpr (kForm.beta) norm_.beta.load(first, own_columns(), beta_);
    device::wait_for_copies<0>();
    if constexpr (kCluster > 0) {
      sum_within_warps();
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
  /// A thread reads only the vectors that it has loaded itself.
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
    const RowStats stats = smem_.stats[tile_.row(vector)];
    const Words<4> x = vector_io::load_shared_anew(slot(vector));
    Words<kVector> result;
#pragma unroll
    for (int at = 0; at < kVector; ++at) {
      const float value = packed::element<Tile::kWide>(x.word, at);
      result.word[at] = __float_as_uint(normalize(kForm, value, stats, gamma_[at], beta_[at]));
    }
    return result;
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
    return Tile::kAligned ? (tile_.left < tile_.columns ? kVector : 0) : tile_.columns - tile_.left;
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

  /// Joins this thread's row from runs of kRun columns, of which `columns` exist in all.
  template <int kRun, int kParts>
  __device__ __forceinline__ static Moments join(const Moments (&parts)[kParts][Tile::kRows], int columns) {
    Moments whole = {0, 0};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      if (kCenters) whole.sum += parts[part][threadIdx.x].sum;
      whole.squares += parts[part][threadIdx.x].squares;
    }
    if constexpr (kCenters && kParts > 1) {
      const float mean = whole.sum * device::fast_reciprocal(max(columns, 1));
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const float count = device::clamp(columns - part * kRun, 0, kRun);
        const float excess = parts[part][threadIdx.x].sum - count * mean;
        whole.squares += excess * device::fast_reciprocal(fmaxf(count, 1)) * excess;
      }
    }
    return whole;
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
      stats = {kCenters ? moments.sum / n : 0.0F, 1.0F / sqrtf(moments.squares / n + norm_.epsilon)};
      if (is_inside && tile_.first_column == 0 && norm_.rstd != nullptr) {
        if (kCenters) norm_.mean[row] = stats.mean;
        norm_.rstd[row] = stats.rstd;
      }
    } else if (is_inside) {
      stats = {kCenters ? norm_.mean[row] : 0.0F, norm_.rstd[row]};
    }
    // A row outside the matrix would come out as beta. As NaN, it counts for no scale.
    if (!is_inside) stats.rstd = __uint_as_float(0x7FFFFFFF);
    smem_.stats[threadIdx.x] = stats;
  }

  const NormParams& norm_;
  const Tile& tile_;
  Smem& smem_;
  unsigned slots_;
  Words<kVector> kept_[Tile::kThreadRows];
  float gamma_[kVector];
  float beta_[kVector] = {};
};

}  // namespace cubind::mxfp8
