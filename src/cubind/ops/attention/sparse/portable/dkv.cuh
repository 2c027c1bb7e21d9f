// The portable backward kernel that holds keys and streams queries, and the row-wise kernels around it. Scores are
// computed transposed, keys by queries. A step's share of dq is found while the next step's tiles load.
#pragma once

#include "cubind/ops/attention/sparse/portable/pairs.cuh"
#include "cubind/ops/attention/sparse/rowwise.cuh"

namespace cubind::attention {

using ColumnSmem = StepSmem<ColumnTask<kStep>>;

/// A step's dq is cut into four patches, for one warp each. Their fp32 sums lie in the order in which its registers
/// hold them, so that every access is contiguous.
struct Patch {
  static constexpr int kCount = 4;
  static constexpr int kMatrices = 2;
  static constexpr int kColumns = kStep * kDim / kCount / kMatrices / 16;
  static constexpr int kValues = kColumns / 2;
  /// So many of a lane's sums lie side by side: those that one instruction can add.
  static constexpr int kRun = __CUDA_ARCH__ >= 900 ? 4 : 1;
  using Values = float[kMatrices][kValues];

  uint32_t index;

  __device__ __forceinline__ int row() const { return index % (kStep / 16 / kMatrices) * 16 * kMatrices; }
  __device__ __forceinline__ int column() const { return index / (kStep / 16 / kMatrices) * kColumns; }

  /// This lane's first run of sums; the others are 32 runs apart. `step_row` is as RowStatistics::offset gives it.
  __device__ __forceinline__ float* sums_in(float* dq_sums, int64_t step_row) const {
    return dq_sums + step_row * kDim + index * (kMatrices * kValues * 32) + kRun * lane_index();
  }
};

/// Adds d_scores times k, for the keys of kPairs pairs.
template <int kPairs>
__device__ __forceinline__ void add_keys(Patch::Values& dq, const Patch& patch, const PairSmem* pairs) {
  // Transposed, a square's matrices must come in the order 0, 2, 1, 3.
  const uint32_t place = threadIdx.x / 8 % 2 * 2 + threadIdx.x / 16 % 2;
  const uint32_t d_scores = shared_address(pairs->d_scores[0][patch.row() / 4 + place]) + threadIdx.x % 8 * 16;
  const Squares k = Squares::down(shared_address(pairs->held[kOfScores])).from_column(patch.column());
#pragma unroll
  for (int at = 0; at < kPairs * kStacked; ++at) {
    const uint32_t pair_bytes = at / kStacked * sizeof(PairSmem);
    const int keys = at % kStacked;
    uint32_t a[Patch::kMatrices][4];
#pragma unroll
    for (int matrix = 0; matrix < Patch::kMatrices; ++matrix) {
      load_matrices_transposed(a[matrix], d_scores + pair_bytes + keys * sizeof(pairs->d_scores[0]) + matrix * 512);
    }
#pragma unroll
    for (int column = 0; column < Patch::kColumns; column += 16) {
      uint32_t b[4];
      load_matrices_transposed(b, k.at(16 * keys, column) + pair_bytes);
      add_squares(dq, column, a, 0, b);
    }
  }
}

/// Adds a step's dq to the sums. The block's last warps take a patch each.
__device__ __forceinline__ void add_dq(const Params& params, ColumnSmem& smem, float* dq_sums, int code) {
  const Patch patch{uniform(threadIdx.x / 32) + Patch::kCount - blockDim.x / 32};
  if (patch.index >= Patch::kCount || patch.column() >= params.dim) return;
  Patch::Values dq = {};
  // With no loop, the loads for one pair run beside the products of the one before.
  if (pair_count() == 4) {
    add_keys<4>(dq, patch, smem.pairs());
  } else {
    add_keys<2>(dq, patch, smem.pairs());
  }
  float* sums = patch.sums_in(dq_sums, smem.task.row_of(code));
#pragma unroll
  for (int at = 0; at < Patch::kMatrices * Patch::kValues; at += Patch::kRun) {
    const float* run = dq[at / Patch::kValues] + at % Patch::kValues;
#if __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float4*>(sums + 32 * at), float4{run[0], run[1], run[2], run[3]});
#else
    atomicAdd(sums + 32 * at, *run);
#endif
  }
}

/// Two or four pairs of warps. Without `dq_sums`, dq is left to a pass of its own.
__global__ void __launch_bounds__(256, 1)
    portable_backward_keys(const __grid_constant__ KernelParams params, const Grid grid, const Columns columns,
                           const RowStatistics statistics, Element* dk, Element* dv, float* dq_sums) {
  ColumnSmem& smem = dynamic_smem<ColumnSmem>();
  const ColumnTask<kStep>& task = smem.task;
  if (threadIdx.x == 0) smem.task.start(params, grid, columns, statistics);
  __syncthreads();
  PairedWarp<ColumnTask<kStep>> warp(params, smem);
  Walk walk(task.steps.begin, task.steps.end);
#pragma unroll 1
  for (int previous = -1;;) {
    const int code = next_step(params, task, walk);
    if (previous < 0 && code >= 0) warp.copy_held(key_source(params, warp.product(), task.batch, task.head));
    // These warps end a step first, and find their addresses while they would wait.
    const bool loads = warp.product() == kOfScores && code >= 0;
    Source sources[2];
    int count;
    if (loads) {
#pragma unroll
      for (int product = 0; product < 2; ++product) sources[product] = task.source(product, code);
      count = task.count(code);
    }
    __syncthreads();
    if (loads) {
#pragma unroll
      for (int product = 0; product < 2; ++product) warp.copy_step(product, sources[product], count);
#pragma unroll
      for (int product = 0; product < 2; ++product) warp.copy_statistics(product, statistics, task.row_of(code), kStep);
    }
    if (previous >= 0 && dq_sums != nullptr) add_dq(params, smem, dq_sums, previous);
    if (code < 0) break;
    warp.take_step(code, dq_sums != nullptr);
    previous = code;
  }
  warp.finish_function();
  const bool has_dv = warp.product() == kOfScores;
  warp.store(has_dv ? dv : dk, has_dv ? params.v_strides : params.kv_strides, params.kv_len);
}

__global__ void __launch_bounds__(256)
    prepare_rows(const __grid_constant__ Params params, const RowStatistics statistics, float4* dq_sums) {
  make_statistics(params, statistics, dq_sums);
}

/// Scales the sums of dq and rounds them. One warp for each patch.
__global__ void __launch_bounds__(32 * Patch::kCount)
    round_dq(const __grid_constant__ Params params, const RowStatistics statistics, float* dq_sums, Element* dq) {
  const Rows rows(params, statistics);
  const Patch patch{threadIdx.x / 32};
  if (patch.column() >= params.dim) return;
#pragma unroll
  for (int first = 0; first < kFragmentRows; first += kStep) {
    const float* sums = patch.sums_in(dq_sums, int64_t{blockIdx.x} * kFragmentRows + first);
    Patch::Values values;
#pragma unroll
    for (int at = 0; at < Patch::kMatrices * Patch::kValues; ++at) {
      values[at / Patch::kValues][at % Patch::kValues] = __ldcs(sums + 32 * (at - at % Patch::kRun) + at % Patch::kRun);
    }
#pragma unroll
    for (int eight = 0; eight < 2 * Patch::kMatrices; ++eight) {
      const int token = rows.first + first + patch.row() + 8 * eight + lane_row();
      Element* row = dq + params.q_strides.offset(rows.batch, rows.head, token) + patch.column();
      store_row(token < params.q_len ? row : nullptr, values[eight / 2], eight % 2, params.rule.scale,
                params.dim - patch.column());
    }
  }
}

}  // namespace cubind::attention
