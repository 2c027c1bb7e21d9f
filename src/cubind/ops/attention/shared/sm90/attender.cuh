// The main loop of a forward pass that holds queries and streams whole tiles of keys, up to dim 256.
#pragma once

#include "cubind/ops/attention/shared/sm90/pipeline.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"

namespace cubind::attention {

/// The warpgroups of a block alternate at the tensor cores, so that one multiplies while another is in its softmax.
inline constexpr bool kPingPong = Config::ping_pong && kWarpgroups > 1;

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

/// A math warpgroup, from its first task to its last. `Pass` is the op's side of it:
///
///   Element, Queries (HeldRows), kTileKv, kValueWidth, kValuesLag, kQueryStages
///   Smem   has queries[], resident_ring, and for k and v in their order of use stages[], steps[] and ring
///   Task   has status and slot, and a first_query below 0 if Config::skips_idle_rows and the warpgroup has no rows
///   Step   has is_last
///   take_task, exp2_scale, score_and_hide and store
///
/// One that runs a call's function also has `prepare` for a step whose scores are under way, `drop` for its weights,
/// `skip_step`, and kScoresMayClimb.
template <class Pass>
class Attender {
  using Element = typename Pass::Element;
  using Smem = typename Pass::Smem;
  using Task = typename Pass::Task;
  using Step = typename Pass::Step;
  using Queries = typename Pass::Queries;
  using Scores = float[Pass::kTileKv / 2];
  using Weights = uint32_t[Pass::kTileKv / 4];
  using Sums = float[Pass::kValueWidth / 2];
  static constexpr int kTileKv = Pass::kTileKv;
  static constexpr bool kValuesLag = Pass::kValuesLag;
  static constexpr bool kQueriesInRegisters = Config::queries_in_registers;
  static constexpr bool kChainsTasks = Config::chains_tasks;
  static constexpr bool kScoresMayClimb = requires { requires Pass::kScoresMayClimb; };
  static constexpr bool kRunsFunction = requires { requires Pass::kRunsFunction; };
  static_assert(kValuesLag || !kChainsTasks);

 public:
  __device__ __forceinline__ Attender(const Pass& pass, Smem& smem, int warpgroup)
      : pass_(pass), smem_(smem), warpgroup_(warpgroup), ping_pong_(warpgroup) {}

  __device__ __forceinline__ void run() {
    Task task = next_task();
    while (task.status != Status::kFinished) {
      if (is_idle(task)) {
        if (task.status == Status::kBusy) sit_out(task);
        task = next_task();
        continue;
      }
      Softmax softmax;
      Sums sums;
      Task next;
      const bool is_busy = task.status == Status::kBusy;
      if (!is_busy) {
        clear(sums);
      } else if constexpr (kValuesLag) {
        attend_pipelined(task, next, softmax, sums);
      } else {
        attend_in_order(task, softmax, sums);
      }
      store(task, softmax, sums);
      if (!kChainsTasks || !is_busy) next = next_task();
      task = next;
    }
    ping_pong_.finish();
  }

 private:
  __device__ __forceinline__ Task next_task() { return pass_.take_task(smem_, warpgroup_, task_at_); }

  static __device__ __forceinline__ bool is_idle(const Task& task) {
    return Config::skips_idle_rows && uniform(task.first_query < 0);
  }
  static __device__ __forceinline__ bool has_work(const Task& task) {
    return task.status == Status::kBusy && !is_idle(task);
  }

  __device__ __forceinline__ void store(const Task& task, const Softmax& softmax, Sums& sums) {
    pass_.store(smem_, task, warpgroup_, softmax, sums);
    __syncwarp();
  }

  __device__ __forceinline__ void prepare(const Task& task, const Step& step) {
    if constexpr (kRunsFunction) pass_.prepare(task, step);
  }
  __device__ __forceinline__ void drop(Weights& weights) {
    if constexpr (kRunsFunction) pass_.drop(weights);
  }

  /// For a warpgroup that has none of a task's queries.
  __device__ __forceinline__ void sit_out(const Task& task) {
    smem_.resident_ring.release(task.slot);
    // The last step comes with its k, and again with its v. Each step has one turn.
    for (int ends = 0, taken = 0; ends < 2; ++taken) {
      const uint32_t slot = smem_.ring.take(at_);
      if (taken % 2 == 0) {
        ping_pong_.wait();
        ping_pong_.pass();
      }
      if constexpr (kRunsFunction) {
        if (taken % 2 == 1) pass_.skip_step();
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
  __device__ __forceinline__ uint32_t start_sums(Sums& sums, const Weights& weights) {
    const uint32_t slot = smem_.ring.take(at_);
    start_product<Element, kTileKv, true>(sums, weights, columns_of(smem_.stages[slot]));
    return slot;
  }

  /// Starts q.k for its own keys and p.v for those of the step before, and then takes the softmax. True if it is the
  /// task's last step.
  __device__ __forceinline__ bool lagging_step(const Task& task, const Queries& q, Softmax& softmax, Weights& weights,
                                               Sums& sums) {
    Scores scores;
    const uint32_t k_slot = smem_.ring.take(at_);
    ping_pong_.wait();
    q.start_times(scores, smem_.stages[k_slot]);
    const uint32_t v_slot = start_sums(sums, weights);
    ping_pong_.pass();
    const Step step = smem_.steps[k_slot];
    prepare(task, step);
    await_products<1>(scores);
    smem_.ring.release(k_slot);
    pass_.score_and_hide(task, step, scores);
    await_products<0>(sums);
    smem_.ring.release(v_slot);
    if (kScoresMayClimb && is_climbing_) is_climbing_ = softmax.follow(scores, pass_.exp2_scale(), sums);
    if (softmax.weigh_on_trust<Element>(scores, pass_.exp2_scale(), weights, sums)) is_climbing_ = true;
    drop(weights);
    return step.is_last;
  }

  /// Each p.v lags a step behind its q.k. If tasks are chained, the next one's first q.k runs while this one's results
  /// are stored. `task` then ends as the last of the chain, with its results still to store, and `next` follows it.
  __device__ __forceinline__ void attend_pipelined(Task& task, Task& next, Softmax& softmax, Sums& sums) {
    Queries q(smem_.queries[task.slot], warpgroup_);
    Scores scores;
    Weights weights;
    if constexpr (kChainsTasks) ping_pong_.wait();
    uint32_t k_slot = start_scores(scores, q);
    if constexpr (kChainsTasks) ping_pong_.pass();
    if constexpr (kQueriesInRegisters) smem_.resident_ring.release(task.slot);
    Step step = smem_.steps[k_slot];
    prepare(task, step);
    await_products<0>(scores);
#pragma unroll 1
    while (true) {
      smem_.ring.release(k_slot);
      softmax = {};
      pass_.score_and_hide(task, step, scores);
      softmax.follow(scores, pass_.exp2_scale());
      softmax.weigh(scores, pass_.exp2_scale());
      pack_fragment<Element>(weights, scores);
      drop(weights);
      clear(sums);
#pragma unroll 1
      for (int is_last = step.is_last; !uniform(is_last);) is_last = lagging_step(task, q, softmax, weights, sums);
      if constexpr (!kQueriesInRegisters) smem_.resident_ring.release(task.slot);
      if constexpr (!kChainsTasks) break;
      next = next_task();
      if (!has_work(next)) break;
      q = Queries(smem_.queries[next.slot], warpgroup_);
      ping_pong_.wait();
      const uint32_t v_slot = start_sums(sums, weights);
      k_slot = start_scores(scores, q);
      ping_pong_.pass();
      if constexpr (kQueriesInRegisters) smem_.resident_ring.release(next.slot);
      step = smem_.steps[k_slot];
      await_products<1>(sums);
      smem_.ring.release(v_slot);
      store(task, softmax, sums);
      prepare(next, step);
      await_products<0>(scores);
      task = next;
    }
    const uint32_t v_slot = start_sums(sums, weights);
    await_products<0>(sums);
    smem_.ring.release(v_slot);
  }

  /// Each step ends before the next begins. The weights then take the registers of the scores, which leaves room for
  /// the widest sums, and only the other warpgroup's products run beside the softmax.
  __device__ __forceinline__ void attend_in_order(const Task& task, Softmax& softmax, Sums& sums) {
    static_assert(kValuesLag || !kQueriesInRegisters, "ptxas would put the weights in the registers of q");
    const Queries q(smem_.queries[task.slot], warpgroup_);
    clear(sums);
    Step step;
#pragma unroll 1
    do {
      Scores scores;
      const uint32_t k_slot = smem_.ring.take(at_);
      ping_pong_.wait();
      q.start_times(scores, smem_.stages[k_slot]);
      ping_pong_.pass();
      step = smem_.steps[k_slot];
      prepare(task, step);
      await_products<0>(scores);
      smem_.ring.release(k_slot);
      if (step.is_last) smem_.resident_ring.release(task.slot);
      pass_.score_and_hide(task, step, scores);
      if (softmax.follow(scores, pass_.exp2_scale())) softmax.rescale(sums);
      softmax.weigh(scores, pass_.exp2_scale());
      Weights weights;
      pack_fragment<Element>(weights, scores);
      drop(weights);
      const uint32_t v_slot = smem_.ring.take(at_);
      ping_pong_.wait();
      start_product<Element, kTileKv, true>(sums, weights, columns_of(smem_.stages[v_slot]));
      ping_pong_.pass();
      await_products<0>(sums);
      smem_.ring.release(v_slot);
    } while (!uniform(step.is_last));
  }

  Pass pass_;
  Smem& smem_;
  int warpgroup_;
  PingPong ping_pong_;
  /// While each step outgrows the one before, as under a position bias, trust would only make it start again.
  bool is_climbing_ = false;
  RingPosition<kStages> at_;
  RingPosition<Pass::kQueryStages> task_at_;
};

}  // namespace cubind::attention
