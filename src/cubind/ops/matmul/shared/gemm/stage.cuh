// What one step of the main loop has in shared memory, and how TMA loads it.
#pragma once

#include "cubind/device/tma.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/matmul/shared/gemm/scheduler.cuh"

namespace cubind::gemm {

/// A step's terms of kLines lines. In fp8, each 16-bit element of the tile stands for two.
template <int kLines, bool kColwise>
struct Slab : OperandTile<Bf16, kColwise ? kPanelColumns : kLines, kColwise ? kLines : kPanelColumns> {
  /// It is loaded in boxes: halves, or panels if colwise.
  static constexpr int kBoxes = kColwise ? kLines / kPanelColumns : 2;
  static constexpr int kBoxLines = kLines / kBoxes;

  /// Boxes lie `distance` lines apart in memory. If `is_shared`, the blocks of the cluster take turns, and multicast.
  __device__ __forceinline__ void load(const TensorMap& map, OperandBarrier& done, bool is_shared, int line,
                                       int distance, int term, int matrix) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box, line += distance) {
      const OperandAddress to = kColwise ? this->at(box, 0) : this->at(0, box * kBoxLines);
      if (!is_shared) {
        load_box({to, done}, map, kColwise ? line : term, kColwise ? term : line, matrix);
      } else if (box % 2 == blockIdx.x % 2) {
        load_box_for_cluster<2>(to, done, map, kColwise ? line : term, kColwise ? term : line, matrix);
      }
    }
  }

  __device__ __forceinline__ auto operand(int first_line) const {
    if constexpr (kColwise) {
      return columns_of(*this, first_line / kPanelColumns);
    } else {
      return rows_of(*this, first_line);
    }
  }

  /// The shared address of the 16 bytes `chunk` of a row of a panel. A row is a line, or a term if colwise.
  __device__ __forceinline__ uint32_t chunk_address(int panel, int row, int chunk) const {
    return this->at(panel, row).address + (chunk ^ row % 8) * 16;
  }
};

template <class Config>
struct Stage {
  static constexpr int kTerms = Config::scaled ? kStepBytes : kStepBytes / 2;
  /// Groups of terms start and end anywhere in 16 bits.
  static constexpr bool kRagged = static_cast<Grouping>(Config::grouping) == Grouping::kTerms && !Config::scaled;

  Slab<kTileRows, Config::colwise_a> a;
  Slab<Config::columns, Config::colwise_b> b;

  /// A ragged group's last step starts with this many zeros, and ends with its last terms.
  __device__ __forceinline__ static int leading_zeros(const Work& work, int step) {
    return kRagged ? max((step + 1) * kTerms - work.terms, 0) : 0;
  }

  /// One thread calls it. It leaves out the operands that the copiers gather.
  __device__ __forceinline__ void load(const TensorMap& a_map, const TensorMap& b_map, const Params& params,
                                       const Work& work, int step, OperandBarrier& filled) {
    filled.arrive_expecting((Config::gathers_a ? 0 : sizeof(a)) + (Config::gathers_b ? 0 : sizeof(b)));
    // A ragged operand's map has a matrix of kTerms rows that starts at each row, and TMA gives zeros before it.
    const int first = work.first_term + step * kTerms;
    const int term = kRagged ? -leading_zeros(work, step) : first;
    if constexpr (!Config::gathers_a) {
      a.load(a_map, filled, Config::cluster > 1 && work.shares_a, work.row, a.kBoxLines, term,
             kRagged ? first : work.a_matrix);
    }
    if constexpr (!Config::gathers_b) {
      b.load(b_map, filled, Config::cluster > 1 && !work.shares_a, work.column,
             Config::gated ? params.b.lines / 2 : b.kBoxLines, term, kRagged ? first : work.b_matrix);
    }
  }
};

}  // namespace cubind::gemm
