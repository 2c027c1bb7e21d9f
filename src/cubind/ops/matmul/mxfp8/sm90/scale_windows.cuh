// Keeps the scale codes of a skinny product's weights in shared memory.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"

namespace cubind::mxfp8::sm90 {

/// The codes of one warp's 16 lines, in two windows of kSteps steps: one is read while the other arrives. A step takes
/// only 4 bytes of a line, and memory is slow to give so little at a time.
template <bool kSwizzled>
class ScaleWindows {
 public:
  /// With up to 15 bytes before them, their codes fill 8 aligned vectors.
  static constexpr int kSteps = 28;

  /// Where the warp's codes lie in global memory.
  struct Source {
    const FactorParams& factor;
    const unsigned char* scales;
    int first_line;
    int first_block;
    int blocks;  ///< Later ones arrive as 0.

    __device__ __forceinline__ const unsigned char* address(int line, int block) const {
      return scales + scale_offset<Index>(factor.grid, min(first_line + line, factor.lines - 1), first_block + block,
                                          false, kSwizzled);
    }
    __device__ __forceinline__ const unsigned char* end() const {
      return scales + factor.grid.lines * factor.grid.blocks;
    }
  };

  /// All lanes call it, and the next one, for each window in turn.
  __device__ __forceinline__ void fetch(const Source& source, int window) {
    constexpr int kPieceBytes = kSwizzled ? 4 : 16;
    constexpr int kPieces = kSwizzled ? kSteps : 8;
    const int first_block = 4 * kSteps * window;
    __syncwarp();
#pragma unroll 2
    for (int item = lane_index(); item < kLines * kPieces && first_block < source.blocks; item += 32) {
      // Neighbouring lanes take what lies side by side.
      const int line = kSwizzled ? item % kLines : item / kPieces;
      const int offset = (kSwizzled ? item / kLines : item % kPieces) * kPieceBytes;
      const int block = first_block + offset - lead_bytes(source, line);
      const int size_bytes = clamp(source.blocks - block, 0, kPieceBytes);
      const unsigned char* from = source.address(line, block);
      unsigned char* to = &codes_[window % 2][line][offset];
      // compute-sanitizer takes a short copy for a whole piece, so none may reach past the end.
      if (size_bytes > 0 && from + kPieceBytes <= source.end()) {
        (kSwizzled ? copy_word_async : copy_async_or_zeros)(shared_address(to), from, size_bytes);
        continue;
      }
      *reinterpret_cast<Words<kPieceBytes / 4>*>(to) = {};
#pragma unroll 1
      for (int at = 0; at < size_bytes; ++at) to[at] = from[at];
    }
    commit_copies();
  }

  /// Waits for all windows but the last that was fetched.
  __device__ __forceinline__ static void wait() {
    wait_for_copies<1>();
    __syncwarp();
  }

  __device__ __forceinline__ const unsigned char* codes(const Source& source, int window, int line) const {
    return codes_[window % 2][line] + lead_bytes(source, line);
  }

 private:
  static constexpr int kLines = 16;

  __device__ __forceinline__ static int lead_bytes(const Source& source, int line) {
    return kSwizzled ? 0 : vector_io::misalignment(source.address(line, 0), 16);
  }

  alignas(16) unsigned char codes_[2][kLines][kSkinnyCodeBytes / 2];
};

}  // namespace cubind::mxfp8::sm90
