// The main loop of a large product of bf16 operands. One warp loads, and two warpgroups sum 64 rows each. Each block of
// a cluster multicasts its part of b to the others.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/device/latency.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"
#include "cubind/ops/matmul/shared/sm90/scheduler.cuh"

namespace cubind::mxfp8::sm90 {

inline constexpr int kMathWarps = 8;

/// kTileDepth terms of kLines lines.
template <int kLines, bool kColwise>
struct Slab : OperandTile<Bf16, kColwise ? kTileDepth : kLines, kColwise ? kLines : kTileDepth> {
  /// Loads the rows of each panel that fall to this block, of kBlocks that share the slab.
  template <int kBlocks>
  __device__ __forceinline__ void load(const TensorMap& map, OperandBarrier& done, int matrix, int line, int term) {
    const int row = blockIdx.x % kBlocks * ((kColwise ? kTileDepth : kLines) / kBlocks);
#pragma unroll
    for (int panel = 0; panel < Slab::kPanels; ++panel) {
      load_box_for_cluster<kBlocks>(this->at(panel, row), done, map, (kColwise ? line : term) + panel * kPanelColumns,
                                    (kColwise ? term : line) + row, matrix);
    }
  }

  __device__ __forceinline__ auto operand(int first_line) const {
    if constexpr (kColwise) {
      return columns_of(*this, first_line / kPanelColumns);
    } else {
      return rows_of(*this, first_line);
    }
  }
};

/// Where a thread's sum lies in the result.
__device__ __forceinline__ Place place_in(Corner corner, int index) {
  return {corner.row + fragment_row() + index / 2 % 2 * 8,
          corner.column + fragment_column() + index / 4 * 8 + index % 2};
}

/// It lies in shared memory, with its barriers beside it.
template <class Config>
class Mainloop {
 public:
  static constexpr int kCluster = Config::cluster;
  using Barriers = OperandRing<Config::stages>;
  using Sums = float[Config::columns / 2];

  /// All threads of the cluster call it. After it, they may touch global memory.
  __device__ __forceinline__ static void start(Barriers& ring) {
    if (threadIdx.x == 0) ring.init(kMathWarps * kCluster);
    sync_cluster<kCluster>();
    wait_for_previous_kernel();
  }

  /// One warp calls it.
  __device__ __forceinline__ void load(Barriers& ring, const TensorMap& a, const TensorMap& b,
                                       const TileParams& params) {
    typename Barriers::Position at;
    unsigned entry = 0;  // Which is served by the first matrices.
    int a_matrix = 0;
    int b_matrix = 0;
    for_each_tile<Config>(params, [&](Corner corner) {
      if (corner.entry != entry) {
        entry = corner.entry;
        a_matrix = params.operands.a.tile_batch.matrix(entry);
        b_matrix = params.operands.b.tile_batch.matrix(entry);
      }
#pragma unroll 1
      for (unsigned term = 0; term < params.operands.k; term += kTileDepth, at.advance()) {
        ring.wait_until_free(at);
        if (!elect_one()) continue;
        OperandBarrier& filled = ring.filled(at.slot);
        filled.arrive_expecting(sizeof(Stage));
        stages_[at.slot].a.template load<1>(a, filled, a_matrix, corner.row, term);
        stages_[at.slot].b.template load<kCluster>(b, filled, b_matrix, corner.column, term);
      }
    });
    // The block must outlive the other blocks' arrivals on its barriers.
    for (int slot = 0; kCluster > 1 && slot < Config::stages; ++slot, at.advance()) ring.wait_until_free(at);
  }

  /// Each math warpgroup calls it, and runs `epilogue(corner, sums)` for its 64 rows of each tile.
  template <class Epilogue>
  __device__ __forceinline__ void sum(Barriers& ring, const TileParams& params, int warpgroup,
                                      Epilogue epilogue) const {
    const Operands& operands = params.operands;
    const int extremes = params.extremes == nullptr ? 0 : uniform(*params.extremes);
    const int steps = ceil_div(operands.k, kTileDepth);
    typename Barriers::Position at;
    for_each_tile<Config>(params, [&](Corner corner) {
      Sums sums;
      uint32_t slot = ring.take(at);
      multiply<false>(sums, slot, warpgroup);
#pragma unroll 1
      for (int step = 1; step < steps; ++step) {
        const uint32_t earlier = slot;
        slot = ring.take(at);
        multiply<true>(sums, slot, warpgroup);
        await_products<1>();
        release(ring, earlier);
      }
      await_products<0>(sums);
      release(ring, slot);
      corner.row += warpgroup * kFragmentRows;
      if (extremes != 0) {
        restore_sums(sums, operands, extremes, corner.entry, [&](int index) { return place_in(corner, index); });
      }
      epilogue(corner, sums);
    });
  }

 private:
  struct Stage {
    Slab<kTileRows, Config::colwise_a> a;
    Slab<Config::columns, Config::colwise_b> b;
  };

  template <bool kAdd>
  __device__ __forceinline__ void multiply(Sums& sums, uint32_t slot, int warpgroup) const {
    start_product<Bf16, kTileDepth, kAdd>(sums, stages_[slot].a.operand(warpgroup * kFragmentRows),
                                          stages_[slot].b.operand(0));
  }

  __device__ __forceinline__ static void release(Barriers& ring, uint32_t slot) {
    if constexpr (kCluster > 1) {
      if (lane_index() < kCluster) ring.release_to_block(lane_index(), slot);
    } else if (lane_index() == 0) {
      ring.release(slot);
    }
  }

  Stage stages_[Config::stages];
};

}  // namespace cubind::mxfp8::sm90
