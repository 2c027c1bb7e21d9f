// Stores an epilogue's values through shared memory.
#pragma once

#include "cubind/device/packed.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/device/vector_io.cuh"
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
      : matrix(work.c_matrix), row(first_row + uniform(threadIdx.x / 32 % 4 * 16)), column(first_column) {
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
    constexpr int kAll = kCount / (kWords * kPerWord);
    static_assert(kCount % (kWords * kPerWord) == 0);
    Target target(to, work, row, column);
    // A fence waits for the writes before it, so pieces share one.
#pragma unroll
    for (int first = 0; first < kAll; first += kPieces) {
      wait_for_bulk_reads();
#pragma unroll
      for (int piece = first; piece < min(first + kPieces, kAll); ++piece) {
        uint32_t words[kWords];
#pragma unroll
        for (int i = 0; i < kWords; ++i) words[i] = packed::pack<kType>(values + (piece * kWords + i) * kPerWord);
        fill<kType>(piece - first, words);
      }
      send<kType, kAligned>(min(kPieces, kAll - first), to, target);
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

  /// Stores the first `count` pieces, and moves `target` on past them.
  template <Type kType, bool kAligned>
  __device__ __forceinline__ void send(int count, const Result& to, Target& target) {
    constexpr int kColumns = 2 * kWords * packed::kPerWord<kType>;
    constexpr int kPieceBytes = kFragmentRows * kPieceRowBytes;
    const auto* from = reinterpret_cast<const char*>(own_pieces().at(0, uniform(threadIdx.x / 32 % 4 * 16)));
    if (kAligned && target.rows >= 16) {
      store_boxes(to.map, count, from, kPieceBytes, target.column, kColumns, target.row, target.matrix);
      target.column += count * kColumns;
    } else {
#pragma unroll 1
      for (int slot = 0; slot < count; ++slot, target.column += kColumns) {
        copy_out<4 / packed::kPerWord<kType>, kAligned>(to, target, from + slot * kPieceBytes);
      }
    }
    __syncwarp();
  }

 private:
  __device__ __forceinline__ auto& own_pieces() { return pieces_[uniform(threadIdx.x / kWarpgroupThreads) % 2]; }

  /// Copies up to 16 rows of a piece. Eight lanes take the aligned vectors of a row, and then the elements around them.
  template <int kItemBytes, bool kAligned>
  __device__ __forceinline__ static void copy_out(const Result& to, const Target& target, const char* from) {
    using Vector = vector_io::Words<4>;
    const int rows = min(min(target.rows, 16), to.rows - target.row);
    const int size_bytes = clamp(to.columns - target.column, 0, kPieceRowBytes / kItemBytes) * kItemBytes;
    const Index corner = (Index{target.matrix} * to.rows + target.row) * to.columns + target.column;
    const int own = lane_index() % 8;
    __syncwarp();
#pragma unroll(kAligned ? 1 : 4)
    for (int first = 0; first < 16; first += 4) {
      const int row = first + lane_index() / 8;
      char* line = static_cast<char*>(to.data) + (corner + Index{row} * to.columns) * kItemBytes;
      const auto staged = [&](int byte) {
        return from + row * kPieceRowBytes + (byte % kPieceRowBytes ^ row % 8 * 16);
      };
      const int size = row < rows ? size_bytes : 0;
      const int head = kAligned ? 0 : -vector_io::misalignment(line, 16) & 15;
      Vector vector = *reinterpret_cast<const Vector*>(staged(16 * own));
      if (!kAligned)
        vector = vector_io::straddle(vector, *reinterpret_cast<const Vector*>(staged(16 * own + 16)), head);
      if (head + 16 * own + 16 <= size) *reinterpret_cast<Vector*>(line + head + 16 * own) = vector;
      if constexpr (!kAligned) {
        const auto copy_element = [&](int byte, int end) {
          if (byte >= end) return;
          if (kItemBytes == 4) *reinterpret_cast<float*>(line + byte) = *reinterpret_cast<const float*>(staged(byte));
          if (kItemBytes == 2) *reinterpret_cast<Bf16*>(line + byte) = *reinterpret_cast<const Bf16*>(staged(byte));
        };
        copy_element(own * kItemBytes, min(head, size));
        copy_element(head + max(size - head, 0) / 16 * 16 + own * kItemBytes, size);
      }
    }
  }

  Tile<Bf16, kFragmentRows, kPieces * kPanelColumns> pieces_[2];
};

/// Holds a fragment of 16-bit results in registers, and stores a piece of it in each step of the next tile. That hides
/// the epilogue as ping-pong would, and for wider tiles.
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
    staging_.template send<kType, kAligned>(1, to_, target_);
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
