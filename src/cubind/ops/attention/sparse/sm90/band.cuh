// The forward pass under a narrow window. The keys start where the window does and not on a block's edge, and one
// product takes all that a step's queries see, so few scores are wasted and no sum is ever rescaled.
#pragma once

#include "cubind/ops/attention/sparse/sm90/band_loader.cuh"

namespace cubind::attention {

/// The window of each of a step's queries covers the columns from kStepTokens up to this one.
inline constexpr int kSharedEnd = Config::shared_end;

class BandMath {
 public:
  __device__ __forceinline__ BandMath(const Params& params, const TensorMap& out, float* lse, BandSmem& smem,
                                      int warpgroup)
      : params_(params), out_(out), lse_(lse), smem_(smem), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    find_corners();
    for (RingPosition<kStages> at;;) {
      const uint32_t slot = smem_.ring.take(at);
      const int steps = uniform(smem_.tasks[slot].steps);
      if (steps == 0) break;
      if (params_.has_lengths) clear_padding(slot);
#pragma unroll 1
      for (int round = 0; round < steps; round += kWarpgroups) {
        attend(slot, round + warpgroup_);
        __syncwarp();
      }
      smem_.ring.release(slot, fence_);
    }
    if (lane_index() == 0) wait_for_bulk_reads();
  }

 private:
  /// Values past the length may be NaN, which a weight of 0 does not cancel.
  __device__ __forceinline__ void clear_padding(uint32_t slot) {
    constexpr int kChunks = kDim / 8;
    const int real = uniform(max(smem_.tasks[slot].keys - smem_.tasks[slot].first_key, 0));
    if (real >= kHeldKeys) return;
    for (int at = real * kChunks + threadIdx.x - kWarpgroupThreads; at < kHeldKeys * kChunks; at += kMathThreads) {
      reinterpret_cast<uint4*>(&smem_.v[slot])[at] = {};
    }
    sync_named(1, kMathThreads);
  }

  /// Among the step's tokens, that of this thread's first row.
  static __device__ __forceinline__ int own_token() { return fragment_row() % kStepTokens; }

  /// Where only the window hides anything, it hides the same two corners in every step.
  __device__ __forceinline__ void find_corners() {
    const int width = params_.rule.left + params_.rule.right + 1;
    // Without the shuffle, ptxas would find them again in each step.
    const auto keep = [](uint32_t bits) { return __shfl_sync(kWholeWarp, bits, lane_index()); };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      first_corner_.of_row[half] = keep(bits_before(own_token() + 8 * half));
      last_corner_.of_row[half] = keep(~bits_before(own_token() + 8 * half + width - kSharedEnd));
    }
  }

  __device__ __forceinline__ void hide_corners(float* scores) const {
    const auto all = [](int /*row*/) { return Span{}; };
    hide_scores<kStepTokens, false>(scores, 0, first_corner_, all);
    hide_scores<kStepKeys - kSharedEnd, false>(scores + kSharedEnd / 2, 0, last_corner_, all);
  }

  /// For the columns from kFirst on, which it takes 128 at a time.
  template <int kFirst = 0>
  __device__ __forceinline__ void hide(float* scores, const BandTask& task, int ahead) const {
    constexpr int kColumns = kStepKeys - kFirst < 128 ? kStepKeys - kFirst : 128;
    const TileOrigin tile = {task.first_query + ahead, task.first_key + ahead + kFirst, params_.rule.left - kFirst};
    const ScoreBits across = across_segments<kColumns>(
        params_, own_token(), query_side(params_, task.batch, tile.query), key_side(params_, task.batch, tile.key));
    hide_scores<kColumns>(scores + kFirst / 2, own_token(), across, [&](int row) {
      const Span visible = params_.rule.visible_keys<kColumns>(tile, row);
      return Span{max(visible.begin, -tile.key), min(visible.end, task.keys - tile.key)};
    });
    if constexpr (kFirst + kColumns < kStepKeys) hide<kFirst + kColumns>(scores, task, ahead);
  }

  /// For the columns from kFirst on. One instruction must fit the registers that the block starts with, which with four
  /// warpgroups are 96.
  template <int kFirst = 0>
  static __device__ __forceinline__ void start_scores(float* scores, const StepTile& q, const HeadTile<kHeldKeys>& k,
                                                      int ahead) {
    constexpr int kColumns = kStepKeys - kFirst == 144 ? 64 : kStepKeys - kFirst;
    start_product<Element, kKeyWidth, false>(reinterpret_cast<float (&)[kColumns / 2]>(scores[kFirst / 2]), rows_of(q),
                                             rows_of(k, ahead + kFirst));
    if constexpr (kFirst + kColumns < kStepKeys) start_scores<kFirst + kColumns>(scores, q, k, ahead);
  }

  /// The results of the step before have had a product's time to leave.
  __device__ __forceinline__ void release_results() {
    if (lane_index() == 0) wait_for_bulk_reads();
    __syncwarp();
    if (leaving_ >= 0) smem_.query_rings[warpgroup_].release(leaving_, fence_);
  }

  __device__ __forceinline__ void attend(uint32_t slot, int step) {
    const int ahead = tokens_before(step);
    const uint32_t query_slot = smem_.query_rings[warpgroup_].take(query_at_);
    StepTile& tile = smem_.q[warpgroup_][query_slot];
    const BandTask& task = smem_.tasks[slot];
    const int first_key = task.first_key + ahead;
    const bool is_inside = !params_.has_segments && uniform(first_key >= 0 && first_key + kStepKeys <= task.keys);
    float scores[kStepKeys / 2];
    start_scores(scores, tile, smem_.k[slot], ahead);
    await_products<0>(scores);
    release_results();
    leaving_ = query_slot;
    params_.rule.score(scores);
    if (is_inside) {
      hide_corners(scores);
    } else {
      hide(scores, task, ahead);
    }
    Softmax softmax;
    softmax.follow(scores, params_.rule.exp2_scale);
    softmax.weigh(scores, params_.rule.exp2_scale);
    uint32_t weights[kStepKeys / 4];
    pack_fragment<Element>(weights, scores);
    float sums[kValueWidth / 2];
    start_product<Element, kStepKeys, false>(sums, weights, columns_of(smem_.v[slot], 0, ahead));

    const int batch = task.batch;
    const int warp_row = threadIdx.x / 32 % 4 * 16;
    const int head = task.first_head + heads_before(step) + warp_row / kStepTokens;
    const int warp_token = task.first_query + ahead + warp_row % kStepTokens;
    const float sink =
        params_.has_sinks ? __ldg(params_.data_of(params_.sinks, batch, params_.heads) + head) : -infinity();
    const Normalizer rows[2] = {normalizer(softmax.weight(0), params_.has_sinks, sink),
                                normalizer(softmax.weight(1), params_.has_sinks, sink)};
    await_products<0>(sums);
    uint32_t pairs[kValueWidth / 4];
#pragma unroll
    for (int i = 0; i < kValueWidth / 4; ++i) {
      pairs[i] = Element::pack(sums[2 * i] * rows[i % 2].out_scale, sums[2 * i + 1] * rows[i % 2].out_scale);
    }
    store_fragment(tile, 0, 0, pairs);
    fence_ = {};
    store_box(out_, tile.at(0, warp_row), 0, warp_token, head, batch, fence_);
    const int token = warp_token + lane_index() / 4 + 8 * (lane_index() % 2);
    if (token < params_.q_len && lane_index() % 4 < 2) {
      lse_[int64_t{batch * params_.heads + head} * params_.q_len + token] =
          lane_index() % 2 == 0 ? rows[0].lse : rows[1].lse;
    }
  }

  const Params& params_;
  const TensorMap& out_;
  float* lse_;
  BandSmem& smem_;
  int warpgroup_;
  RingPosition<kQueryStages> query_at_;
  ProxyFence fence_;  ///< Follows the last write to a tile. Another would wait for the store of lse.
  ScoreBits first_corner_, last_corner_;
  int leaving_ = -1;  ///< The slot of the results that are being stored.
};

__global__ void __launch_bounds__(kThreads, 1)
    forward_band(const __grid_constant__ TensorMaps maps, const __grid_constant__ TensorMap out,
                 const __grid_constant__ Params params, float* lse) {
  run_roles<BandSmem>(
      [&](BandSmem& smem) {
        if (elect_one()) load_band(params, maps, smem);
      },
      [&](BandSmem& smem, int warpgroup) { BandMath(params, out, lse, smem, warpgroup).run(); });
}

}  // namespace cubind::attention
