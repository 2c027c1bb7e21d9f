// Stores an epilogue's values through shared memory.
#pragma once

#include "cubind/device/packed.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/ops/matmul/shared/gemm/scheduler.cuh"

namespace cubind::gemm {

using packed::Type;

/// kPieces pieces for each math warpgroup. A warp has its own 16 rows of them, so it waits for no other, and the last
/// pieces leave while the next tile is summed. A thread must call wait_for_bulk_reads before it exits.
template <int kPieces>
class Staging {
 public:
  /// A warpgroup stores the fragment of 64 rows at `row` and `column`, but for the rows from work.row_end on. kAligned
  /// says that the rows of `to` are multiples of 16 bytes, so that it has a map.
  template <Type kType, bool kAligned, int kCount>
  __device__ __forceinline__ void store(const Result& to, const Work& work, int row, int column,
                                        const float (&values)[kCount]) {
    constexpr int kPieceValues = kPieceRowBytes / 8 * packed::kPerWord<kType>;
    static_assert(kCount % kPieceValues == 0);
    auto& pieces = pieces_[threadIdx.x / kWarpgroupThreads % 2];
    const int warp_row = threadIdx.x / 32 % 4 * 16;
    const int matrix = work.c_matrix;
    const int rows = work.row_end - row - warp_row;
    // TMA stops at the end of the matrix, but not at that of a group.
    const bool by_tma = kAligned && uniform(rows >= 16 || work.row_end == to.rows) != 0;
#pragma unroll
    for (int piece = 0; piece < kCount / kPieceValues; ++piece, column += 2 * kPieceValues) {
      auto& panel = pieces.panels[piece % kPieces];
      const float* some = values + piece * kPieceValues;
      if (piece == 0) wait_for_bulk_reads();
      if (piece >= kPieces) wait_for_bulk_reads<kPieces - 1>();
      __syncwarp();
      if constexpr (kType == Type::kFp32) {
#pragma unroll
        for (int at = 0; at < kPieceValues; at += 2) {
          const int own_row = fragment_row() + at / 2 % 2 * 8;
          const int pair = at / 4 * 4 + lane_index() % 4;
          reinterpret_cast<float2*>(panel[own_row])[pair ^ own_row % 8 * 2] = {some[at], some[at + 1]};
        }
      } else {
        uint32_t pairs[kPieceValues / 2];
#pragma unroll
        for (int at = 0; at < kPieceValues; at += 2) pairs[at / 2] = packed::pack<kType>(some + at);
        store_fragment(pieces, 0, piece % kPieces, pairs);
      }
      if (by_tma) {
        store_box(to.map, panel[warp_row], column, row + warp_row, matrix);
      } else if constexpr (kAligned) {
        copy_out<uint4, kType>(to, panel[warp_row], matrix, row + warp_row, column, rows);
      } else if constexpr (kType == Type::kFp32) {
        copy_out<float, kType>(to, panel[warp_row], matrix, row + warp_row, column, rows);
      } else {
        copy_out<Bf16, kType>(to, panel[warp_row], matrix, row + warp_row, column, rows);
      }
    }
  }

 private:
  /// Copies up to 16 rows of a piece, a Unit at a time.
  template <class Unit, Type kType>
  __device__ __forceinline__ static void copy_out(const Result& to, const void* from, int matrix, int first_row,
                                                  int column, int rows) {
    constexpr int kItemBytes = 4 / packed::kPerWord<kType>;
    constexpr int kAcross = kPieceRowBytes / sizeof(Unit);
    constexpr int kLanes = kAcross < 32 ? kAcross : 32;
    const Index stride = Index{to.columns} * kItemBytes;
    char* corner = static_cast<char*>(to.data) + (Index{matrix} * to.rows + first_row) * stride;
    __syncwarp();
#pragma unroll(sizeof(Unit) == 16 ? 1 : 4)
    for (int row = lane_index() / kLanes; row < min(rows, 16); row += 32 / kLanes) {
#pragma unroll
      for (int first = 0; first < kAcross; first += kLanes) {
        const int byte = (first + lane_index() % kLanes) * sizeof(Unit);
        if (column + byte / kItemBytes >= to.columns) continue;
        const char* unit = static_cast<const char*>(from) + row * kPieceRowBytes + (byte ^ row % 8 * 16);
        *reinterpret_cast<Unit*>(corner + row * stride + Index{column} * kItemBytes + byte) =
            *reinterpret_cast<const Unit*>(unit);
      }
    }
  }

  Tile<Bf16, kFragmentRows, kPieces * kPanelColumns> pieces_[2];
};

}  // namespace cubind::gemm
