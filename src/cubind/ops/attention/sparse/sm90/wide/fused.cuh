// All three gradients at dim 192 with a v of at most 128. The sums of dk and dv leave a warpgroup 48 registers, so it
// works in order, beside the other's products, and the scores' gradients come from the rounded weights. As in
// ../dkv.cuh, dq lags one step behind. Each warpgroup finds one square of it, and a strip that is half of the third.
#pragma once

#include "cubind/ops/attention/sparse/sm90/column_sums.cuh"

namespace cubind::attention {

static_assert(kDim == 192 && kValueWidth <= 128 && kDqLags && kParts == 1 && !Rule{}.has_slope());
inline constexpr int kScores = kPartQ / 2;
inline constexpr int kStripValues = kSquareValues / 2;

class FusedColumnMath {
 public:
  __device__ __forceinline__ FusedColumnMath(const Params& params, const Gradients& gradients, ColumnSmem& smem,
                                             int warpgroup)
      : params_(params), gradients_(gradients), smem_(smem), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    take_columns(
        smem_,
        [&](bool is_busy) {
          clear(dk_);
          clear(dv_);
          if (is_busy) sum_column();
        },
        [&](const ColumnTask& task) {
          store_sums<false>(params_, gradients_, task, first_row(), dk_);
          store_sums<true>(params_, gradients_, task, first_row(), dv_);
        });
    send_staged(smem_, ProxyFence());
    if (elect_one()) wait_for_bulk_reads();
  }

 private:
  __device__ __forceinline__ int first_row() const { return warpgroup_ * kFragmentRows; }

  __device__ __forceinline__ void sum_column() {
    // A column's first step multiplies whatever the buffer holds, and drops the result.
    int row_tile = -1;
    bool is_last;
    hand_over();
#pragma unroll 1
    do {
      const uint32_t slot = smem_.ring.take(at_);
      uint32_t weights[kScores / 2];
      weigh(slot, weights);
      start_product<Element, kPartQ, true>(dv_, weights, columns_of(smem_.d_out[slot]));
      differentiate(slot, weights);
      const int next_row_tile = uniform(smem_.steps[slot].row_tile);
      is_last = uniform(smem_.steps[slot].is_last) != 0;
      take_over();
      store_fragment(smem_.d_scores[buffer_], first_row(), 0, weights);
      start_product<Element, kPartQ, true>(dk_, weights, columns_of(smem_.q[slot]));
      await_products<0>(dk_);
      smem_.ring.release(slot);
      add_dq(row_tile);
      hand_over();
      row_tile = next_row_tile;
      __syncwarp();
    } while (!is_last);
    take_over();
    add_dq(row_tile);
  }

  __device__ __forceinline__ void weigh(uint32_t slot, uint32_t (&weights)[kScores / 2]) {
    float2 lse[kScores / 4];
    const auto load_lse = [&] {
#pragma unroll
      for (int i = 0; i < kScores / 4; ++i) lse[i] = load_afresh(&smem_.lse[slot][8 * i + fragment_column()]);
    };
    // Hiding segments takes the registers that would hold it.
    if constexpr (!Params::has_segments) load_lse();
    const bool is_partial = uniform(smem_.steps[slot].is_partial) != 0;
    float scores[kScores];
    start_product<Element, kKeyWidth, false>(scores, rows_of(smem_.k, first_row()), rows_of(smem_.q[slot]));
    await_products<0>(scores);
    params_.rule.score(scores);
    if (is_partial) hide_queries(params_, smem_.task, first_row(), smem_.steps[slot].first_query, scores);
    if constexpr (Params::has_segments) load_lse();
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      weights[i] = Element::pack(fast_exp2(fmaf(scores[2 * i], params_.rule.exp2_scale, -lse[i / 2].x)),
                                 fast_exp2(fmaf(scores[2 * i + 1], params_.rule.exp2_scale, -lse[i / 2].y)));
    }
  }

  /// Turns the weights into the scores' gradients, once dv is done with them.
  __device__ __forceinline__ void differentiate(uint32_t slot, uint32_t (&weights)[kScores / 2]) {
    float d_weights[kScores];
    start_at_minus_delta(params_, d_weights,
                         [&](int group) { return &smem_.minus_delta[slot][8 * group + fragment_column()]; });
    start_product<Element, kValueWidth, true>(d_weights, rows_of(smem_.v, first_row()), rows_of(smem_.d_out[slot]));
    await_products<0>(d_weights, dv_);
#pragma unroll
    for (int i = 0; i < kScores / 2; ++i) {
      const float2 pair = Element::unpack(weights[i]);
      weights[i] = Element::pack(pair.x * d_weights[2 * i], pair.y * d_weights[2 * i + 1]);
    }
  }

  __device__ __forceinline__ void hand_over() {
    const ProxyFence fence;
    send_staged(smem_, fence);
    smem_.handover.arrive(fence);
  }

  __device__ __forceinline__ void take_over() { smem_.handover.wait(buffer_); }

  /// Finds dq from the buffer of the step before.
  __device__ __forceinline__ void add_dq(int row_tile) {
    buffer_ ^= 1;
    // The product's second panel of k is this warpgroup's half of the third.
    constexpr int kPanelBytes = decltype(smem_.k)::kPanelBytes;
    const auto k = columns_of(smem_.k, warpgroup_).with_next_panel_at((2 - warpgroup_) * kPanelBytes + warpgroup_ * 64);
    float values[kSquareValues + kStripValues];
    start_product<Element, kBlock, false>(values, columns_of(smem_.d_scores[buffer_]), k);
    await_products<0>(values);
    add_square(smem_, row_tile, reinterpret_cast<float (&)[kSquareValues]>(values));
    add_strip(row_tile, reinterpret_cast<float (&)[kStripValues]>(values[kSquareValues]));
  }

  __device__ __forceinline__ float4* sums_of(int row_tile, int panel) const {
    return warp_part_of_square(gradients_.dq_sums, int64_t{row_tile} * kFragmentRows, panel);
  }

  template <int kCount>
  __device__ __forceinline__ void add_directly(float4* to, const float (&values)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) add_float4(to + 32 * i + lane_index(), four_of(values, i));
  }

  /// Shared memory has no room to stage it.
  __device__ __forceinline__ void add_strip(int row_tile, const float (&values)[kStripValues]) const {
    if (row_tile >= 0) add_directly(sums_of(row_tile, 2) + warpgroup_ * kStripValues / 4 * 32, values);
  }

  template <class Smem>
  __device__ __forceinline__ void add_square(Smem& smem, int row_tile, const float (&values)[kSquareValues]) {
    if constexpr (kDqPath == DqPath::kThroughSmem) {
      if (elect_one()) wait_for_bulk_reads();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kSquareValues / 4; ++i) smem.dq[math_warp()][i][lane_index()] = four_of(values, i);
      staged_row_tile_ = row_tile;
    } else if (row_tile >= 0) {
      add_directly(sums_of(row_tile, warpgroup_), values);
    }
  }

  template <class Smem>
  __device__ __forceinline__ void send_staged(Smem& smem, ProxyFence fence) const {
    if constexpr (kDqPath == DqPath::kThroughSmem) {
      add_floats_if(staged_row_tile_ >= 0, sums_of(staged_row_tile_, warpgroup_), smem.dq[math_warp()],
                    sizeof(smem.dq[0]), fence);
    }
  }

  const Params& params_;
  const Gradients& gradients_;
  ColumnSmem& smem_;
  int warpgroup_;
  RingPosition<kStages> at_;
  uint32_t buffer_ = 0;  ///< Also the parity of the next handover.
  int staged_row_tile_ = -1;
  float dk_[kKeyWidth / 2];
  float dv_[kValueWidth / 2];
};

__global__ void __launch_bounds__(kThreads, 1)
    fused_backward_keys(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params params,
                        const __grid_constant__ Queue queue, const __grid_constant__ Columns columns,
                        const __grid_constant__ RowStatistics statistics, const __grid_constant__ Gradients gradients) {
  run_roles<ColumnSmem>(
      [&](ColumnSmem& smem) { ColumnLoader<QueryStream>(params, maps, statistics, smem).run(queue, columns); },
      [&](ColumnSmem& smem, int warpgroup) { FusedColumnMath(params, gradients, smem, warpgroup).run(); });
}

}  // namespace cubind::attention
