// How the main loop's copiers gather an operand's rows by cp.async, which spares a sorted copy of it. Eight lanes take
// 128 bytes of a row.
#pragma once

#include "cubind/ops/matmul/grouped/rows/params.cuh"
#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"

namespace cubind::grouped {

/// For one tile, where the rows are a's lines.
class LineGather {
 public:
  __device__ __forceinline__ LineGather(const GatherParams& params, const gemm::Work& work)
      : params_(params), rows_(work.row_end - work.row - top()) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) sources_[i] = device::load_if(kDown * i < rows_, params.rows + work.row + top() + kDown * i, 0);
  }

  template <class Slab>
  __device__ __forceinline__ void copy(Slab& slab, int step) const {
    const unsigned byte = step * gemm::kStepBytes + threadIdx.x % 8 * 16;
    const int rows = byte < params_.row_bytes ? rows_ : 0;
    const unsigned char* from = params_.data + byte;
    const unsigned to = slab.chunk_address(0, top(), threadIdx.x % 8);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      // Or the compiler would keep each row's 64-bit offset across the steps, in registers that a copier lacks.
      unsigned source = sources_[i];
      asm volatile("" : "+r"(source));
      device::copy_async_if(kDown * i < rows, to + kDown * i * gemm::kStepBytes,
                            from + static_cast<unsigned long long>(source) * params_.row_bytes);
    }
  }

 private:
  static constexpr int kDown = gemm::kCopierThreads / 8;
  static constexpr int kRows = gemm::kTileRows / kDown;

  __device__ __forceinline__ static int top() { return threadIdx.x % gemm::kCopierThreads / 8; }

  const GatherParams& params_;
  int rows_;  ///< From this thread's first to the group's last.
  unsigned sources_[kRows];
};

/// For one tile, where the rows are the terms of a colwise operand. Each copier looks up one term, a step ahead.
template <class Stage>
class TermGather {
 public:
  __device__ __forceinline__ TermGather(const GatherParams& params, const gemm::Work& work, int first_line)
      : params_(params), work_(work), byte_(2 * first_line + threadIdx.x % 8 * 16), next_(source_of(0)) {}

  template <class Slab>
  __device__ __forceinline__ void copy(Slab& slab, int step) {
    const int own = next_;
    next_ = source_of(step + 1);
#pragma unroll
    for (int first = 0; first < 32; first += 4) {
      const int lane = first + device::lane_index() / 8;
      const int source = __shfl_sync(device::kWholeWarp, own, lane);
      const unsigned char* from = params_.data + byte_ + static_cast<unsigned long long>(max(source, 0)) * params_.row_bytes;
      const int term = threadIdx.x % gemm::kCopierThreads / 32 * 32 + lane;
#pragma unroll
      for (int panel = 0; panel < Slab::kPanels; ++panel) {
        device::copy_async_if(source >= 0 && byte_ + panel * gemm::kStepBytes < params_.row_bytes,
                              slab.chunk_address(panel, term, threadIdx.x % 8), from + panel * gemm::kStepBytes);
      }
    }
  }

 private:
  static_assert(Stage::kTerms == gemm::kCopierThreads);

  /// -1 for a term of zeros.
  __device__ __forceinline__ int source_of(int step) const {
    const int term = static_cast<int>(threadIdx.x % gemm::kCopierThreads) - Stage::leading_zeros(work_, step);
    const bool exists = term >= 0 && step * Stage::kTerms < work_.terms;
    return device::load_if(exists, params_.rows + work_.first_term + step * Stage::kTerms + term, -1);
  }

  const GatherParams& params_;
  gemm::Work work_;
  unsigned byte_;
  int next_;
};

}  // namespace cubind::grouped
