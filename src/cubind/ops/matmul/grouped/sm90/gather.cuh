// How the main loop's copiers gather an operand's rows by cp.async, which spares a sorted copy of it.
//
// A copy holds its address's registers for about 80 cycles, and ptxas would compute each address in the same two. So
// every row has a pointer that lives from one step to the next.
#pragma once

#include "cubind/ops/matmul/grouped/rows/params.cuh"
#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"

namespace cubind::grouped {

__device__ __forceinline__ int copier_index() { return threadIdx.x % gemm::kCopierThreads; }

__device__ __forceinline__ const unsigned char* gathered_row(const GatherParams& params, unsigned source,
                                                             unsigned byte) {
  const unsigned char* row;
  asm volatile("mad.wide.u32 %0, %1, %2, %3;"
               : "=l"(row)
               : "r"(source), "r"(params.row_bytes), "l"(params.data + byte));
  return row;
}

/// For one tile, where the rows are a's lines.
class LineGather {
 public:
  __device__ __forceinline__ LineGather(const GatherParams& params, const gemm::Work& work)
      : params_(params), rows_(work.row_end - work.row - top()), byte_(chunk() * 16) {
#pragma unroll
    for (int i = 0; i < kRows / kLanes; ++i) {
      const int row = kDown * (kLanes * i + chunk());
      sources_[i] = device::load_if(row < rows_, params.rows + work.row + top() + row, 0);
    }
    aim();
  }

  /// For each step in turn.
  template <class Slab>
  __device__ __forceinline__ void copy(Slab& slab) {
#pragma unroll
    for (int first = 0; first < 8; first += kLanes) {
      const int rows = byte_ + 16 * first < params_.row_bytes ? rows_ : 0;
      const unsigned to = slab.chunk_address(0, top(), first + chunk());
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        asm volatile(
            "{.reg .pred skip; setp.le.s32 skip, %2, %3; cp.async.cg.shared.global.L2::256B [%0], [%1], 16, skip;}" ::
                "r"(to + kDown * i * gemm::kStepBytes),
            "l"(from_[i] + 16 * first), "r"(rows), "r"(kDown * i)
            : "memory");
      }
    }
    byte_ += gemm::kStepBytes;
    aim();
  }

 private:
  /// Those that share a row. With eight, a thread would have more pointers than registers.
  static constexpr int kLanes = 4;
  static constexpr int kDown = gemm::kCopierThreads / kLanes;
  static constexpr int kRows = gemm::kTileRows / kDown;

  __device__ __forceinline__ static int top() { return copier_index() / kLanes; }
  __device__ __forceinline__ static int chunk() { return threadIdx.x % kLanes; }

  __device__ __forceinline__ void aim() {
    int sources[kRows];
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      sources[i] = __shfl_sync(device::kWholeWarp, sources_[i / kLanes], i % kLanes, kLanes);
#pragma unroll
    for (int i = 0; i < kRows; ++i) from_[i] = gathered_row(params_, sources[i], byte_);
  }

  const GatherParams& params_;
  int rows_;  ///< From this thread's first to the group's last.
  unsigned byte_;
  int sources_[kRows / kLanes];
  const unsigned char* from_[kRows];
};

/// For one tile, where the rows are the terms of a colwise a. Eight lanes share eight terms, and each looks up one.
template <class Stage>
class TermGather {
 public:
  __device__ __forceinline__ TermGather(const GatherParams& params, const gemm::Work& work)
      : params_(params), work_(work), byte_(2 * work.row + threadIdx.x % 8 * 16), source_(source_of(0)) {
    aim(0);
  }

  /// For each step in turn.
  template <class Slab>
  __device__ __forceinline__ void copy(Slab& slab, int step) {
    const int top = copier_index() / 8;
    const unsigned to = slab.chunk_address(0, top, threadIdx.x % 8);
#pragma unroll
    for (int panel = 0; panel < Slab::kPanels; ++panel) {
      const bool exists = byte_ + panel * gemm::kStepBytes < params_.row_bytes;
      const int zeros = exists ? Stage::leading_zeros(work_, step) - top : Stage::kTerms;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        device::copy_async_if(8 * i >= zeros, to + panel * Slab::kPanelBytes + 8 * i * gemm::kStepBytes,
                              from_[i] + panel * gemm::kStepBytes);
      }
    }
    aim(step + 1);
  }

 private:
  static_assert(Stage::kTerms == gemm::kCopierThreads);

  __device__ __forceinline__ int source_of(int step) const {
    const int term = copier_index() / 8 + threadIdx.x % 8 * 8 - Stage::leading_zeros(work_, step);
    const bool exists = term >= 0 && step * Stage::kTerms < work_.terms;
    return device::load_if(exists, params_.rows + (work_.first_term + step * Stage::kTerms + term), 0);
  }

  __device__ __forceinline__ void aim(int step) {
    int sources[8];
#pragma unroll
    for (int i = 0; i < 8; ++i) sources[i] = __shfl_sync(device::kWholeWarp, source_, i, 8);
    source_ = source_of(step + 1);
#pragma unroll
    for (int i = 0; i < 8; ++i) from_[i] = gathered_row(params_, sources[i], byte_);
  }

  const GatherParams& params_;
  gemm::Work work_;
  unsigned byte_;
  int source_;
  const unsigned char* from_[8];
};

}  // namespace cubind::grouped
