// The backward pass over inverted lists. A block keeps dk and dv while its steps have the same keys, and adds each
// step's dq atomically. The blocks that run together are of one table or two, so those sums stay in L2.
#pragma once

#include "cubind/ops/attention/gather/inverted/run.cuh"
#include "cubind/ops/attention/gather/row_sums.cuh"

namespace cubind::attention::gather {

struct InvertedBackwardSmem {
  Tile<Element, 64, kDim> q, k;
  Tile<Element, 64, kValueDim> d_out, v;
  Tile<Element, 64, 64> weights, d_scores;
  RunSmem run;
};
static_assert(sizeof(InvertedBackwardSmem) <= Inversion::smem_bytes);

/// Leaves a step's weights and the gradients of its scores in shared memory.
__device__ __forceinline__ void find_gradients(const Params& params, const Run& run, int step, const RowTerms& terms,
                                               InvertedBackwardSmem& smem) {
  float values[32];
  uint32_t pairs[16];
  start_product<Element, kDim, false>(values, rows_of(smem.q), rows_of(smem.k));
  await_products<0>(values);
  run.score(step, values);
  terms.weigh(params.rule, values);
  pack_fragment<Element>(pairs, values);
  store_fragment(smem.weights, 0, 0, pairs);
  start_product<Element, kValueDim, false>(values, rows_of(smem.d_out), rows_of(smem.v));
  await_products<0>(values);
#pragma unroll
  for (int i = 0; i < 16; ++i) pairs[i] = terms.d_scores(params.rule, i, Element::unpack(pairs[i]), values);
  store_fragment(smem.d_scores, 0, 0, pairs);
  sync_named(0, kWarpgroupThreads);
}

__global__ void __launch_bounds__(kWarpgroupThreads, 2)
    inverted_backward(const __grid_constant__ Params params, const __grid_constant__ Tables tables,
                      const __grid_constant__ Gradients gradients) {
  InvertedBackwardSmem& smem = dynamic_smem<InvertedBackwardSmem>();
  const Run run(params, tables, 0, smem.run);
  if (run.steps() <= 0) return;
  const auto load_queries = [&](int step) {
    const int row = run.query_row(step, Rows::own_row());
    Rows(row_in<kDim>(params.q, row)).copy<kDim / kPanelColumns>(smem.q, 0);
    Rows(row_in<kValueDim>(gradients.d_out, row)).copy<kValueDim / kPanelColumns>(smem.d_out, 0);
  };
  load_queries(0);
  run.load_keys(0, smem.k, smem.v);
  float dk[kDim / 2], dv[kValueDim / 2];
  clear(dk);
  clear(dv);
#pragma unroll 1
  for (int step = 0; step < run.steps(); ++step) {
    const int upper = run.query_row(step, fragment_row());
    const int lower = run.query_row(step, fragment_row() + 8);
    const RowTerms terms(gradients, upper, lower);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    find_gradients(params, run, step, terms, smem);
    start_product<Element, 64, true>(dv, columns_of(smem.weights), columns_of(smem.d_out));
    start_product<Element, 64, true>(dk, columns_of(smem.d_scores), columns_of(smem.q));
    await_products<0>(dk, dv);
    __syncthreads();
    const bool goes_on = step + 1 < run.steps();
    if (goes_on) load_queries(step + 1);
    const RowAdder to_queries(upper, lower);
#pragma unroll
    for (int panel = 0; panel < kDim / kPanelColumns; ++panel) {
      float dq[32];
      start_product<Element, 64, false>(dq, rows_of(smem.d_scores), columns_of(smem.k, panel));
      await_products<0>(dq);
      to_queries.add<kDim>(gradients.dq_sums, panel * kPanelColumns, dq);
    }
    if (run.ends_tile(step)) {
      __syncthreads();
      if (goes_on) run.load_keys(step + 1, smem.k, smem.v);
      const RowAdder to_keys(run.key_row(step, fragment_row()), run.key_row(step, fragment_row() + 8));
      to_keys.add<kDim>(gradients.dk_sums, 0, dk);
      to_keys.add<kValueDim>(gradients.dv_sums, 0, dv);
      clear(dk);
      clear(dv);
    }
    __syncwarp();
  }
}

}  // namespace cubind::attention::gather
