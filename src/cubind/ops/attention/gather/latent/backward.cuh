// Hopper's backward kernel for latent attention. A block takes 64 heads of one query, and keeps their dq.
//
// For each tile of 64 keys, warpgroup 0 finds the weights and warpgroup 1 their gradients. Each then takes half of the
// columns of dq and of dk, which has dv in it. An SM adds only 16 bytes a cycle atomically, and that is the bound. So
// each warpgroup multiplies the next keys while the other is still adding to dk.
#pragma once

#include "cubind/ops/attention/gather/row_sums.cuh"
#include "cubind/ops/attention/shared/latent.cuh"

namespace cubind::attention::gather {

inline constexpr int kBackwardThreads = 2 * kWarpgroupThreads;
inline constexpr int kExtra = kDim - kLatentValues;

struct LatentBackwardSmem {
  Tile<Element, 64, kDim> q, keys;
  Tile<Element, 64, kLatentValues> d_out;
  Tile<Element, 64, 64> weights, d_scores;
  int key_rows[64];
  KeyBits present;
  CopyBarrier loaded;
};
static_assert(sizeof(LatentBackwardSmem) <= kLatentSmemBytes);

/// Warpgroup 0 has the extra features of dq, and warpgroup 1 those of dk.
template <int kRole>
class LatentBackward {
 public:
  __device__ __forceinline__ LatentBackward(const Params& params, const Gradients& gradients, LatentBackwardSmem& smem)
      : params_(params), gradients_(gradients), smem_(smem) {}

  __device__ __forceinline__ void run() {
    Task task(params_, blockIdx.x, 64, 1);
    const int own = task.row(params_, Rows::own_row());
    Rows(row_in<kDim>(params_.q, own)).template copy<kDim / kPanelColumns>(smem_.q, 0);
    Rows(row_in<kValueDim>(gradients_.d_out, own)).template copy<kValueDim / kPanelColumns>(smem_.d_out, 0);
    const RowTerms terms(gradients_, task.row(params_, fragment_row()), task.row(params_, fragment_row() + 8));
    const KeyList list = task.open(params_, 64, 1);
    KeyWalk<64> walk(list, Rows::own_row());
    load_keys(walk.next());
    Ahead ahead;
    multiply_keys(terms, ahead);
    share_gradients(terms, ahead);
    float dq[kLatentHalf / 2], extra_dq[32];
    clear(dq);
    clear(extra_dq);
#pragma unroll 1
    for (int left = uniform(task.tiles); left > 0; --left) {
      wait_for_turn(kShared, kBackwardThreads);
      const RowAdder adder(smem_.key_rows[fragment_row()], smem_.key_rows[fragment_row() + 8]);
      float dk[32];
      start_dk(dk, 0);
      start_product<Element, 64, true>(dq, rows_of(smem_.d_scores), columns_of(smem_.keys, panel_of(0)));
      if constexpr (kHasExtraDq) {
        start_product<Element, 64, true>(extra_dq, rows_of(smem_.d_scores), columns_of(smem_.keys, kExtraPanel));
      }
      await_products<kHasExtraDq ? 2 : 1>(dk);
      adder.add<kDim>(gradients_.dk_sums, panel_of(0) * kPanelColumns, dk);
      await_products<0>(dq);
      if constexpr (kHasExtraDq) pin(extra_dq);
      wait_for_turn(kKeysFree, kBackwardThreads);
      // After the last tile these are zeros, and what is made of them is dropped.
      load_keys(walk.next());
#pragma unroll
      for (int piece = 1; piece < kPieces; ++piece) {
        if (piece == kAheadAt) multiply_keys(terms, ahead);
        start_dk(dk, piece);
        await_products<0>(dk);
        if (piece == kPieces - 1) replace_gradients(terms, ahead);
        adder.add<kDim>(gradients_.dk_sums, panel_of(piece) * kPanelColumns, dk);
      }
      __syncwarp();
    }
    store_dq(params_, gradients_, task, fragment_row(), kRole * kLatentHalf, dq);
    if constexpr (kHasExtraDq) store_dq(params_, gradients_, task, fragment_row(), kLatentValues, extra_dq);
  }

 private:
  using Rows = GatheredRows<8>;
  enum NamedBarrier { kShared = 1, kKeysFree, kPairsFree, kWeighed };
  static constexpr int kExtraPanel = 2 * kLatentHalfPanels;
  static constexpr bool kHasExtraDq = kRole == 0 && kExtra != 0;
  /// Of dk, in panels.
  static constexpr int kPieces = kLatentHalfPanels + (kRole == 1 && kExtra != 0 ? 1 : 0);
  /// The piece before which it multiplies the next keys.
  static constexpr int kAheadAt = kRole == 0 ? 3 : 2;

  /// Of the next tile, warpgroup 0 holds the weights, and warpgroup 1 their gradients.
  struct Ahead {
    uint32_t weights[16];
    float values[32];
  };

  __device__ __forceinline__ static int panel_of(int piece) {
    return piece < kLatentHalfPanels ? kRole * kLatentHalfPanels + piece : kExtraPanel;
  }

  __device__ __forceinline__ void load_keys(int row) {
    Rows(row_in<kDim>(params_.k, row)).template copy<kDim / kPanelColumns>(smem_.keys, 0);
    if (lane_index() < Rows::kWarpRows) smem_.key_rows[Rows::own_row()] = row;
    smem_.present.set<8>(row >= 0);
    smem_.loaded.fill();
  }

  __device__ __forceinline__ void multiply_keys(const RowTerms& terms, Ahead& ahead) {
    smem_.loaded.wait(parity_);
    parity_ ^= 1;
    if constexpr (kRole == 0) {
      const uint64_t present = smem_.present.bits;
      start_product<Element, kDim, false>(ahead.values, rows_of(smem_.q), rows_of(smem_.keys));
      await_products<0>(ahead.values);
      params_.rule.score(ahead.values);
      hide_absent_keys(ahead.values, present);
      terms.weigh(params_.rule, ahead.values);
      pack_fragment<Element>(ahead.weights, ahead.values);
    } else {
      start_product<Element, kValueDim, false>(ahead.values, rows_of(smem_.d_out), rows_of(smem_.keys));
      await_products<0>(ahead.values);
    }
  }

  __device__ __forceinline__ void replace_gradients(const RowTerms& terms, Ahead& ahead) {
    if constexpr (kRole == 0) wait_for_turn(kPairsFree, kBackwardThreads);
    if constexpr (kRole == 1) pass_turn(kPairsFree, kBackwardThreads);
    share_gradients(terms, ahead);
  }

  /// wgmma may read them after the barrier kShared.
  __device__ __forceinline__ void share_gradients(const RowTerms& terms, Ahead& ahead) {
    if constexpr (kRole == 0) {
      store_fragment(smem_.weights, 0, 0, ahead.weights);
      pass_turn(kWeighed, kBackwardThreads);
    } else {
      uint32_t pairs[16];
      wait_for_turn(kWeighed, kBackwardThreads);
      load_fragment(pairs, smem_.weights, 0);
#pragma unroll
      for (int i = 0; i < 16; ++i) pairs[i] = terms.d_scores(params_.rule, i, Element::unpack(pairs[i]), ahead.values);
      store_fragment(smem_.d_scores, 0, 0, pairs);
    }
    ProxyFence();
  }

  __device__ __forceinline__ void start_dk(float (&dk)[32], int piece) const {
    start_product<Element, 64, false>(dk, columns_of(smem_.d_scores), columns_of(smem_.q, panel_of(piece)));
    if (piece == kLatentHalfPanels) return;
    extend_product<Element, 64>(dk, columns_of(smem_.weights), columns_of(smem_.d_out, panel_of(piece)));
  }

  const Params& params_;
  const Gradients& gradients_;
  LatentBackwardSmem& smem_;
  uint32_t parity_ = 0;
};

__global__ void __launch_bounds__(kBackwardThreads, 1)
    latent_backward(const __grid_constant__ Params params, const __grid_constant__ Gradients gradients) {
  LatentBackwardSmem& smem = dynamic_smem<LatentBackwardSmem>();
  if (threadIdx.x == 0) smem.loaded.init(kBackwardThreads);
  __syncthreads();
  if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
    LatentBackward<0>(params, gradients, smem).run();
  } else {
    LatentBackward<1>(params, gradients, smem).run();
  }
}

}  // namespace cubind::attention::gather
