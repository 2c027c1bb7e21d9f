// The forward pass under a narrow window. The keys start where the window does and not on a block's edge, and one
// product takes all that a step's queries see, so few scores are wasted and no sum is ever rescaled.
//
// A block is one warpgroup. It holds the keys of a few queries, for several heads of one group. Memory bounds this
// kernel, and the other blocks on the SM hide each one's latencies.
#pragma once

#include "cubind/device/tma.cuh"
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"
#include "cubind/ops/attention/sparse/visibility.cuh"

namespace cubind::attention {

using generated::Config;

/// A step's rows are kStepTokens queries of each of kStepHeads heads. The fewer tokens, the fewer keys they see.
inline constexpr int kStepHeads = Config::step_heads;
inline constexpr int kStepTokens = kFragmentRows / kStepHeads;
inline constexpr int kStepKeys = Config::step_keys;
inline constexpr int kHeadSteps = Config::heads / kStepHeads;
inline constexpr int kHeldKeys = Config::tokens - kStepTokens + kStepKeys;
inline constexpr int kStages = Config::stages;
inline constexpr int kKeyWidth = (Params::dim + 15) / 16 * 16;
inline constexpr int kValueWidth = (Params::v_dim + 15) / 16 * 16;
static_assert(kDim == kPanelColumns && kStepTokens >= 16, "a row is one panel, and a warp has one head");

struct BandSmem {
  OperandTile<Element, kHeldKeys, kDim> k;
  Tile<Element, kHeldKeys, kDim> v;
  OperandTile<Element, kFragmentRows, kDim> q[kStages];
  Barrier keys_landed, values_landed;
  OperandRing<kStages> ring;
};
static_assert(sizeof(BandSmem) <= Config::smem_bytes, "the Plan reserves too little shared memory");

class Band {
 public:
  /// Neighbouring blocks take the heads of the same tokens, which lie side by side in memory.
  __device__ __forceinline__ Band(const Params& params, const TensorMaps& maps, BandSmem& smem)
      : params_(params), maps_(maps), smem_(smem) {
    const uint32_t head_parts = params.heads / Config::heads;
    const uint32_t tiles = ceil_div(params.q_len, Config::tokens);
    batch_ = blockIdx.x / head_parts / tiles;
    first_head_ = blockIdx.x % head_parts * Config::heads;
    first_query_ = blockIdx.x / head_parts % tiles * Config::tokens;
    steps_ = ceil_div(min(Config::tokens, params.q_len - first_query_), kStepTokens) * kHeadSteps;
    keys_ = keys_of(params, batch_);
    shift_ = diagonal_shift(params, keys_);
    first_key_ = first_query_ + shift_ - params.rule.left;
  }

  __device__ __forceinline__ void run(Element* out, float* lse) {
    if (threadIdx.x == 0) start_loads();
    __syncthreads();
    if (params_.has_lengths) clear_padding();
    smem_.keys_landed.wait(0);
    RingPosition<kStages> at;
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      attend(step, at, out, lse);
      __syncwarp();
    }
  }

 private:
  static __device__ __forceinline__ int tokens_before(uint32_t step) { return step / kHeadSteps * kStepTokens; }
  static __device__ __forceinline__ int heads_before(uint32_t step) { return step % kHeadSteps * kStepHeads; }

  __device__ __forceinline__ void start_loads() {
    smem_.keys_landed.init(1);
    smem_.values_landed.init(1);
    smem_.ring.init(kWarpgroupThreads);
    const int kv_head = first_head_ / params_.group;
    smem_.keys_landed.arrive_expecting(sizeof(smem_.k));
    load_box({smem_.k.at(0, 0), smem_.keys_landed}, maps_.k, 0, first_key_, kv_head,
             params_.entry_of(params_.k, batch_));
    load_queries(0, 0);
    smem_.values_landed.arrive_expecting(sizeof(smem_.v));
    load_box({&smem_.v, smem_.values_landed}, maps_.v, 0, first_key_, kv_head, params_.entry_of(params_.v, batch_));
    for (int step = 1; step < min(kStages, steps_); ++step) load_queries(step, step);
  }

  __device__ __forceinline__ void load_queries(int step, int slot) {
    OperandBarrier& done = smem_.ring.filled(slot);
    done.arrive_expecting(sizeof(smem_.q[0]));
    load_box({smem_.q[slot].at(0, 0), done}, maps_.q, 0, first_query_ + tokens_before(step),
             first_head_ + heads_before(step), params_.entry_of(params_.q, batch_));
  }

  /// Values past the length may be NaN, which a weight of 0 does not cancel.
  __device__ __forceinline__ void clear_padding() {
    constexpr int kChunks = kDim / 8;
    const int real = max(keys_ - first_key_, 0);
    if (real >= kHeldKeys) return;
    smem_.values_landed.wait(0);
    for (int at = real * kChunks + threadIdx.x; at < kHeldKeys * kChunks; at += kWarpgroupThreads) {
      reinterpret_cast<uint4*>(&smem_.v)[at] = {};
    }
    sync_named(1, kWarpgroupThreads);
  }

  /// For the columns from kFirst on, which it takes 128 at a time.
  template <int kFirst = 0>
  __device__ __forceinline__ void hide(float* scores, int first_query, int first_key) const {
    constexpr int kColumns = kStepKeys - kFirst < 128 ? kStepKeys - kFirst : 128;
    const auto tile = TileOrigin::by_queries(first_query, first_key + kFirst, shift_);
    const int row = fragment_row() % kStepTokens;
    const ScoreBits across = across_segments<kColumns>(params_, row, query_side(params_, batch_, tile.query),
                                                       key_side(params_, batch_, tile.key));
    hide_scores<kColumns>(scores + kFirst / 2, row, across, [&](int at) {
      const Span visible = params_.rule.visible_keys<kColumns>(tile, at);
      return Span{max(visible.begin, -tile.key), min(visible.end, keys_ - tile.key)};
    });
    if constexpr (kFirst + kColumns < kStepKeys) hide<kFirst + kColumns>(scores, first_query, first_key);
  }

  __device__ __forceinline__ void attend(int step, RingPosition<kStages>& at, Element* out, float* lse) {
    const int ahead = tokens_before(step);
    const int head = first_head_ + heads_before(step) + fragment_row() / kStepTokens;
    const float sink =
        params_.has_sinks ? __ldg(params_.data_of(params_.sinks, batch_, params_.heads) + head) : -infinity();
    float scores[kStepKeys / 2];
    const RingPosition<kStages> taken = at;
    smem_.ring.take(at);
    start_product<Element, kKeyWidth, false>(scores, rows_of(smem_.q[taken.slot]), rows_of(smem_.k, ahead));
    await_products<0>(scores);
    smem_.ring.release(taken.slot);
    params_.rule.score(scores);
    hide(scores, first_query_ + ahead, first_key_ + ahead);
    Softmax softmax;
    softmax.follow(scores, params_.rule.exp2_scale);
    if (threadIdx.x == 0 && step + kStages < steps_) {
      smem_.ring.wait_until_free({taken.slot, taken.parity ^ 1});
      load_queries(step + kStages, taken.slot);
    }
    __syncwarp();
    softmax.weigh(scores, params_.rule.exp2_scale);
    uint32_t weights[kStepKeys / 4];
    pack_fragment<Element>(weights, scores);
    float sums[kValueWidth / 2];
    smem_.values_landed.wait(0);
    start_product<Element, kStepKeys, false>(sums, weights, columns_of(smem_.v, 0, ahead));
    const Normalizer rows[2] = {normalizer(softmax.weight(0), params_.has_sinks, sink),
                                normalizer(softmax.weight(1), params_.has_sinks, sink)};
    await_products<0>(sums);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = first_query_ + ahead + fragment_row() % kStepTokens + 8 * half;
      const bool is_real = token < params_.q_len;
      store_row(is_real ? out + params_.out_strides.offset(batch_, head, token) : nullptr, sums, half,
                rows[half].out_scale, params_.v_dim);
      if (is_real && fragment_column() == 0) {
        lse[int64_t{batch_ * params_.heads + head} * params_.q_len + token] = rows[half].lse;
      }
    }
  }

  const Params& params_;
  const TensorMaps& maps_;
  BandSmem& smem_;
  int batch_, first_head_, first_query_, steps_, keys_, shift_, first_key_;
};

__global__ void __launch_bounds__(kWarpgroupThreads, Config::blocks_per_sm)
    forward_band(const __grid_constant__ TensorMaps maps, const __grid_constant__ Params params, Element* out,
                 float* lse) {
  Band(params, maps, dynamic_smem<BandSmem>()).run(out, lse);
}

}  // namespace cubind::attention
