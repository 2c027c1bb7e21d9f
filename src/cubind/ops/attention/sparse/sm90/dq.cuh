// The separate pass for dq. It computes the weights a second time, and in return needs no atomic sums: it gives the
// same bits on every run.
#pragma once

#include "cubind/ops/attention/sparse/function/weights.cuh"
#include "cubind/ops/attention/sparse/sm90/row_loader.cuh"

namespace cubind::attention {

using DqSmem = RowSmem<2>;

__device__ __forceinline__ void sum_dq(const Params& params, const RowStatistics& statistics, DqSmem& smem,
                                       const RowTask& task, int warpgroup, RingPosition<kStages>& at,
                                       float (&dq)[kKeyWidth / 2]) {
  const int64_t row = statistics.offset(params, task.batch, task.head, task.first_query + fragment_row());
  const float lse[2] = {__ldg(statistics.lse + row), __ldg(statistics.lse + row + 8)};
  const float minus_delta[2] = {__ldg(statistics.minus_delta + row), __ldg(statistics.minus_delta + row + 8)};
  const QueryOperand<kKeyWidth> q(smem.queries[0], warpgroup);
  const QueryOperand<kValueWidth> d_out(smem.queries[1], warpgroup);
  if constexpr (kQueriesInRegisters) smem.resident_ring.release(0);
  RowStep step;
#pragma unroll 1
  do {
    float scores[kTileKv / 2];
    float d_weights[kTileKv / 2];
    const uint32_t k_slot = smem.ring.take(at);
    q.start_times(scores, smem.stages[k_slot]);
    const uint32_t v_slot = smem.ring.take(at);
    d_out.start_times(d_weights, smem.stages[v_slot]);
    step = smem.steps[k_slot];
    await_products<1>(scores);
    score_and_hide(params, task, step, scores);
    const auto lse_of = [&](int i) { return lse[i / 2 % 2]; };
#pragma unroll
    for (int part = 0; part < kBlocksPerStep; ++part) {
      find_slopes<kBlock>(params, warp_place(task, step.blocks[part].first_key()), scores + part * kBlock / 2, lse_of);
    }
    pin(scores);
    keep_before_wait(scores[kTileKv / 2 - 1]);
    await_products<0>(d_weights);
    smem.ring.release(v_slot);
#pragma unroll
    for (int part = 0; part < kBlocksPerStep; ++part) {
      find_d_scores<false, kBlock>(params, warp_place(task, step.blocks[part].first_key()), scores + part * kBlock / 2,
                                   d_weights + part * kBlock / 2, lse_of,
                                   [&](int i) { return minus_delta[i / 2 % 2]; });
    }
    uint32_t d_scores[kTileKv / 4];
    pack_fragment<Element>(d_scores, d_weights);
    start_product<Element, kTileKv, true>(dq, d_scores, columns_of(smem.stages[k_slot]));
    await_products<0>(dq);
    smem.ring.release(k_slot);
  } while (!uniform(step.is_last));
  if constexpr (!kQueriesInRegisters) smem.resident_ring.release(0);
}

__device__ __forceinline__ void sum_and_store_dq(const Params& params, const RowStatistics& statistics, DqSmem& smem,
                                                 int warpgroup, Element* dq) {
  RingPosition<kStages> at;
  take_tasks(smem, warpgroup, [&](const RowTask& task, bool is_busy) CUBIND_INLINED {
    float sums[kKeyWidth / 2];
    clear(sums);
    if (is_busy) sum_dq(params, statistics, smem, task, warpgroup, at, sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = task.first_query + fragment_row() + 8 * half;
      store_row(query_row(params, dq, params.q_strides, task, token), sums, half, params.rule.scale, params.dim);
    }
  });
}

__global__ void __launch_bounds__(kThreads, 1)
    backward_queries(const __grid_constant__ TensorMaps maps, const __grid_constant__ KernelParams params,
                     const __grid_constant__ Queue queue, const __grid_constant__ RowStatistics statistics,
                     Element* dq) {
  run_roles<DqSmem>([&](DqSmem& smem) { RowLoader<2>(params, maps, smem).run(queue); },
                    [&](DqSmem& smem, int warpgroup)
                        CUBIND_INLINED { sum_and_store_dq(params, statistics, smem, warpgroup, dq); });
}

}  // namespace cubind::attention
