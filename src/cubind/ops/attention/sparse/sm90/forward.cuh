// The forward pass.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/sparse/sm90/forward_epilogue.cuh"

namespace cubind::attention {

/// The warpgroups of a block alternate at the tensor cores, so that one multiplies while another is in its softmax.
inline constexpr bool kPingPong = Config::ping_pong && kWarpgroups > 1;
/// The exponentials run beside p.v. Otherwise they wait for it, and packing the weights hides among them.
inline constexpr bool kOverlapSoftmax = Config::overlap_softmax;

template <bool kStagesOutput>
struct SmemWithOutput : RowSmem<1> {};
template <>
struct SmemWithOutput<true> : RowSmem<1> {
  OutputTile out;
};
using ForwardSmem = SmemWithOutput<Config::stages_output>;

/// The widest sums leave no registers for the weights of the step before.
inline constexpr bool kValuesLag = Config::values_lag;

inline constexpr bool kChainsTasks = Config::chains_tasks && kValuesLag;
inline constexpr bool kHalvesDiagonal =
    Config::halves_diagonal && Rule{}.ends_keys() && kBlock == 128 && kTileHeads == 1;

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

/// A math warpgroup, from its first task to its last.
class Attender {
 public:
  __device__ __forceinline__ Attender(const Params& params, ForwardSmem& smem, int warpgroup,
                                      const ForwardResults& results, const TensorMap& out_map)
      : params_(params),
        smem_(smem),
        results_(results),
        out_map_(out_map),
        warpgroup_(warpgroup),
        ping_pong_(warpgroup) {}

  __device__ __forceinline__ void run() {
    RowTask task = next_task();
    while (task.status != Status::kFinished) {
      if (is_idle(task)) {
        if (task.status == Status::kBusy) sit_out(task);
        task = next_task();
        continue;
      }
      Softmax softmax;
      Sums sums;
      RowTask next;
      const bool is_busy = task.status == Status::kBusy;
      if (!is_busy) {
        clear(sums);
      } else if constexpr (kValuesLag) {
        attend_pipelined(task, next, softmax, sums);
      } else {
        attend_in_order(task, softmax, sums);
      }
      store(smem_, task, softmax, sums);
      if (!kChainsTasks || !is_busy) next = next_task();
      task = next;
    }
    ping_pong_.finish();
    if constexpr (Config::stages_output) wait_for_bulk_reads();
  }

 private:
  using Scores = float[kTileKv / 2];
  using Weights = uint32_t[kTileKv / 4];
  using Sums = float[kValueWidth / 2];
  using Queries = QueryOperand<kKeyWidth>;

  __device__ __forceinline__ RowTask next_task() { return take_task(smem_, warpgroup_, task_at_); }

  static __device__ __forceinline__ bool is_idle(const RowTask& task) {
    return Config::skips_idle_rows && uniform(task.first_query < 0);
  }
  static __device__ __forceinline__ bool has_work(const RowTask& task) {
    return task.status == Status::kBusy && !is_idle(task);
  }

  template <class Smem>
  __device__ __forceinline__ void store(Smem& smem, const RowTask& task, const Softmax& softmax, const Sums& sums) {
    if (Config::stages_output && !(Config::may_split && results_.of_splits.splits > 1)) {
      if constexpr (Config::stages_output)
        store_staged(params_, out_map_, results_.lse, smem.out, task, warpgroup_, softmax, sums);
    } else {
      store_results(params_, results_, task, warpgroup_, softmax, sums);
    }
    __syncwarp();
  }

  /// For a warpgroup that has none of a task's queries.
  __device__ __forceinline__ void sit_out(const RowTask& task) {
    smem_.resident_ring.release(task.slot);
    // The last step comes with its k, and again with its v. Each step has one turn.
    for (int ends = 0, taken = 0; ends < 2; ++taken) {
      const uint32_t slot = smem_.ring.take(at_);
      if (taken % 2 == 0) {
        ping_pong_.wait();
        ping_pong_.pass();
      }
      ends += uniform(smem_.steps[slot].is_last);
      smem_.ring.release(slot);
    }
  }

  /// These two give the slot that their product reads.
  __device__ __forceinline__ uint32_t start_scores(Scores& scores, const Queries& q) {
    const uint32_t slot = smem_.ring.take(at_);
    q.start_times(scores, smem_.stages[slot]);
    return slot;
  }
  __device__ __forceinline__ uint32_t start_sums(Sums& sums, const Weights& weights, bool is_half = false) {
    const uint32_t slot = smem_.ring.take(at_);
    if (is_half) {
      start_product<Element, kTileKv / 2, true>(sums, weights, columns_of(smem_.stages[slot]));
    } else {
      start_product<Element, kTileKv, true>(sums, weights, columns_of(smem_.stages[slot]));
    }
    return slot;
  }

  /// Waits for the scores of a task's first step.
  __device__ __forceinline__ RowStep await_first_scores(const RowTask& task, Scores& scores, uint32_t k_slot) {
    if constexpr (kQueriesInRegisters) smem_.resident_ring.release(task.slot);
    const RowStep step = smem_.steps[k_slot];
    await_products<0>(scores);
    smem_.ring.release(k_slot);
    return step;
  }

  /// Whether the calling warpgroup sees none of the second half of a task's last keys, as on a causal diagonal.
  __device__ __forceinline__ bool needs_only_half(const RowTask& task, const RowStep& step) const {
    if constexpr (!kHalvesDiagonal) return false;
    const KeyBlock block = step.blocks[0];
    const auto tile = TileOrigin::by_queries(task.first_query, block.block() * kBlock - block.pad(), task.shift);
    return uniform(step.is_last && params_.rule.visible_keys<kBlock>(tile, kFragmentRows - 1).end <= kTileKv / 2);
  }

  /// Starts q.k for the first kKeys keys of its step and p.v for the step before, and takes the softmax.
  template <int kKeys>
  __device__ __forceinline__ void lagging_step(const RowTask& task, const RowStep& step, uint32_t k_slot,
                                               const Queries& q, Softmax& softmax, Weights& weights, Sums& sums) {
    const float scale = params_.rule.exp2_scale;
    float scores[kKeys / 2];
    uint32_t new_weights[kKeys / 4];
    ping_pong_.wait();
    q.start_times(scores, smem_.stages[k_slot]);
    const uint32_t v_slot = start_sums(sums, weights);
    ping_pong_.pass();
    await_products<1>(scores);
    smem_.ring.release(k_slot);
    score_and_hide(params_, task, step, scores);
    if constexpr (Config::trusts_reference) {
      await_products<0>(sums);
      smem_.ring.release(v_slot);
      softmax.weigh_on_trust<Element, Config::probe>(scores, scale, new_weights, sums);
    } else {
      const bool outgrown = softmax.follow(scores, scale);
      if constexpr (kOverlapSoftmax) {
        softmax.weigh(scores, scale);
        keep_before_wait(softmax.witness());
      }
      await_products<0>(sums);
      smem_.ring.release(v_slot);
      if (outgrown) softmax.rescale(sums);
      if constexpr (!kOverlapSoftmax) softmax.weigh(scores, scale);
      pack_fragment<Element>(new_weights, scores);
    }
#pragma unroll
    for (int i = 0; i < kKeys / 4; ++i) weights[i] = new_weights[i];
  }

  /// The steps after a task's first. True if the last took only half its keys.
  __device__ __forceinline__ bool take_steps(const RowTask& task, RowStep step, const Queries& q, Softmax& softmax,
                                             Weights& weights, Sums& sums) {
#pragma unroll 1
    while (!uniform(step.is_last)) {
      const uint32_t k_slot = smem_.ring.take(at_);
      step = smem_.steps[k_slot];
      if (needs_only_half(task, step)) {
        lagging_step<kHalvesDiagonal ? kTileKv / 2 : kTileKv>(task, step, k_slot, q, softmax, weights, sums);
        return true;
      }
      lagging_step<kTileKv>(task, step, k_slot, q, softmax, weights, sums);
    }
    return false;
  }

  /// Each p.v lags a step behind its q.k. If tasks are chained, the next one's first q.k runs while this one's results
  /// are stored. `task` then ends as the last of the chain, with its results still to store, and `next` follows it.
  __device__ __forceinline__ void attend_pipelined(RowTask& task, RowTask& next, Softmax& softmax, Sums& sums) {
    Queries q(smem_.queries[task.slot], warpgroup_);
    Scores first_scores;
    if constexpr (kChainsTasks) ping_pong_.wait();
    const uint32_t first_slot = start_scores(first_scores, q);
    if constexpr (kChainsTasks) ping_pong_.pass();
    RowStep step = await_first_scores(task, first_scores, first_slot);
    Weights weights;
    bool is_half;
#pragma unroll 1
    while (true) {
      softmax = {};
      score_and_hide(params_, task, step, first_scores);
      softmax.follow(first_scores, params_.rule.exp2_scale);
      softmax.weigh(first_scores, params_.rule.exp2_scale);
      pack_fragment<Element>(weights, first_scores);
      clear(sums);
      is_half = take_steps(task, step, q, softmax, weights, sums);
      if constexpr (!kQueriesInRegisters) smem_.resident_ring.release(task.slot);
      if constexpr (!kChainsTasks) break;
      next = next_task();
      if (!has_work(next)) break;
      q = Queries(smem_.queries[next.slot], warpgroup_);
      ping_pong_.wait();
      const uint32_t v_slot = start_sums(sums, weights, is_half);
      const uint32_t k_slot = start_scores(first_scores, q);
      ping_pong_.pass();
      if constexpr (kQueriesInRegisters) smem_.resident_ring.release(next.slot);
      step = smem_.steps[k_slot];
      await_products<1>(sums);
      smem_.ring.release(v_slot);
      store(smem_, task, softmax, sums);
      await_products<0>(first_scores);
      smem_.ring.release(k_slot);
      task = next;
    }
    const uint32_t v_slot = start_sums(sums, weights, is_half);
    await_products<0>(sums);
    smem_.ring.release(v_slot);
  }

  /// Each step ends before the next begins. The weights then take the registers of the scores, which leaves room for
  /// the widest sums, and only the other warpgroup's products run beside the softmax.
  __device__ __forceinline__ void attend_in_order(const RowTask& task, Softmax& softmax, Sums& sums) {
    static_assert(kValuesLag || !kQueriesInRegisters, "ptxas would put the weights in the registers of q");
    const Queries q(smem_.queries[task.slot], warpgroup_);
    clear(sums);
    RowStep step;
#pragma unroll 1
    do {
      Scores scores;
      const uint32_t k_slot = smem_.ring.take(at_);
      ping_pong_.wait();
      q.start_times(scores, smem_.stages[k_slot]);
      ping_pong_.pass();
      step = smem_.steps[k_slot];
      await_products<0>(scores);
      smem_.ring.release(k_slot);
      if (step.is_last) smem_.resident_ring.release(task.slot);
      score_and_hide(params_, task, step, scores);
      if (softmax.follow(scores, params_.rule.exp2_scale)) softmax.rescale(sums);
      softmax.weigh(scores, params_.rule.exp2_scale);
      Weights weights;
      pack_fragment<Element>(weights, scores);
      const uint32_t v_slot = smem_.ring.take(at_);
      ping_pong_.wait();
      start_product<Element, kTileKv, true>(sums, weights, columns_of(smem_.stages[v_slot]));
      ping_pong_.pass();
      await_products<0>(sums);
      smem_.ring.release(v_slot);
    } while (!uniform(step.is_last));
  }

  const Params& params_;
  ForwardSmem& smem_;
  const ForwardResults& results_;
  const TensorMap& out_map_;
  int warpgroup_;
  PingPong ping_pong_;
  RingPosition<kStages> at_;
  RingPosition<kQueryStages> task_at_;
};

__global__ void __launch_bounds__(kThreads, 1)
    forward(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params params,
            const __grid_constant__ Queue queue, Element* out, float* lse,
            const __grid_constant__ SplitResults split_results, const __grid_constant__ TensorMap out_map) {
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
        Attender(params, smem, warpgroup, {out, lse, split_results}, out_map).run();
      });
}

}  // namespace cubind::attention
