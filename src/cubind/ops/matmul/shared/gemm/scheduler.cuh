// The tile scheduler of the persistent products. One warp runs it, ahead of the others.
//
// The two blocks of a cluster take tiles one below the other, and share b. In the last of an odd number of rows of
// tiles they go side by side and share a, so that a short group wastes no tile.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/ops/matmul/shared/gemm/params.cuh"

namespace cubind::gemm {

using namespace cubind::device;

/// One tile of the result.
struct alignas(16) Work {
  int row;
  int row_end;  ///< Of its matrix or group. A tile that only keeps its cluster company has no rows.
  int column;
  int terms;  ///< With 0 its sums are 0. It is kNoWork after the last tile.
  int first_term;
  int a_matrix;
  int b_matrix;
  int c_matrix;
  int a_scales;  ///< The offsets of the scales of its matrices' first lines, for its first term.
  int b_scales;
  unsigned entry;  ///< Of the batch, or its group.
  bool shares_a;
};
inline constexpr int kNoWork = -1;

template <class Config>
class Scheduler {
 public:
  __device__ __forceinline__ explicit Scheduler(const Params& params)
      : params_(params), across_(ceil_div(params.b.lines, Config::columns)) {}

  /// A whole warp calls it. It runs `body(work)` for each of the block's tiles.
  template <class Body>
  __device__ __forceinline__ void for_each(Body body) const {
    const unsigned clusters = gridDim.x / kCluster;
    unsigned turn = blockIdx.x / kCluster;
    if constexpr (kGrouping == Grouping::kRows) {
      // Each lane looks at a group. The rows after the last group are one more, with no terms.
      const int groups = params_.entries + (params_.clears_leftover ? 1 : 0);
#pragma unroll 1
      for (int first = 0; first < groups; first += 32) {
        const int own = first + lane_index();
        const int start = params_.starts[min(own, params_.entries)];
        const int end = own < params_.entries ? params_.starts[own + 1] : own < groups ? params_.a.lines : start;
        const unsigned count = turns_of(end - start);
        const unsigned through = running_sum_of_lanes(count);
        const unsigned total = __shfl_sync(kWholeWarp, through, 31);
#pragma unroll 1
        for (; turn < total; turn += clusters) {
          const int lane = __ffs(__ballot_sync(kWholeWarp, turn < through)) - 1;
          body(work_of(first + lane, __shfl_sync(kWholeWarp, start, lane), __shfl_sync(kWholeWarp, end, lane),
                       turn - __shfl_sync(kWholeWarp, through - count, lane)));
        }
        turn -= total;
      }
    } else {
      const unsigned count = turns_of(params_.a.lines);
#pragma unroll 1
      for (; turn < count * params_.entries; turn += clusters) {
        body(work_of(turn / count, 0, params_.a.lines, turn % count));
      }
    }
  }

 private:
  static constexpr int kCluster = Config::cluster;
  static constexpr auto kGrouping = static_cast<Grouping>(Config::grouping);

  /// How many turns of a cluster a matrix takes.
  __device__ __forceinline__ unsigned turns_of(int rows) const {
    return ceil_div(ceil_div(rows, kTileRows) * across_, kCluster);
  }

  __device__ __forceinline__ Work work_of(unsigned entry, int start, int end, unsigned turn) const {
    Work work = tile_of(start, end, turn);
    work.entry = entry;
    work.terms = params_.k;
    work.c_matrix = kGrouping == Grouping::kRows ? 0 : entry;
    if constexpr (kGrouping == Grouping::kTerms) {
      const int* starts = Config::scaled ? params_.block_starts : params_.starts;
      work.first_term = starts[entry] * (Config::scaled ? kBlockTerms : 1);
      work.terms = starts[entry + 1] * (Config::scaled ? kBlockTerms : 1) - work.first_term;
      work.a_scales = starts[entry] * params_.a.scales.block_stride;
      work.b_scales = starts[entry] * params_.b.scales.block_stride;
    } else if (entry == params_.entries) {
      work.terms = 0;
    } else if (entry > 0) {  // The divisions would hold up the first loads.
      work.a_matrix = params_.a.batch.matrix(entry);
      work.b_matrix = params_.b.batch.matrix(entry);
      if constexpr (Config::scaled) {
        work.a_scales = params_.a.scales.batch.matrix(entry) * params_.a.scales.matrix_stride;
        work.b_scales = params_.b.scales.batch.matrix(entry) * params_.b.scales.matrix_stride;
      }
    }
    return work;
  }

  __device__ __forceinline__ Work tile_of(int start, int end, unsigned turn) const {
    const unsigned rank = blockIdx.x % kCluster;
    const unsigned tiles = ceil_div(end - start, kTileRows);
    const unsigned down = tiles / kCluster;
    const unsigned band = params_.band;
    const unsigned last_top = (max(down, 1U) - 1) / band * band;
    const unsigned top = min(turn / across_ / band * band, last_top);
    const unsigned height = min(band, down - top);
    // The last band takes an odd row of tiles along, two columns at a time.
    const unsigned odd = top == last_top ? tiles % kCluster : 0;
    const unsigned period = 2 * height + odd;
    const unsigned place = (turn - top * across_) % period;
    const bool shares_a = place < odd;
    const unsigned right = shares_a ? rank : place - odd >= height ? 1 : 0;
    const unsigned column = (turn - top * across_) / period * 2 + right;
    const unsigned row = shares_a ? tiles - 1 : (top + place - odd - right * height) * kCluster + rank;
    Work work{};
    work.row = start + row * kTileRows;
    work.row_end = column < across_ ? end : work.row;
    work.column = column * (Config::gated ? Config::columns / 2 : Config::columns);
    work.shares_a = shares_a;
    return work;
  }

  const Params& params_;
  unsigned across_;
};

}  // namespace cubind::gemm
