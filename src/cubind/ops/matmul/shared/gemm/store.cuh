// Stores an epilogue's values through shared memory.
#pragma once

#include "cubind/device/packed.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/ops/matmul/shared/gemm/scheduler.cuh"

namespace cubind::gemm {

using packed::Type;

/// Where a warp's 16 rows of a fragment go.
struct Target {
  int matrix;
  int row;
  int column;
  int rows;  ///< How many of them to store, if fewer than 16. TMA stops at the end of a matrix, but not of a group.

  Target() = default;
  __device__ __forceinline__ Target(const Result& to, const Work& work, int first_row, int first_column)
      : matrix(work.c_matrix), row(first_row + threadIdx.x / 32 % 4 * 16), column(first_column) {
    rows = uniform(work.row_end == to.rows ? 16 : work.row_end - row);
  }
};

/// kPieces pieces for each math warpgroup. A warp has its own 16 rows of them, so it waits for no other, and the last
/// pieces leave while the next tile is summed. A thread must call wait_for_bulk_reads before it exits.
template <int kPieces>
class Staging {
 public:
  /// A thread's share of a piece.
  static constexpr int kWords = 16;

  /// A warpgroup stores the fragment of 64 rows at `row` and `column`, but for the rows from work.row_end on. kAligned
  /// says that the rows of `to` are multiples of 16 bytes, so that it has a map.
  template <Type kType, bool kAligned, int kCount>
  __device__ __forceinline__ void store(const Result& to, const Work& work, int row, int column,
                                        const float (&values)[kCount]) {
    constexpr int kPerWord = packed::kPerWord<kType>;
    static_assert(kCount % (kWords * kPerWord) == 0);
    Target target(to, work, row, column);
#pragma unroll
    for (int piece = 0; piece < kCount / (kWords * kPerWord); ++piece) {
      uint32_t words[kWords];
#pragma unroll
      for (int i = 0; i < kWords; ++i) words[i] = packed::pack<kType>(values + (piece * kWords + i) * kPerWord);
      if (piece == 0) wait_for_bulk_reads();
      if (piece >= kPieces) wait_for_bulk_reads<kPieces - 1>();
      fill<kType>(piece % kPieces, words);
      send<kType, kAligned>(piece % kPieces, to, target);
    }
  }

  /// TMA must have read what the piece `slot` held.
  template <Type kType>
  __device__ __forceinline__ void fill(int slot, const uint32_t (&words)[kWords]) {
    auto& pieces = own_pieces();
    __syncwarp();
    if constexpr (kType == Type::kFp32) {
#pragma unroll
      for (int at = 0; at < kWords; at += 2) {
        const int row = fragment_row() + at / 2 % 2 * 8;
        const int pair = at / 4 * 4 + lane_index() % 4;
        reinterpret_cast<uint2*>(pieces.at(slot, row))[pair ^ row % 8 * 2] = {words[at], words[at + 1]};
      }
    } else {
      store_fragment(pieces, 0, slot, words);
    }
  }

  /// It moves `target` on to the next piece.
  template <Type kType, bool kAligned>
  __device__ __forceinline__ void send(int slot, const Result& to, Target& target) {
    const void* from = own_pieces().at(slot, threadIdx.x / 32 % 4 * 16);
    if constexpr (kAligned) {
      if (target.rows >= 16) {
        store_box(to.map, from, target.column, target.row, target.matrix);
      } else {
        copy_out<uint4, kType>(to, target, from);
      }
    } else if constexpr (kType == Type::kFp32) {
      copy_out<float, kType>(to, target, from);
    } else {
      copy_out<Bf16, kType>(to, target, from);
    }
    __syncwarp();
    target.column += 2 * kWords * packed::kPerWord<kType>;
  }

 private:
  __device__ __forceinline__ auto& own_pieces() { return pieces_[threadIdx.x / kWarpgroupThreads % 2]; }

  /// Copies up to 16 rows of a piece, a Unit at a time.
  template <class Unit, Type kType>
  __device__ __forceinline__ static void copy_out(const Result& to, const Target& target, const void* from) {
    constexpr int kItemBytes = 4 / packed::kPerWord<kType>;
    constexpr int kAcross = kPieceRowBytes / sizeof(Unit);
    constexpr int kLanes = kAcross < 32 ? kAcross : 32;
    const Index stride = Index{to.columns} * kItemBytes;
    char* corner = static_cast<char*>(to.data) + (Index{target.matrix} * to.rows + target.row) * stride;
    const int rows = min(min(target.rows, 16), to.rows - target.row);
    __syncwarp();
#pragma unroll(sizeof(Unit) == 16 ? 1 : 4)
    for (int row = lane_index() / kLanes; row < rows; row += 32 / kLanes) {
#pragma unroll
      for (int first = 0; first < kAcross; first += kLanes) {
        const int byte = (first + lane_index() % kLanes) * sizeof(Unit);
        if (target.column + byte / kItemBytes >= to.columns) continue;
        const char* unit = static_cast<const char*>(from) + row * kPieceRowBytes + (byte ^ row % 8 * 16);
        *reinterpret_cast<Unit*>(corner + row * stride + Index{target.column} * kItemBytes + byte) =
            *reinterpret_cast<const Unit*>(unit);
      }
    }
  }

  Tile<Bf16, kFragmentRows, kPieces * kPanelColumns> pieces_[2];
};

/// Holds a fragment of 16-bit results in registers, and stores a piece of it in each step of the next tile. That hides
/// the epilogue as ping-pong does, but for tiles of any width.
template <Type kType, bool kAligned, int kCount>
class DeferredStore {
 public:
  __device__ __forceinline__ DeferredStore(Staging<1>& staging, const Result& to) : staging_(staging), to_(to) {}

  /// What it held before must have been stored.
  __device__ __forceinline__ void hold(const Work& work, int row, const float (&values)[kCount]) {
    target_ = Target(to_, work, row, work.column);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) words_[i / kWords][i % kWords] = packed::pack<kType>(values + 2 * i);
    left_ = kPieces;
  }

  __device__ __forceinline__ void step() {
    if (left_ == 0) return;
    wait_for_bulk_reads();
    // Registers cannot be indexed.
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (left_ == kPieces - piece) staging_.template fill<kType>(0, words_[piece]);
    }
    staging_.template send<kType, kAligned>(0, to_, target_);
    --left_;
  }

  __device__ __forceinline__ void finish() {
#pragma unroll 1
    while (left_ > 0) step();
  }

 private:
  static constexpr int kWords = Staging<1>::kWords;
  static constexpr int kPieces = kCount / 2 / kWords;

  Staging<1>& staging_;
  const Result& to_;
  Target target_;
  int left_ = 0;
  uint32_t words_[kPieces][kWords];
};

}  // namespace cubind::gemm
