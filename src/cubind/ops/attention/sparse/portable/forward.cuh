// The portable forward pass. Each warp holds queries of its own, and the block streams keys past them through one tile
// of k and one of v: v loads during q.k, and the next k during the softmax and p.v.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/ops/attention/sparse/portable/walks.cuh"

namespace cubind::attention {

inline constexpr int kStep = 64;

/// backend.cpp reserves its size. The tile of q follows it, with as many rows as the block holds.
struct alignas(128) ForwardSmem {
  Element streamed[2][kStep][kDim];
  RowTask<kStep> task;
};
static_assert(sizeof(ForwardSmem) == 2 * kStep * kRowBytes + 128, "the Plan reserves a different size");

__device__ __forceinline__ void copy_step(const ForwardSmem& smem, int warp, Product product, int code) {
  const Source source = smem.task.source(product, code);
#pragma unroll 1
  for (int row = warp * 16; row < kStep; row += blockDim.x / 2) {
    copy_rows<16>(shared_address(smem.streamed[product]), row, source, smem.task.count(code));
  }
  commit_copies();
}

/// The exponentials of the step's second half run beside the products of its first.
__device__ __forceinline__ void add_values(const Params& params, const WarpPlace& place, uint32_t v_tile,
                                           const WarpValues<kStep>& scores, Softmax (&softmax)[kStacked],
                                           WarpValues<kDim>& sums) {
  constexpr int kHalf = kStep / 2;
  WarpPairs<kHalf> weights[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float witness = 0;
#pragma unroll
    for (int matrix = 0; matrix < kStacked; ++matrix) {
      float values[kHalf / 2];
#pragma unroll
      for (int at = 0; at < kHalf / 2; ++at) values[at] = scores[matrix][half * kHalf / 2 + at];
      softmax[matrix].weigh(values, params.rule.exp2_scale);
      pack_fragment<Element>(weights[half][matrix], values);
      StepFunction<kHalf>(params, {place.batch, place.head, place.query + 16 * matrix, place.key + half * kHalf})
          .drop(params, weights[half][matrix]);
      witness += softmax[matrix].witness();
    }
    if (half == 1) add_weighted(sums, weights[0], v_tile, params.v_dim);
    // Or ptxas puts off adding the weights up, and runs out of registers.
    keep_before_wait(witness);
  }
  add_weighted(sums, weights[1], v_tile + kHalf * kRowBytes, params.v_dim);
}

__device__ __forceinline__ void attend(const Params& params, const ForwardSmem& smem, int warp,
                                       Softmax (&softmax)[kStacked], LargestScores (&largest)[kStacked],
                                       WarpValues<kDim>& sums) {
  const RowTask<kStep>& task = smem.task;
  const int first_row = warp * kWarpTokens;
  const uint32_t q_tile = shared_address(&smem + 1);
  Walk walk(task.steps.begin, task.steps.end);
  int code = next_step(params, task, walk);
  if (code < 0) return;
  copy_rows<kWarpTokens>(q_tile, first_row,
                         query_source(params, kOfScores, task.batch, task.head).from(task.held.begin),
                         task.held.end - task.held.begin);
  copy_step(smem, warp, kOfScores, code);
#pragma unroll 1
  do {
    const int next = next_step(params, task, walk);
    wait_for_copies<0>();
    __syncthreads();
    copy_step(smem, warp, kOfValues, code);
    WarpValues<kStep> scores;
    dot_products(scores, q_tile + first_row * kRowBytes, shared_address(smem.streamed[kOfScores]), params.dim);

    wait_for_copies<0>();
    __syncthreads();
    if (next >= 0) copy_step(smem, warp, kOfScores, next);
    score_and_hide<true>(params, task, code, first_row, scores);
#pragma unroll
    for (int matrix = 0; matrix < kStacked; ++matrix) {
      largest[matrix].watch(scores[matrix]);
      if (softmax[matrix].follow(scores[matrix], params.rule.exp2_scale)) softmax[matrix].rescale(sums[matrix]);
    }
    add_values(params, task.place(params, code, first_row), shared_address(smem.streamed[kOfValues]), scores, softmax,
               sums);
    code = next;
  } while (code >= 0);
}

/// A warp for each kWarpTokens of the tile.
__global__ void __launch_bounds__(128, kDim == 64 ? 3 : 2)
    portable_forward(const __grid_constant__ KernelParams params, const Grid grid, Element* out, float* lse) {
  ForwardSmem& smem = dynamic_smem<ForwardSmem>();
  if (threadIdx.x == 0) smem.task.start(params, grid);
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  Softmax softmax[kStacked];
  WarpValues<kDim> sums;
  clear_all(sums);
  LargestScores largest[kStacked];
  attend(params, smem, warp, softmax, largest, sums);
#pragma unroll
  for (int matrix = 0; matrix < kStacked; ++matrix) {
    make_up_for_dropout(params, sums[matrix]);
    largest[matrix].report(params, smem.task.place(params, 0, warp * kWarpTokens + 16 * matrix));
  }

  const int batch = smem.task.batch;
  const int head = smem.task.head;
  const float sink = params.has_sinks ? __ldg(params.data_of(params.sinks, batch, params.heads) + head) : -infinity();
#pragma unroll
  for (int eight = 0; eight < 2 * kStacked; ++eight) {
    const int token = smem.task.held.begin + warp * kWarpTokens + 8 * eight + lane_row();
    const Normalizer result = normalizer(softmax[eight / 2].weight(eight % 2), params.has_sinks, sink);
    Element* row = token < params.q_len ? out + params.out_strides.offset(batch, head, token) : nullptr;
    store_row(row, sums[eight / 2], eight % 2, result.out_scale, params.v_dim);
    if (token < params.q_len && fragment_column() == 0) {
      lse[int64_t{batch * params.heads + head} * params.q_len + token] = result.lse;
    }
  }
}

}  // namespace cubind::attention
