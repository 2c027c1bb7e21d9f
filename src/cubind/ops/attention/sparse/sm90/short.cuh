// The whole backward pass in one kernel, for so few keys that a pipeline holds all those of a KV head. A tile's dq is
// then complete after one step, so each array is read or written once, and there is no scratch and no atomic sum.
#pragma once

#include "cubind/ops/attention/sparse/function/weights.cuh"
#include "cubind/ops/attention/sparse/sm90/dq_sums.cuh"
#include "cubind/ops/attention/sparse/sm90/key_tile.cuh"
#include "cubind/ops/attention/sparse/sm90/short_loader.cuh"

namespace cubind::attention {

/// A last tile of at most this many queries is multiplied as a narrow one, unless there is a function.
inline constexpr int kFewQueries = 16;
inline constexpr bool kAlwaysHides = Rule::has_left || Rule::has_right || Params::has_segments;
/// Otherwise the weights are their own slopes, and can be packed from those.
inline constexpr bool kPacksEarly = Rule{}.has_slope() || Function::has_slope || Function::recomputes || kHasDropout;

/// A template, so that `if constexpr` may drop the member that ShortSmem lacks with one warpgroup.
template <class Smem>
class ShortMath {
 public:
  __device__ __forceinline__ ShortMath(const Params& params, const ShortGradients& gradients, Smem& smem, int warpgroup)
      : params_(params), gradients_(gradients), smem_(smem), warpgroup_(warpgroup) {}

  __device__ __forceinline__ void run() {
    RingPosition<kKeySlots> keys_at;
    if (warpgroup_ == 1) keys_at.advance();
    for_each_kv_head(params_, uniform(math_pipeline()), [&](int batch, int kv_head) CUBIND_INLINED {
      batch_ = batch;
      kv_head_ = kv_head;
      keys_ = Params::has_lengths ? uniform(keys_of(params_, batch)) : params_.kv_len;
#pragma unroll
      for (int own = 0; own < kKeyTiles; ++own) {
        clear(dk_[own]);
        clear(dv_[own]);
      }
      key_slot_ = smem_.key_ring.take(keys_at);
      if constexpr (kWarpgroups == 2) keys_at.advance();
      for_each_tile(params_, kv_head, [&](int head, int first) CUBIND_INLINED {
        // The rest of d_scores is then from the tile before, and gives rows of dq that are dropped.
        if (!Function::exists && first > 0 && params_.q_len - first <= kFewQueries) {
          take_step<Function::exists ? kTileQ : kFewQueries>(head, first);
        } else {
          take_step<kTileQ>(head, first);
        }
      });
      smem_.key_ring.release(key_slot_);
#pragma unroll
      for (int own = 0; own < kKeyTiles; ++own) {
        store_key_rows<kFragmentRows>(params_, gradients_.dk, false, place_of_tile(own), fragment_row(), dk_[own]);
        make_up_for_dropout(params_, dv_[own]);
        store_key_rows<kFragmentRows>(params_, gradients_.dv, true, place_of_tile(own), fragment_row(), dv_[own]);
      }
      __syncwarp();
    });
    gradient_sums_.flush();
  }

 private:
  __device__ __forceinline__ KeyBlockPlace place_of_tile(int own) const {
    const int tile = warpgroup_ * kKeyTiles + own;
    return {batch_, kv_head_, tile, pad_of(keys_, tile), diagonal_shift(params_, keys_)};
  }
  __device__ __forceinline__ int barrier() const { return threadIdx.x / kWarpgroupThreads; }

  template <int kQueries>
  __device__ __forceinline__ void take_step(int head, int first) {
    const uint32_t parity = at_.parity;
    const uint32_t slot = smem_.ring.take(at_);
    smem_.has_statistics[slot].wait(parity);
    add_dk_and_dv<kQueries>(slot, head, first);
    // At dim 128, dq needs the registers that those products still read.
    constexpr bool kQueuesDq = kDim == 64;
    if (!kQueuesDq) await_products<0>(dk_[kKeyTiles - 1], dv_[kKeyTiles - 1]);
    const ProxyFence fence;
    if (!kQueuesDq) smem_.ring.release(slot, fence);
    sync_named(barrier(), kWarpgroupThreads, fence);
    float dq[kKeyWidth / 2];
    start_product<Element, kOwnKeys, false>(dq, columns_of(smem_.d_scores[warpgroup_]), columns_of(smem_.k[key_slot_]));
    if (kQueuesDq) {
      await_products<1>(dk_[kKeyTiles - 1], dv_[kKeyTiles - 1]);
      smem_.ring.release(slot, fence);
    }
    await_products<0>(dq);
    if (join_dq(dq)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int token = first + fragment_row() + 8 * half;
        Element* row = gradients_.dq + params_.q_strides.offset(batch_, head, token);
        store_row(token < params_.q_len ? row : nullptr, dq, half, params_.rule.scale, params_.dim);
      }
    }
    __syncwarp();
  }

  /// Leaves its last products running, and the scores' gradients in shared memory.
  template <int kQueries>
  __device__ __forceinline__ void add_dk_and_dv(uint32_t slot, int head, int first) {
    const auto pair_in = [&](const float (&row)[kTileQ], int i) {
      return *reinterpret_cast<const float2*>(&row[i / 2 * 8 + fragment_column()]);
    };
    const auto of_score = [&](const float (&row)[kTileQ], int i) {
      return i % 2 == 0 ? pair_in(row, i / 2).x : pair_in(row, i / 2).y;
    };
    const auto lse_of = [&](int i) { return of_score(smem_.lse[slot], i); };
#pragma unroll
    for (int own = 0; own < kKeyTiles; ++own) {
      float scores[kQueries / 2];
      float d_weights[kQueries / 2];
      start_product<Element, kKeyWidth, false>(scores, rows_of(smem_.k[key_slot_], own * kFragmentRows),
                                               rows_of(smem_.q[slot]));
      // That frees the registers which the tile before multiplies.
      if (own > 0) await_products<1>(dk_[0], dv_[0]);
      start_product<Element, kValueWidth, false>(d_weights, rows_of(smem_.v[key_slot_], own * kFragmentRows),
                                                 rows_of(smem_.d_out[slot]));
      const KeyBlockPlace tile = place_of_tile(own);
      const WarpPlace place = {batch_, head, first, tile.block * kFragmentRows - tile.pad + warp_row()};
      const Weigher<true, kQueries> weigher(params_, place);
      await_products<1>(scores);
      params_.rule.score(scores);
      hide_by_function<true, kQueries>(params_, place, scores);
      if (kAlwaysHides || tile.pad > 0) hide_queries<kFragmentRows>(params_, tile, 0, first, scores);
      // `scores` goes on as the slope of each weight by its score.
      uint32_t weights[kQueries / 4];
      float unpacked[kQueries / 2];
      weigher.weigh(params_, scores, unpacked, lse_of);
      if (kPacksEarly) pack_fragment<Element>(weights, unpacked);
      pin(scores);
      keep_before_wait(scores[kQueries / 2 - 1]);
      await_products<0>(d_weights);
      uint32_t d_scores[kQueries / 4];
      const auto sums = find_d_scores<true, kQueries>(params_, place, scores, d_weights, lse_of,
                                                      [&](int i) { return of_score(smem_.minus_delta[slot], i); });
#pragma unroll
      for (int i = 0; i < kQueries / 4; ++i) {
        if (!kPacksEarly) weights[i] = Element::pack(scores[2 * i], scores[2 * i + 1]);
        d_scores[i] = Element::pack(d_weights[2 * i], d_weights[2 * i + 1]);
      }
      start_product<Element, kQueries, true>(dv_[own], weights, columns_of(smem_.d_out[slot]));
      // Until then another warp may be multiplying those of the step before.
      if (own == 0) wait_for_turn(barrier(), kWarpgroupThreads);
      store_fragment(smem_.d_scores[warpgroup_], own * kFragmentRows, 0, d_scores);
      start_product<Element, kQueries, true>(dk_[own], d_scores, columns_of(smem_.q[slot]));
      gradient_sums_.add(params_, place, sums);
    }
  }

  /// True in the warpgroup that then has the whole sum.
  __device__ __forceinline__ bool join_dq(float (&dq)[kKeyWidth / 2]) {
    if constexpr (kWarpgroups == 2) {
      const int thread = threadIdx.x % kWarpgroupThreads;
      if (warpgroup_ == 0) {
        smem_.dq_ring.wait_until_free(dq_at_);
#pragma unroll
        for (int i = 0; i < kKeyWidth / 8; ++i) smem_.dq[i][thread] = four_of(dq, i);
        smem_.dq_ring.filled(0).arrive();
        dq_at_.advance();
        return false;
      }
      smem_.dq_ring.take(dq_at_);
#pragma unroll
      for (int i = 0; i < kKeyWidth / 8; ++i) add_four(dq, i, smem_.dq[i][thread]);
      smem_.dq_ring.release(0);
    }
    return true;
  }

  const Params& params_;
  const ShortGradients& gradients_;
  Smem& smem_;
  int warpgroup_;
  int batch_;
  int kv_head_;
  int keys_;
  uint32_t key_slot_;
  RingPosition<kStages> at_;
  RingPosition<1> dq_at_;
  GradientSums gradient_sums_;
  float dk_[kKeyTiles][kKeyWidth / 2];
  float dv_[kKeyTiles][kValueWidth / 2];
};

__global__ void __launch_bounds__(kThreads, 1)
    backward_short(const __grid_constant__ TensorMaps maps, const __grid_constant__ TensorMap out_map,
                   const __grid_constant__ KernelParams params, const __grid_constant__ ShortGradients gradients) {
  run_roles<ShortSmem>([&](ShortSmem& smem) { load_heads(params, maps, out_map, smem, uniform(threadIdx.x / 32)); },
                       [&](ShortSmem& smem, int warpgroup)
                           CUBIND_INLINED { ShortMath<ShortSmem>(params, gradients, smem, warpgroup).run(); },
                       [&](ShortSmem& smem, int warp) {
                         if (warp >= 2) find_statistics(params, smem, warp % kPipelines, (warp - 2) / kPipelines);
                       });
}

}  // namespace cubind::attention
