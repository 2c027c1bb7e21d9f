// Brings the operands of a skinny product into shared memory.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/device/tma.cuh"
#include "cubind/device/vector_io.cuh"
#include "cubind/ops/matmul/shared/sm90/params.cuh"

namespace cubind::mxfp8::sm90 {

using namespace cubind::device;
using vector_io::Words;

/// The part of the product that falls to a thread block. The blocks of a cluster differ only in their steps.
struct WorkTile {
  unsigned entry;
  int first_row;
  int first_line;
  int first_step;
  int steps;
  int repeated_rows = 0;  ///< Its first ones, which the tile above stores.

  __device__ __forceinline__ int term(int step) const { return (first_step + step) * kSkinnyDepth; }

  /// The part of one of kTeams teams. The first ones have a step more, if any do.
  template <int kTeams>
  __device__ __forceinline__ WorkTile of_team(unsigned team) const {
    const unsigned all = steps;
    return {entry, first_row, first_line, static_cast<int>(first_step + all / kTeams * team + min(team, all % kTeams)),
            static_cast<int>((all + kTeams - 1 - team) / kTeams)};
  }
  /// The teams' steps take turns in the ring.
  template <int kTeams>
  __device__ __forceinline__ int step_in_turn(unsigned turn) const {
    return of_team<kTeams>(turn % kTeams).first_step - first_step + turn / kTeams;
  }
};

/// A step of kLines lines of fp8, with the 128-byte swizzle.
template <int kLines>
struct ByteTile : Tile<Bf16, kLines, kPanelColumns> {
  static constexpr int kRunsAcross = kSkinnyDepth / 16;

  __device__ __forceinline__ Words<4>& run(int line, int index) {
    return reinterpret_cast<Words<4>*>(this->at(0, line))[index ^ line % 8];
  }

  /// One warp does what TMA would, for rows at any address.
  __device__ __forceinline__ void copy(const FactorParams& factor, int k, unsigned entry, int first_line, int term) {
    const unsigned char* matrix = factor.data + factor.data_start(entry, k);
    if ((vector_io::misalignment(matrix, 4) | k % 4) != 0) return join_vectors(factor, k, matrix, first_line, term);
    const int own = term + 4 * lane_index();
    const unsigned char* from = matrix + Index{first_line} * k + min(own, k - 4);
#pragma unroll 8
    for (int line = 0; line < kLines; ++line) {
      const uint32_t to = shared_address(&run(line, lane_index() / 4).word[lane_index() % 4]);
      copy_word_async(to, from, own < k ? 4 : 0);
      if (first_line + line + 1 < factor.lines) from += k;
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  /// Joins each run from the aligned vectors around it.
  __device__ __forceinline__ void join_vectors(const FactorParams& factor, int k, const unsigned char* matrix,
                                               int first_line, int term) {
    constexpr int kInFlight = kLines % 32 == 0 ? 8 : kLines == 8 ? 2 : 4;
    const int index = lane_index() % kRunsAcross;
    const int size_bytes = clamp(k - term - 16 * index, 0, 16);
    Words<4> kept;
#pragma unroll
    for (int i = 0; i < 4; ++i) kept.word[i] = __funnelshift_lc(~0U, 0, 8 * max(size_bytes - 4 * i, 0));
#pragma unroll 1
    for (int first = lane_index() / kRunsAcross; first < kLines; first += 4 * kInFlight) {
      const auto offset_of = [&](int i) {
        return Index{min(first_line + first + 4 * i, factor.lines - 1)} * k + (size_bytes > 0 ? term + 16 * index : 0);
      };
      if (offset_of(0) < 16 || offset_of(kInFlight - 1) + 32 > Index{factor.lines} * k) {
#pragma unroll 1
        for (int i = 0; i < kInFlight; ++i) {
          run(first + 4 * i, index) = vector_io::load_bytes<4>(matrix + offset_of(i), size_bytes);
        }
        continue;
      }
      Words<4> vectors[kInFlight][2];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const unsigned char* from = matrix + offset_of(i);
        const auto* aligned = reinterpret_cast<const Words<4>*>(from - vector_io::misalignment(from, 16));
        vectors[i][0] = aligned[0], vectors[i][1] = aligned[1];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int skip_bytes = vector_io::misalignment(matrix + offset_of(i), 16);
        Words<4> bytes = vector_io::straddle(vectors[i][0], vectors[i][1], skip_bytes);
#pragma unroll
        for (int word = 0; word < 4; ++word) bytes.word[word] &= kept.word[word];
        run(first + 4 * i, index) = bytes;
      }
    }
  }
};

}  // namespace cubind::mxfp8::sm90
