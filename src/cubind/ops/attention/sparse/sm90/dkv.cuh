// The main backward kernel. Scores are computed transposed, keys by queries, so that the weights and their gradients
// feed dv and dk from registers. Each stretch of arithmetic has a product running beside it:
//
//   product     d_weights   dv         dk, dq   the next scores
//   arithmetic  weights     d_scores            dq leaves
#pragma once

#include "cubind/ops/attention/sparse/sm90/column_sums.cuh"

namespace cubind::attention {

static_assert(kWarpgroups * kFragmentRows == kBlock);
inline constexpr int kScores = kPartQ / 2;
/// Of the step's dq, each warpgroup computes this many squares.
inline constexpr int kSquares = kTileQ / kFragmentRows * (kDim / kPanelColumns) / kWarpgroups;
inline constexpr bool kHasSlope = Rule{}.has_slope();
/// True if the registers have room for a step's lse.
inline constexpr bool kHoldsLse = kFencesEarly || (!Params::has_segments && !kHasSlope && !kWeighsByFunction);
/// dv starts early on as many of the queries as there are spare registers for the packed weights of.
inline constexpr int kEarlyTerms = kDim == 64 ? kPartQ : 48;

/// Fences only where it is passed as a ProxyFence.
struct PendingFence {
  __device__ __forceinline__ operator ProxyFence() const { return {}; }
};

/// A template, so that `if constexpr` may drop the members that ColumnSmem lacks on some paths of dq.
template <class Smem>
class ColumnMath {
 public:
  __device__ __forceinline__ ColumnMath(const Params& params, const RowStatistics& statistics,
                                        const Gradients& gradients, Smem& smem, int warpgroup)
      : params_(params), statistics_(statistics), gradients_(gradients), smem_(smem), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    if constexpr (kChainsColumns) {
      chain_columns();
    } else {
      take_columns(
          smem_, [&](bool is_busy) CUBIND_INLINED { sum_column(is_busy); },
          [&](const ColumnTask& task) { store(task); });
    }
    if constexpr (kDqPath == DqPath::kThroughSmem) send_square(ProxyFence());
    gradient_sums_.flush();
    if (kDqPath == DqPath::kThroughSmem && elect_one()) wait_for_bulk_reads();
  }

 private:
  __device__ __forceinline__ int first_row() const { return warpgroup_ * kFragmentRows; }

  /// What a step starts from. Shared memory answers slowly while products run, so all of it is read a step ahead.
  struct Step {
    uint32_t slot;
    ColumnStep info;
    float2 lse[kHoldsLse ? kScores / 4 : 1];
    float scores[kScores];
    Weigher<true, kPartQ> weigher;
    float square[kSquareValues];  ///< As a local of add_dq, it would go to the stack.
  };

  template <class Slots>
  __device__ __forceinline__ const float* pair_in(const Slots& slots, uint32_t slot, int part, int group) const {
    return &slots[part == 0 ? slot : kStages + late_at_.slot][8 * group + fragment_column()];
  }

  __device__ __forceinline__ float2 lse_of(uint32_t slot, int part, int group) const {
    return *reinterpret_cast<const float2*>(pair_in(smem_.lse, slot, part, group));
  }

  template <int kPart>
  __device__ __forceinline__ void start_scores(Step& step) {
    if constexpr (kPart == 0) {
      step.slot = smem_.ring.take(at_);
      step.info = smem_.steps[step.slot];
    }
    if constexpr (kHoldsLse) {
#pragma unroll
      for (int i = 0; i < kScores / 4; ++i) step.lse[i] = lse_of(step.slot, kPart, i);
    }
    start_product<Element, kKeyWidth, false>(step.scores, rows_of(smem_.k, key_slot_ * kBlock + first_row()),
                                             rows_of(smem_.q[step.slot], kPart * kPartQ));
    if constexpr (kWeighsByFunction) step.weigher = {params_, step.info.warp_place(first_row(), kPart)};
  }

  /// A column's keys stay until the next one has taken a step, and with it their last dq.
  __device__ __forceinline__ void chain_columns() {
    for (RingPosition<kKeySlots> at;;) {
      key_slot_ = smem_.resident_ring.take(at);
      const auto status = static_cast<Status>(uniform(static_cast<int>(smem_.task_in(key_slot_).status)));
      if (status != Status::kBusy && dq_slot_ != key_slot_) catch_up_with_dq();
      if (status == Status::kFinished) break;
      sum_column(status == Status::kBusy);
      ColumnTask task = smem_.task_in(key_slot_);
      task.slot = uniform(task.slot);
      if (status != Status::kBusy) {
        await_values();
        release_values();
        smem_.resident_ring.release(key_slot_);
        dq_slot_ ^= 1;
      }
      store(task);
      __syncwarp();
    }
  }

  __device__ __forceinline__ void await_values() {
    if constexpr (kValuesApart) smem_.value_ring.filled(0).wait(key_slot_);
  }
  __device__ __forceinline__ void release_values() {
    if constexpr (kValuesApart) smem_.value_ring.release(0);
  }

  __device__ __forceinline__ void sum_column(bool is_busy) {
    clear(dk_);
    clear(dv_);
    if (!is_busy) return;
    Step step;
    start_scores<0>(step);
    await_values();
#pragma unroll 1
    while (!uniform(step.info.is_last)) advance<false>(step);
    advance<true>(step);
    if constexpr (kDqLags && !kChainsColumns) catch_up_with_dq();
  }

  __device__ __forceinline__ void store(const ColumnTask& task) {
    store_sums<false>(params_, gradients_, task, first_row(), dk_);
    store_sums<true>(params_, gradients_, task, first_row(), dv_);
  }

  /// Finishes a step whose scores have been started, and starts those of the next.
  template <bool kLast>
  __device__ __forceinline__ void advance(Step& step) {
    const auto fence = add_dk_and_dv<0>(step);
    if constexpr (kLast) release_values();
    if constexpr (kParts == 2) {
      start_scores<1>(step);
      add_dk_and_dv<1>(step);
      late_at_.advance();
    }
    if constexpr (kDqPath == DqPath::kSeparatePass) {
      const uint32_t slot = step.slot;
      await_products<1>(dv_);
      if constexpr (!kLast) start_scores<0>(step);
      await_products<kLast ? 0 : 1>(dk_);
      smem_.ring.release(slot, fence);
    } else {
      add_dq<kLast>(step, fence);
    }
  }

  /// Part 0 gives the fence for releasing the stage.
  template <int kPart>
  __device__ __forceinline__ auto add_dk_and_dv(Step& step) {
    const HeadTile<kTileQ>& d_out = smem_.d_out[step.slot];
    float d_weights[kScores];
    const auto minus_delta_in = [&](int group) { return pair_in(smem_.minus_delta, step.slot, kPart, group); };
    // Dropout selects d_out.v before delta is subtracted. An early fence must still follow the reads.
    float2 minus_delta[kScores / 4];
    if constexpr (!kHasDropout) start_at_minus_delta(params_, d_weights, minus_delta_in);
#pragma unroll
    for (int i = 0; i < kScores / 4 && kHasDropout && kFencesEarly; ++i) {
      minus_delta[i] = load_afresh(minus_delta_in(i));
    }
    const auto fence = hand_over<kPart>();
    float (&scores)[kScores] = step.scores;
    await_products<0>(scores);
    start_product<Element, kValueWidth, !kHasDropout>(
        d_weights, rows_of(smem_.v, key_slot_ % kValueSlots * kBlock + first_row()), rows_of(d_out, kPart * kPartQ));
    params_.rule.score(scores);
    staged_.take(smem_);
    if (uniform(step.info.is_partial)) {
      hide_in_step(params_, smem_.task_in(key_slot_), step.info, first_row(), kPart, scores,
                   staged_values<Function::Visible>());
    }
    const auto lse_pair = [&](int group) {
      return kHoldsLse ? step.lse[kHoldsLse ? group : 0] : lse_of(step.slot, kPart, group);
    };
    const auto lse_at = [&](int i) { return i % 2 == 0 ? lse_pair(i / 4).x : lse_pair(i / 4).y; };
    float unpacked[kScores];
    if constexpr (kWeighsByFunction) {
      step.weigher.weigh(params_, scores, unpacked, lse_at, staged_values<Function::Score>());
    }

    // `scores` goes on as the slope of each weight by its score, in fp32: rounded twice, dq would be less accurate.
    uint32_t weights[kScores / 2];
    const auto weigh = [&](int i) {
      if constexpr (kWeighsByFunction) {
        weights[i] = Element::pack(unpacked[2 * i], unpacked[2 * i + 1]);
        return;
      }
      const float2 lse = lse_pair(i / 2);
      const float first = fast_exp2(fmaf(scores[2 * i], params_.rule.exp2_scale, -lse.x));
      const float second = fast_exp2(fmaf(scores[2 * i + 1], params_.rule.exp2_scale, -lse.y));
      weights[i] = Element::pack(first, second);
      scores[2 * i] = first * params_.rule.slope(scores[2 * i]);
      scores[2 * i + 1] = second * params_.rule.slope(scores[2 * i + 1]);
    };
    // If the rule has no slope, `scores` holds the weights, so the late ones can be packed from it.
    constexpr bool kWeighsLate = kHasSlope || kWeighsByFunction;
    constexpr int kWeighedEarly = kWeighsLate ? kEarlyTerms / 4 : kScores / 2;
#pragma unroll
    for (int i = 0; i < kWeighedEarly; ++i) weigh(i);
    start_product<Element, kEarlyTerms, true>(dv_, weights, columns_of(d_out, 0, kPart * kPartQ));

    await_products<1>(d_weights);
    staged_.release(smem_);
    const WarpPlace place = step.info.warp_place(first_row(), kPart);
    StepSums<kPartQ> step_sums;
    if constexpr (kWeighsByFunction) {
      step_sums = find_d_scores<true, kPartQ, !kHasDropout>(params_, place, scores, d_weights, lse_at, [&](int i) {
        const float2 pair = kFencesEarly ? minus_delta[i / 4] : *reinterpret_cast<const float2*>(minus_delta_in(i / 4));
        return i % 2 == 0 ? pair.x : pair.y;
      });
    }
    uint32_t d_scores[kScores / 2];
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      if (i >= kWeighedEarly) weigh(i);
      if (!kWeighsLate && i >= kEarlyTerms / 4) weights[i] = Element::pack(scores[2 * i], scores[2 * i + 1]);
      d_scores[i] = kWeighsByFunction
                        ? Element::pack(d_weights[2 * i], d_weights[2 * i + 1])
                        : Element::pack(scores[2 * i] * d_weights[2 * i], scores[2 * i + 1] * d_weights[2 * i + 1]);
    }
    if constexpr (kEarlyTerms < kPartQ) {
      start_product<Element, kPartQ, true, kEarlyTerms>(dv_, weights, columns_of(d_out, 0, kPart * kPartQ));
    }
    // At dim 128 the other order takes more registers than there are.
    constexpr bool kStoresFirst = kDim == 64 || !kDqLags;
    if constexpr (kStoresFirst) share_d_scores<kPart>(d_scores);
    start_product<Element, kPartQ, true>(dk_, d_scores, columns_of(smem_.q[step.slot], 0, kPart * kPartQ));
    if constexpr (!kStoresFirst) share_d_scores<kPart>(d_scores);
    gradient_sums_.add(params_, place, step_sums);
    return fence;
  }

  template <class Program>
  __device__ __forceinline__ auto staged_values() const {
    return staged_.values<Program, true>(smem_, 0, first_row() + warp_row(), smem_.task_in(key_slot_).pad);
  }

  template <int kPart>
  __device__ __forceinline__ void share_d_scores(const uint32_t (&d_scores)[kScores / 2]) {
    if constexpr (kDqPath != DqPath::kSeparatePass) {
      if constexpr (!kDqLags) wait_for_turn(1 + math_pipeline(), kMathThreads);
      if constexpr (kDqLags && kPart == 0) take_over();
      store_fragment(smem_.d_scores[buffer_], first_row(), kPart, d_scores);
    }
  }

  /// Passes on what the step before left in shared memory, under one fence. That must come before the product of
  /// d_weights starts, beside which it would stall.
  template <int kPart>
  __device__ __forceinline__ auto hand_over() {
    if constexpr (kPart == 0 && (kDqLags || kFencesEarly || kDqPath == DqPath::kThroughSmem)) {
      const ProxyFence fence;
      send_square(fence);
      if constexpr (kDqLags) smem_.handover.arrive(fence);
      if constexpr (kFencesEarly) return fence;
    }
    if constexpr (kPart != 0 || !kFencesEarly) return PendingFence();
  }

  __device__ __forceinline__ void take_over() {
    smem_.handover.wait(handover_parity_);
    handover_parity_ ^= 1;
  }

  template <bool kLast, class Fence>
  __device__ __forceinline__ void add_dq(Step& step, Fence fence) {
    // When dq lags, a step that follows no other multiplies whatever the buffer holds, and drops the result.
    const int row_tile = kDqLags ? lagging_row_tile_ : step.info.row_tile;
    float (&square)[kSquareValues] = step.square;
    if constexpr (kDqLags) {
      lagging_row_tile_ = step.info.row_tile;
      buffer_ ^= 1;
    } else {
      sync_named(1 + math_pipeline(), kMathThreads);
    }
    start_square(square, 0);
    await_products<1>(dk_, dv_);
    smem_.ring.release(step.slot, fence);
    if constexpr (kSquares == 2) {
      await_products<0>(square);
      add_square(row_tile, square, 0);
      start_square(square, 1);
    }
    if constexpr (!kLast) start_scores<0>(step);
    await_products<kLast ? 0 : 1>(square);
    release_earlier_keys();
    add_square(row_tile, square, kSquares - 1);
  }

  __device__ __forceinline__ void release_earlier_keys() {
    if constexpr (kChainsColumns) {
      if (dq_slot_ != key_slot_) smem_.resident_ring.release(dq_slot_);
      dq_slot_ = key_slot_;
    }
  }

  __device__ __forceinline__ void catch_up_with_dq() {
    hand_over<0>();
    take_over();
    buffer_ ^= 1;
    float square[kSquareValues];
    start_square(square, 0);
    await_products<0>(square);
    release_earlier_keys();
    add_square(lagging_row_tile_, square, 0);
    lagging_row_tile_ = -1;
  }

  /// The squares of a step lie side by side in the features, or else one under the other in the queries.
  __device__ __forceinline__ int panel_of(int square) const {
    return kDim > kPanelColumns ? warpgroup_ * kSquares + square : 0;
  }
  __device__ __forceinline__ int query_panel() const { return kTileQ > kFragmentRows ? warpgroup_ : 0; }

  __device__ __forceinline__ void start_square(float (&values)[kSquareValues], int square) {
    start_product<Element, kBlock, false>(values, columns_of(smem_.d_scores[buffer_], query_panel()),
                                          columns_of(smem_.k, panel_of(square), dq_slot_ * kBlock));
  }

  __device__ __forceinline__ float4* sums_of(int row_tile, int square) const {
    return warp_part_of_square(gradients_.dq_sums, int64_t{row_tile + query_panel()} * kFragmentRows, panel_of(square));
  }

  __device__ __forceinline__ void add_square(int row_tile, const float (&values)[kSquareValues], int square) {
    if constexpr (kDqPath == DqPath::kFromRegisters) {
      if (row_tile < 0) return;
      float4* to = sums_of(row_tile, square) + lane_index();
#pragma unroll
      for (int i = 0; i < kSquareValues / 4; ++i) add_float4(to + 32 * i, four_of(values, i));
    } else if constexpr (kDqPath == DqPath::kThroughSmem) {
      if (elect_one()) wait_for_bulk_reads();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kSquareValues / 4; ++i) smem_.dq[math_warp()][i][lane_index()] = four_of(values, i);
      staged_row_tile_ = row_tile;
    }
  }

  /// A staged square leaves early in the next step, so the copy has a whole step to read it.
  __device__ __forceinline__ void send_square(ProxyFence fence) const {
    if constexpr (kDqPath == DqPath::kThroughSmem) {
      add_floats_if(staged_row_tile_ >= 0, sums_of(staged_row_tile_, 0), smem_.dq[math_warp()], sizeof(smem_.dq[0]),
                    fence);
    }
  }

  const Params& params_;
  const RowStatistics& statistics_;
  const Gradients& gradients_;
  Smem& smem_;
  int warpgroup_;
  RingPosition<kStages> at_;
  RingPosition<kLateSlots> late_at_;
  uint32_t key_slot_ = 0;
  uint32_t dq_slot_ = 0;  ///< Of the keys that the next dq multiplies.
  uint32_t buffer_ = 0;
  uint32_t handover_parity_ = 0;
  int lagging_row_tile_ = -1;
  int staged_row_tile_ = -1;
  StagedReader staged_;
  GradientSums gradient_sums_;
  float dk_[kKeyWidth / 2];
  float dv_[kValueWidth / 2];
};

__global__ void __launch_bounds__(kThreads, 1)
    backward_keys(const __grid_constant__ TensorMaps maps, const __grid_constant__ KernelParams params,
                  const __grid_constant__ Queue queue, const __grid_constant__ Columns columns,
                  const __grid_constant__ RowStatistics statistics, const __grid_constant__ Gradients gradients) {
  run_roles<ColumnSmem>(
      [&](ColumnSmem& smem) { ColumnLoader<QueryStream>(params, maps, statistics, smem).run(queue, columns); },
      [&](ColumnSmem& smem, int warpgroup)
          CUBIND_INLINED { ColumnMath<ColumnSmem>(params, statistics, gradients, smem, warpgroup).run(); });
}

}  // namespace cubind::attention
