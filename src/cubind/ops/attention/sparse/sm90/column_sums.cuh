// What the math warps of every kernel that holds keys do around their products. `first_row` is that of the calling
// warpgroup in the block of keys.
#pragma once

#include "cubind/ops/attention/sparse/function/weights.cuh"
#include "cubind/ops/attention/sparse/sm90/column_loader.cuh"
#include "cubind/ops/attention/sparse/sm90/pieces.cuh"

namespace cubind::attention {

/// Calls `sum(is_busy)` while each task's keys are resident and `finish(task)` afterwards, until there is no more.
template <class Smem, class Sum, class Finish>
__device__ __forceinline__ void take_columns(Smem& smem, const Sum& sum, const Finish& finish) {
  for (RingPosition<1> at;;) {
    smem.resident_ring.take(at);
    const auto status = static_cast<Status>(uniform(static_cast<int>(smem.task.status)));
    if (status == Status::kFinished) break;
    sum(status == Status::kBusy);
    ColumnTask task = smem.task;
    task.slot = uniform(task.slot);
    smem.resident_ring.release(0);
    finish(task);
    __syncwarp();
  }
}

/// For a partial step.
template <class Staged = NothingStaged>
__device__ __forceinline__ void hide_in_step(const Params& params, const ColumnTask& task, const ColumnStep& step,
                                             int first_row, int part, float (&scores)[kPartQ / 2],
                                             const Staged& staged = {}) {
  hide_by_function<true, kPartQ>(params, step.warp_place(first_row, part), scores, staged);
  if (rules_may_hide(params, task.pad)) hide_queries(params, task, first_row, step.first_query + part * kPartQ, scores);
}

/// Sums that start so need no subtraction afterwards. `pair_of(group)` points to this thread's two of each 8 queries.
template <int kCount, class PairOf>
__device__ __forceinline__ void start_at_minus_delta(const Params& params, float (&d_weights)[kCount],
                                                     const PairOf& pair_of) {
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float2 start = load_afresh(pair_of(i / 4));
    d_weights[i] = start.x;
    d_weights[i + 1] = start.y;
    // Plain copies would make ptxas serialize the products, and shared memory has no time for a second load.
    d_weights[i + 2] = fmaf(params.rule.scale, 0, start.x);
    d_weights[i + 3] = fmaf(params.rule.scale, 0, start.y);
  }
}

/// Writes a warpgroup's sums of dv or dk, which are those of the features from `first`.
template <bool kOfValues, int kCount>
__device__ __forceinline__ void store_sums(const Params& params, const Gradients& gradients, const ColumnTask& task,
                                           int first_row, float (&sums)[kCount], int first = 0) {
  if constexpr (kOfValues) make_up_for_dropout(params, sums);
  if (task.slot >= 0) {
    const int warp = first_row / 16 + threadIdx.x / 32 % 4;
    return save_piece(piece_sums(gradients.pieces, task.slot, warp, kOfValues) + first / 8 * 32, sums);
  }
  store_key_rows<kBlock>(params, kOfValues ? gradients.dv : gradients.dk, kOfValues, task, first_row + fragment_row(),
                         sums, first);
}

}  // namespace cubind::attention
