// The forward pass.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/sm90/forward_epilogue.cuh"

namespace cubind::attention {

/// The warpgroups of a block alternate at the tensor cores, so that one multiplies while another is in its softmax.
inline constexpr bool kPingPong = Config::ping_pong && kWarpgroups > 1;
/// The exponentials run beside p.v. Otherwise they wait for it, and packing the weights hides among them.
inline constexpr bool kOverlapSoftmax = Config::overlap_softmax;

using ForwardSmem = RowSmem<1>;
/// The widest sums leave no registers for the weights of the step before.
inline constexpr bool kValuesLag = Config::values_lag;

class PingPong {
 public:
  __device__ __forceinline__ explicit PingPong(int warpgroup) : own_(warpgroup) {
    if (own_ == kWarpgroups - 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    if constexpr (kPingPong) wait_for_turn(1 + own_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kPingPong) pass_turn(own_ == kWarpgroups - 1 ? 1 : 2 + own_, 2 * kWarpgroupThreads);
  }
  /// Takes the turn that is left over, so that no barrier is half full when the block ends.
  __device__ __forceinline__ void finish() const {
    if (own_ == 0) wait();
  }

 private:
  int own_;
};

/// Each step starts q.k for its own keys and p.v for those of the step before, and takes the softmax while the second
/// runs.
__device__ __forceinline__ void attend_pipelined(const Params& params, ForwardSmem& smem, const RowTask& task,
                                                 int warpgroup, const PingPong& ping_pong, RingPosition<kStages>& at,
                                                 Softmax& softmax, float (&out)[kValueWidth / 2]) {
  const QueryOperand<kKeyWidth> q(smem.queries[task.slot], warpgroup);
  uint32_t weights[kTileKv / 4];
  RowStep step;
  {
    float scores[kTileKv / 2];
    const uint32_t k_slot = smem.ring.take(at);
    q.start_times(scores, smem.stages[k_slot]);
    if constexpr (kQueriesInRegisters) smem.resident_ring.release(task.slot);
    step = smem.steps[k_slot];
    await_products<0>(scores);
    smem.ring.release(k_slot);
    score_and_hide(params, task, step, scores);
    softmax.follow(scores, params.rule.exp2_scale);
    softmax.weigh(scores, params.rule.exp2_scale);
    pack_fragment<Element>(weights, scores);
  }
#pragma unroll 1
  while (!uniform(step.is_last)) {
    float scores[kTileKv / 2];
    const uint32_t k_slot = smem.ring.take(at);
    ping_pong.wait();
    q.start_times(scores, smem.stages[k_slot]);
    const uint32_t v_slot = smem.ring.take(at);
    start_product<Element, kTileKv, true>(out, weights, columns_of(smem.stages[v_slot]));
    ping_pong.pass();
    step = smem.steps[k_slot];
    await_products<1>(scores);
    smem.ring.release(k_slot);
    score_and_hide(params, task, step, scores);
    if constexpr (Config::trusts_reference) {
      await_products<0>(out);
      smem.ring.release(v_slot);
      softmax.weigh_on_trust<Element>(scores, params.rule.exp2_scale, weights, out);
    } else {
      const bool outgrown = softmax.follow(scores, params.rule.exp2_scale);
      if constexpr (kOverlapSoftmax) {
        softmax.weigh(scores, params.rule.exp2_scale);
        keep_before_wait(softmax.witness());
      }
      await_products<0>(out);
      smem.ring.release(v_slot);
      if (outgrown) softmax.rescale(out);
      if constexpr (!kOverlapSoftmax) softmax.weigh(scores, params.rule.exp2_scale);
      pack_fragment<Element>(weights, scores);
    }
  }
  if constexpr (!kQueriesInRegisters) smem.resident_ring.release(task.slot);
  const uint32_t v_slot = smem.ring.take(at);
  start_product<Element, kTileKv, true>(out, weights, columns_of(smem.stages[v_slot]));
  await_products<0>(out);
  smem.ring.release(v_slot);
}

/// Each step ends before the next begins. The weights then take the registers of the scores, which leaves room for the
/// widest sums, and only the other warpgroup's products run beside the softmax.
__device__ __forceinline__ void attend_in_order(const Params& params, ForwardSmem& smem, const RowTask& task,
                                                int warpgroup, const PingPong& ping_pong, RingPosition<kStages>& at,
                                                Softmax& softmax, float (&out)[kValueWidth / 2]) {
  static_assert(kValuesLag || !kQueriesInRegisters, "ptxas would put the weights in the registers of q");
  const QueryOperand<kKeyWidth> q(smem.queries[task.slot], warpgroup);
  RowStep step;
#pragma unroll 1
  do {
    float scores[kTileKv / 2];
    const uint32_t k_slot = smem.ring.take(at);
    ping_pong.wait();
    q.start_times(scores, smem.stages[k_slot]);
    ping_pong.pass();
    step = smem.steps[k_slot];
    await_products<0>(scores);
    smem.ring.release(k_slot);
    if (step.is_last) smem.resident_ring.release(task.slot);
    score_and_hide(params, task, step, scores);
    if (softmax.follow(scores, params.rule.exp2_scale)) softmax.rescale(out);
    softmax.weigh(scores, params.rule.exp2_scale);
    uint32_t weights[kTileKv / 4];
    pack_fragment<Element>(weights, scores);
    const uint32_t v_slot = smem.ring.take(at);
    ping_pong.wait();
    start_product<Element, kTileKv, true>(out, weights, columns_of(smem.stages[v_slot]));
    ping_pong.pass();
    await_products<0>(out);
    smem.ring.release(v_slot);
  } while (!uniform(step.is_last));
}

/// For a warpgroup that has none of a task's queries.
__device__ __forceinline__ void sit_out(ForwardSmem& smem, const RowTask& task, RingPosition<kStages>& at) {
  smem.resident_ring.release(task.slot);
  // The last step comes with its k, and again with its v.
  for (int ends = 0; ends < 2;) {
    const uint32_t slot = smem.ring.take(at);
    ends += uniform(smem.steps[slot].is_last);
    smem.ring.release(slot);
  }
}

__device__ __forceinline__ void attend_and_store(const Params& params, ForwardSmem& smem, int warpgroup,
                                                 const ForwardResults& results) {
  const PingPong ping_pong(warpgroup);
  RingPosition<kStages> at;
  take_tasks(smem, warpgroup, [&](const RowTask& task, bool is_busy) {
    if (Config::skips_idle_rows && uniform(task.first_query < 0)) {
      if (is_busy) sit_out(smem, task, at);
      return;
    }
    Softmax softmax;
    float sums[kValueWidth / 2];
    clear(sums);
    constexpr auto attend = kValuesLag ? attend_pipelined : attend_in_order;
    if (is_busy) attend(params, smem, task, warpgroup, ping_pong, at, softmax, sums);
    store_results(params, results, task, warpgroup, softmax, sums);
  });
  ping_pong.finish();
}

__global__ void __launch_bounds__(kThreads, 1)
    forward(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params params,
            const __grid_constant__ Queue queue, Element* out, float* lse,
            const __grid_constant__ SplitResults split_results) {
  let_next_kernel_start();
  run_roles<ForwardSmem>(
      [&](ForwardSmem& smem) {
        prefetch_map(maps.k);
        prefetch_map(maps.q);
        prefetch_map(maps.v);
        wait_for_previous_kernel();
        RowLoader<1, kValuesLag>(params, maps, smem).run(queue, Config::may_split ? split_results.splits : 1);
      },
      [&](ForwardSmem& smem, int warpgroup) {
        wait_for_previous_kernel();
        attend_and_store(params, smem, warpgroup, {out, lse, split_results});
      });
}

}  // namespace cubind::attention
