// The forward pass past dim 256. Two warpgroups share 64 queries. Each multiplies half of the features of q and k, both
// take the softmax of the sum, and each keeps half of the features of the result.
#pragma once

#include "cubind/ops/attention/sparse/sm90/forward_epilogue.cuh"
#include "cubind/ops/attention/sparse/sm90/wide/key_stream.cuh"

namespace cubind::attention {

static_assert(kSharesQueries && 2 * kKeyHalf <= kDim);

struct WideForwardSmem : WideRowSmem<1, 2> {
  Mailbox<float, kStepScores> halves[2];

  __device__ __forceinline__ void init_barriers() {
    WideRowSmem::init_barriers();
    for (auto& half : halves) half.init();
  }
};

class ForwardOrder {
 public:
  using Smem = WideForwardSmem;

  __device__ __forceinline__ explicit ForwardOrder(Smem& smem) : first_(smem.rings[0]), second_(smem.rings[1]) {}
  template <class Load>
  __device__ __forceinline__ void send(const Load& k, const Load& v) {
    send_side_by_side<kKeyHalf, kKeyHalf>(first_, k, 0, second_, k, kKeyHalf);
    send_side_by_side<kValueHalf, kValueHalf>(first_, v, 0, second_, v, kValueHalf);
  }

 private:
  ChunkWriter<Smem::kSlots> first_, second_;
};

__device__ __forceinline__ void attend_in_halves(const Params& params, WideForwardSmem& smem, int warpgroup,
                                                 const ForwardResults& results) {
  ChunkReader ring(smem.rings[warpgroup]);
  StepRing<KeyStep>::Position step_at;
  RingPosition<1> sent_at, received_at;
  take_tasks(smem, 0, [&](const RowTask& task, bool is_busy) CUBIND_INLINED {
    Softmax softmax;
    LargestScores largest;
    float sums[kValueHalf / 2];
    clear(sums);
    if (is_busy) {
      sum_steps(ring, sums, [&](PackedScores& weights, PendingChunk<decltype(ring)> after_earlier) CUBIND_INLINED {
        const KeyStep step = smem.steps.receive(step_at);
        float scores[kStepScores];
        ring.start_scores<kKeyHalf>(scores, smem.queries[0], 0, warpgroup * kKeyHalf / kPanelColumns, after_earlier);
        const StepFunction<kStepTokens> function(params, warp_place(task, step.first_key));
        await_products<0>(scores, sums);
        ring.release();
        smem.halves[warpgroup].send(sent_at, scores);
        smem.halves[1 - warpgroup].receive(received_at, [&](int i, float half) { scores[i] += half; });
        score_and_hide(params, task, step, scores, function);
        largest.watch(scores);
        softmax.follow(scores, params.rule.exp2_scale, sums);
        softmax.weigh(scores, params.rule.exp2_scale);
        pack_fragment<Element>(weights, scores);
        function.drop(params, weights);
        return uniform(step.is_last) != 0;
      });
      smem.resident_ring.release(0);
    }
    finish_function(params, task, largest, sums);
    store_results(params, results, task, 0, softmax, sums, warpgroup * kValueHalf);
  });
}

__global__ void __launch_bounds__(kThreads, 1)
    wide_forward(const __grid_constant__ TensorMaps maps, const __grid_constant__ KernelParams params,
                 const __grid_constant__ Queue queue, Element* out, float* lse,
                 const __grid_constant__ SplitResults split_results, const __grid_constant__ TensorMap /*out_map*/) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  using Loader = RowLoader<1, false, WideKeyStream<ForwardOrder>>;
  run_roles<WideForwardSmem>(
      [&](WideForwardSmem& smem) {
        Loader(params, maps, smem).run(queue, Config::may_split ? split_results.splits : 1);
      },
      [&](WideForwardSmem& smem, int warpgroup)
          CUBIND_INLINED { attend_in_halves(params, smem, warpgroup, {out, lse, split_results}); });
}

}  // namespace cubind::attention
