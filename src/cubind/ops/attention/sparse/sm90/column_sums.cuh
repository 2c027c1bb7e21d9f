// What the math warps of every kernel that holds keys do around their products. `first_row` is that of the calling
// warpgroup in the block of keys.
#pragma once

#include "cubind/ops/attention/sparse/sm90/column_loader.cuh"
#include "cubind/ops/attention/sparse/sm90/dq_sums.cuh"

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
    task.pieces = uniform(task.pieces);
    smem.resident_ring.release(0);
    finish(task);
    __syncwarp();
  }
}

__device__ __forceinline__ void hide_queries(const Params& params, const ColumnTask& task, int first_row,
                                             int first_query, float (&scores)[kPartQ / 2]) {
  const int pad = task.pad - first_row;
  const auto tile = TileOrigin::by_keys(first_query, task.block * kBlock - pad, task.shift);
  const ScoreBits across = across_segments<kPartQ>(params, fragment_row(), key_side(params, task.batch, tile.key),
                                                   query_side(params, task.batch, tile.query));
  hide_scores<kPartQ, Rule{}.ends_queries()>(scores, fragment_row(), across, [&](int row) {
    const Span visible = params.rule.visible_queries<kPartQ>(tile, row);
    return Span{row < pad ? kPartQ : visible.begin, visible.end};
  });
}

/// Sums that start so need no subtraction afterwards. `pair_of(group)` points to this thread's two of each 8 queries.
template <class PairOf>
__device__ __forceinline__ void start_at_minus_delta(const Params& params, float (&d_weights)[kPartQ / 2],
                                                     const PairOf& pair_of) {
#pragma unroll
  for (int i = 0; i < kPartQ / 2; i += 4) {
    const float2 start = load_afresh(pair_of(i / 4));
    d_weights[i] = start.x;
    d_weights[i + 1] = start.y;
    // Plain copies would make ptxas serialize the products, and shared memory has no time for a second load.
    d_weights[i + 2] = fmaf(params.rule.scale, 0, start.x);
    d_weights[i + 3] = fmaf(params.rule.scale, 0, start.y);
  }
}

/// The rows of zeros that start a padded tile go to the padding at the block's end.
template <int kCount>
__device__ __forceinline__ void store_keys(const Params& params, const ColumnTask& task, int first_row, Element* tensor,
                                           const RowStrides& strides, const float (&sums)[kCount], float scale,
                                           int features) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = task.block * kBlock + (first_row + fragment_row() + 8 * half + kBlock - task.pad) % kBlock;
    Element* row = token < params.kv_len ? tensor + strides.offset(task.batch, task.kv_head, token) : nullptr;
    store_row(row, sums, half, scale, features);
  }
}

/// The sums are those of the features from `first`.
template <int kCount>
__device__ __forceinline__ void store_dk(const Params& params, const Gradients& gradients, const ColumnTask& task,
                                         int first_row, const float (&sums)[kCount], int first = 0) {
  store_keys(params, task, first_row, gradients.dk + first, params.kv_strides, sums, params.rule.scale,
             params.dim - first);
}

template <int kCount>
__device__ __forceinline__ void store_dv(const Params& params, const Gradients& gradients, const ColumnTask& task,
                                         int first_row, const float (&sums)[kCount], int first = 0) {
  store_keys(params, task, first_row, gradients.dv + first, params.v_strides, sums, 1, params.v_dim - first);
}

}  // namespace cubind::attention
