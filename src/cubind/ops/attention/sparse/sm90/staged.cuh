// A dense bias or token mask, which TMA brings into shared memory in tiles of 64 queries by a block of keys.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/ops/attention/sparse/function/scores.cuh"
#include "cubind/ops/attention/sparse/sm90/roles.cuh"

namespace cubind::attention {

inline constexpr bool kHasStaged = Function::Score::reads_staged || Function::Visible::reads_staged;
inline constexpr int kStagedSlots = 2;

/// Panels of 128 bytes, with TMA's swizzle. Fixed padding starts it, as it does the tile of k. Other padding need
/// not be a multiple of 16 bytes, and so ends it.
struct alignas(1024) StagedTile {
  using Stored = Function::Staged;
  static constexpr int kPanelKeys = 128 / sizeof(Stored);
  static constexpr int kPanels = ceil_div(kBlock, kPanelKeys);

  char panels[kPanels][kFragmentRows][128];

  __device__ __forceinline__ const char* at(uint32_t query, uint32_t key) const {
    return &panels[key / kPanelKeys][query][key % kPanelKeys * sizeof(Stored) ^ query % 8 * 16];
  }
};

/// The base of a kernel's shared memory, which also has their `staged_ring`. Each slot has kTiles.
template <int kTiles, bool kExists = kHasStaged>
struct StagedTiles {
  StagedTile staged[kStagedSlots][kTiles];
};
template <int kTiles>
struct StagedTiles<kTiles, false> {};

/// The loader's side. `corner(tile)` gives a tile's first query, and the key of row 0 of its k.
template <class Smem, class Corner>
__device__ __forceinline__ void send_staged(const Params& params, Smem& smem, RingPosition<kStagedSlots>& at, int batch,
                                            int head, const Corner& corner) {
  if constexpr (kHasStaged) {
    constexpr int kAlignment = Function::has_fixed_padding ? 16 / sizeof(Function::Staged) : kBlock;
    if (elect_one()) {
      const int matrix = Function::staged_matrix({params, batch, head});
      smem.staged_ring.wait_until_free(at);
      Barrier& done = smem.staged_ring.filled(at.slot);
      done.arrive_expecting(sizeof(smem.staged[0]));
#pragma unroll
      for (int tile = 0; tile < sizeof(smem.staged[0]) / sizeof(StagedTile); ++tile) {
        const int2 place = corner(tile);
#pragma unroll
        for (int panel = 0; panel < StagedTile::kPanels; ++panel) {
          load_box({smem.staged[at.slot][tile].panels[panel], done}, function_of(params).staged,
                   (place.y + kAlignment - 1 & -kAlignment) + panel * StagedTile::kPanelKeys, place.x, matrix);
        }
      }
    }
    at.advance();
  }
}

/// A warp's part of a tile, in the order of its scores. Its rows start at `first_row`, of queries or of keys.
template <bool kRowsAreKeys>
class StagedValues {
 public:
  __device__ __forceinline__ StagedValues(const StagedTile& tile, int first_row, int pad)
      : tile_(tile), first_row_(first_row), pad_(Function::has_fixed_padding ? 0 : pad) {
    if constexpr (kByMatrices) {
      const uint32_t lane = lane_index();
#pragma unroll
      for (int first = 0; first < kColumns; first += 16) {
        uint32_t four[4];
        if constexpr (kRowsAreKeys) {
          load_matrices_transposed(
              four, shared_address(tile.at(lane / 16 * 8 + lane % 8, first_row + lane / 8 % 2 * 8)) + first * 128);
        } else {
          load_matrices(four, (shared_address(tile.at(first_row + lane % 16, lane / 16 * 8)) ^ first % 64 * 2) +
                                  first / 64 * sizeof(tile.panels[0]));
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs_[first / 4 + i] = four[i];
      }
    }
  }

  __device__ __forceinline__ auto operator()(int i) const { return value<Stored>(i); }

 private:
  using Stored = StagedTile::Stored;
  static constexpr int kColumns = kRowsAreKeys ? kFragmentRows : kBlock;
  static constexpr bool kByMatrices = Function::has_fixed_padding && sizeof(Stored) == 2;

  template <class Type>
  __device__ __forceinline__ auto value(int i) const {
    if constexpr (kByMatrices) {
      const float2 pair = Type::unpack(pairs_[i / 2]);
      return i % 2 == 0 ? pair.x : pair.y;
    } else {
      const uint32_t row = first_row_ + lane_index() / 4 + i / 2 % 2 * 8;
      const uint32_t column = i / 4 * 8 + fragment_column() + i % 2;
      const uint32_t key = ((kRowsAreKeys ? row : column) - pad_) % kBlock;
      return widen(*reinterpret_cast<const Type*>(tile_.at(kRowsAreKeys ? column : row, key)));
    }
  }

  const StagedTile& tile_;
  int first_row_;
  int pad_;
  uint32_t pairs_[kColumns / 4];
};

/// The math warps' side. They take a slot for each step, whether or not they read it.
class StagedReader {
 public:
  template <class Smem>
  __device__ __forceinline__ void take(Smem& smem) {
    if constexpr (kHasStaged) smem.staged_ring.filled(at_.slot).wait(at_.parity);
  }

  template <class Program, bool kRowsAreKeys, class Smem>
  __device__ __forceinline__ auto values(const Smem& smem, int tile, int first_row, int pad) const {
    if constexpr (Program::reads_staged) {
      return StagedValues<kRowsAreKeys>(smem.staged[at_.slot][tile], first_row, pad);
    } else {
      return NothingStaged();
    }
  }

  template <class Smem>
  __device__ __forceinline__ void release(Smem& smem) {
    if constexpr (kHasStaged) {
      smem.staged_ring.release(at_.slot);
      at_.advance();
    }
  }

 private:
  RingPosition<kStagedSlots> at_;
};

}  // namespace cubind::attention
