// The forward pass. Each step starts q.k for its own keys and p.v for those of the step before, and takes the softmax
// while the second runs.
#pragma once

#include "cubind/ops/attention/sm90_row_loader.cuh"

namespace cubind::attention {

/// The warpgroups of a block take turns at the tensor cores, so that one multiplies while another is in its softmax.
inline constexpr bool kTakeTurns = TAKE_TURNS && kWarpgroups > 1;
/// The exponentials run beside p.v. Otherwise they wait for it, and packing the weights hides among them.
inline constexpr bool kOverlapSoftmax = OVERLAP_SOFTMAX;

using ForwardSmem = RowSmem<1>;

/// The running softmax of this thread's two rows. The reference that is subtracted from the scores follows their
/// maximum only when that outgrows it by kSlack, so most steps rescale nothing.
class Softmax {
 public:
  /// Takes in the maximum of the scores. True if the sums so far must be rescaled, in the whole warp alike.
  __device__ __forceinline__ bool follow(const float (&scores)[kTileKv / 2], float exp2_scale) {
    float highest[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float even = scores[2 * half];
      float odd = scores[2 * half + 1];
#pragma unroll
      for (int at = 4 + 2 * half; at < kTileKv / 2; at += 4) {
        even = fmaxf(even, scores[at]);
        odd = fmaxf(odd, scores[at + 1]);
      }
      highest[half] = fmaxf(even, odd) * exp2_scale;
    }
    const bool outgrown =
        __any_sync(kWholeWarp, highest[0] > reference_[0] + kSlack || highest[1] > reference_[1] + kSlack);
    if (outgrown) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float reference = fmaxf(reference_[half], max_of_lanes<4>(highest[half]));
        factor_[half] = fast_exp2(reference_[half] - reference);
        reference_[half] = reference;
        total_[half] *= factor_[half];
      }
    }
    return outgrown;
  }

  /// Turns scores into weights.
  __device__ __forceinline__ void weigh(float (&scores)[kTileKv / 2], float exp2_scale) {
    float sums[4] = {total_[0], 0, total_[1], 0};
#pragma unroll
    for (int at = 0; at < kTileKv / 2; ++at) {
      scores[at] = fast_exp2(fmaf(scores[at], exp2_scale, -reference_[at / 2 % 2]));
      sums[at % 4] = at == 1 || at == 3 ? scores[at] : sums[at % 4] + scores[at];
    }
    total_[0] = sums[0] + sums[1];
    total_[1] = sums[2] + sums[3];
  }

  __device__ __forceinline__ void rescale(float (&out)[kDim / 2]) const {
#pragma unroll
    for (int at = 0; at < kDim / 2; ++at) out[at] *= factor_[at / 2 % 2];
  }

  __device__ __forceinline__ float witness() const { return total_[0] + total_[1]; }

  struct Result {
    float out_scale, lse;
  };

  __device__ __forceinline__ Result finish(int half, float sink) const {
    float total = sum_of_lanes<4>(total_[half]);
    if (total == 0) return {0, sink};
    float reference = reference_[half];
    float factor = 1;
    if constexpr (kHasSinks) {
      reference = fmaxf(reference, sink * kLog2E);
      factor = fast_exp2(reference_[half] - reference);
      total = total * factor + fast_exp2(sink * kLog2E - reference);
    }
    return {__fdividef(factor, total), (reference + __log2f(total)) * kLn2};
  }

 private:
  /// In base 2. Weights stay below 2^kSlack, which fp16 holds.
  static constexpr float kSlack = 6;
  /// Finite, because a row with no visible key yet would otherwise give -inf - (-inf).
  static constexpr float kLowest = -3.402823466e38f;

  float reference_[2] = {kLowest, kLowest};
  float total_[2] = {0, 0};  ///< This thread's share.
  float factor_[2];
};

class Turns {
 public:
  __device__ __forceinline__ explicit Turns(int warpgroup) : own_(warpgroup) {
    if (own_ == kWarpgroups - 1) pass();
  }
  __device__ __forceinline__ void wait() const {
    if constexpr (kTakeTurns) sync_named(1 + own_, 2 * kWarpgroupThreads);
  }
  __device__ __forceinline__ void pass() const {
    if constexpr (kTakeTurns) arrive_named(own_ == kWarpgroups - 1 ? 1 : 2 + own_, 2 * kWarpgroupThreads);
  }
  /// Takes the turn that is left over, so that no barrier is half full when the block ends.
  __device__ __forceinline__ void finish() const {
    if (own_ == 0) wait();
  }

 private:
  int own_;
};

__device__ __forceinline__ void attend(const Params& params, ForwardSmem& smem, const RowWork& work, int warpgroup,
                                       const Turns& turns, RingPosition<kStages>& at, Softmax& softmax,
                                       float (&out)[kDim / 2]) {
  const QueryOperand q(smem.queries[0], warpgroup);
  if constexpr (kQueriesInRegisters) smem.resident_ring.release(0);
  uint32_t weights[kTileKv / 4];
  RowStep step;
  {
    float scores[kTileKv / 2];
    const uint32_t k_slot = smem.ring.take(at);
    q.start_times(scores, smem.stages[k_slot]);
    step = smem.steps[k_slot];
    await_products<0>(scores);
    smem.ring.release(k_slot);
    shape_and_hide(params, work, step, scores);
    softmax.follow(scores, params.exp2_scale);
    softmax.weigh(scores, params.exp2_scale);
    pack_fragment<Element>(weights, scores);
  }
#pragma unroll 1
  while (!uniform(step.is_last)) {
    float scores[kTileKv / 2];
    const uint32_t k_slot = smem.ring.take(at);
    turns.wait();
    q.start_times(scores, smem.stages[k_slot]);
    const uint32_t v_slot = smem.ring.take(at);
    start_product<Element, kTileKv, true>(out, weights, columns_of(smem.stages[v_slot]));
    turns.pass();
    step = smem.steps[k_slot];
    await_products<1>(scores);
    smem.ring.release(k_slot);
    shape_and_hide(params, work, step, scores);
    const bool outgrown = softmax.follow(scores, params.exp2_scale);
    if constexpr (kOverlapSoftmax) {
      softmax.weigh(scores, params.exp2_scale);
      keep_before_wait(softmax.witness());
    }
    await_products<0>(out);
    smem.ring.release(v_slot);
    if (outgrown) softmax.rescale(out);
    if constexpr (!kOverlapSoftmax) softmax.weigh(scores, params.exp2_scale);
    pack_fragment<Element>(weights, scores);
  }
  if constexpr (!kQueriesInRegisters) smem.resident_ring.release(0);
  const uint32_t v_slot = smem.ring.take(at);
  start_product<Element, kTileKv, true>(out, weights, columns_of(smem.stages[v_slot]));
  await_products<0>(out);
  smem.ring.release(v_slot);
}

__device__ __forceinline__ void attend_and_store(const Params& params, ForwardSmem& smem, int warpgroup, Element* out,
                                                 float* lse) {
  const Turns turns(warpgroup);
  RingPosition<1> resident_at;
  RingPosition<kStages> at;
  while (true) {
    smem.resident_ring.take(resident_at);
    RowWork work = smem.work;
    const auto status = static_cast<Status>(uniform(static_cast<int>(work.status)));
    if (status == Status::kFinished) return turns.finish();
    work.first_query += warpgroup * kFragmentRows;
    Softmax softmax;
    float sums[kDim / 2];
    clear(sums);
    if (status == Status::kBusy) {
      attend(params, smem, work, warpgroup, turns, at, softmax, sums);
    } else {
      smem.resident_ring.release(0);
    }
    const float sink =
        kHasSinks ? __ldg(params.data_of(params.sinks, work.batch, params.heads) + work.head) : -infinity();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = work.first_query + fragment_row() + 8 * half;
      const Softmax::Result row = softmax.finish(half, sink);
      store_row(query_row(params, out, work.batch, work.head, token), sums, half, row.out_scale);
      if (token < params.q_len && fragment_column() == 0) {
        lse[int64_t{work.batch * params.heads + work.head} * params.q_len + token] = row.lse;
      }
    }
    __syncwarp();
  }
}

__global__ void __launch_bounds__(kThreads, 1)
    forward(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params params,
            const __grid_constant__ Queue queue, Element* out, float* lse) {
  run_roles<ForwardSmem>(
      [&](ForwardSmem& smem) { RowLoader<1>(params, maps, smem).run(queue); },
      [&](ForwardSmem& smem, int warpgroup) { attend_and_store(params, smem, warpgroup, out, lse); });
}

}  // namespace cubind::attention
