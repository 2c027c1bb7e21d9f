// Hopper's backward kernel for latent attention. A block takes 64 heads of one query, and keeps their dq.
//
// For each tile of 64 keys, warpgroup 0 finds the weights and warpgroup 1 their gradients. Each then takes half of the
// columns of dq and of dk, which has dv in it. The atomic sums of dk are the bound, and the next keys load beside them.
#pragma once

#include "cubind/ops/attention/gather/row_sums.cuh"
#include "cubind/ops/attention/shared/latent.cuh"

namespace cubind::attention::gather {

using generated::Config;

inline constexpr int kBackwardThreads = 2 * kWarpgroupThreads;
inline constexpr int kExtra = kDim - kLatentValues;
inline constexpr int kPiece = Config::piece;

struct LatentBackwardSmem {
  Tile<Element, 64, kDim> q, keys;
  Tile<Element, 64, kLatentValues> d_out;
  Tile<Element, 64, 64> weights, d_scores;
  int key_rows[64];
  KeyBits present;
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
    float dq[kLatentHalf / 2], extra_dq[32];
    clear(dq);
    clear(extra_dq);
#pragma unroll 1
    for (int left = uniform(task.tiles); left > 0; --left) {
      wait_for_copies<0>();
      wait_for_turn(kLoaded, kBackwardThreads);
      find_gradients(terms);
      const RowAdder adder(smem_.key_rows[fragment_row()], smem_.key_rows[fragment_row() + 8]);
      sync_named(kShared, kBackwardThreads);

      float piece[kPiece / 2];
      if constexpr (Config::early > 0) start_dk(piece, 0);
      start_product<Element, 64, true>(dq, rows_of(smem_.d_scores), columns_of(smem_.keys, kFirstPanel));
      if constexpr (kHasExtraDq) {
        start_product<Element, 64, true>(extra_dq, rows_of(smem_.d_scores), columns_of(smem_.keys, kExtraPanel));
      }
      if constexpr (Config::early > 0) {
        await_products<kHasExtraDq ? 2 : 1>(piece);
        adder.add<kDim>(gradients_.dk_sums, kRole * kLatentHalf, piece);
      }
      await_products<0>(dq);
      if constexpr (kHasExtraDq) pin(extra_dq);
      wait_for_turn(kKeysFree, kBackwardThreads);
      if (left > 1) load_keys(walk.next());
#pragma unroll
      for (int column = Config::early * kPiece; column < kLatentHalf; column += kPiece) {
        start_dk(piece, column);
        await_products<0>(piece);
        adder.add<kDim>(gradients_.dk_sums, kRole * kLatentHalf + column, piece);
      }
      if constexpr (kRole == 1 && kExtra != 0) {
        float extra[32];
        start_product<Element, 64, false>(extra, columns_of(smem_.d_scores), columns_of(smem_.q, kExtraPanel));
        await_products<0>(extra);
        adder.add<kDim>(gradients_.dk_sums, kLatentValues, extra);
      }
      __syncwarp();
    }
    wait_for_copies<0>();
    store_dq(params_, gradients_, task, fragment_row(), kRole * kLatentHalf, dq);
    if constexpr (kHasExtraDq) store_dq(params_, gradients_, task, fragment_row(), kLatentValues, extra_dq);
  }

 private:
  using Rows = GatheredRows<8>;
  enum NamedBarrier { kLoaded = 1, kWeighed, kShared, kKeysFree };
  static constexpr int kFirstPanel = kRole * kLatentHalfPanels;
  static constexpr int kExtraPanel = 2 * kLatentHalfPanels;
  static constexpr bool kHasExtraDq = kRole == 0 && kExtra != 0;

  __device__ __forceinline__ void load_keys(int row) {
    Rows(row_in<kDim>(params_.k, row)).template copy<kDim / kPanelColumns>(smem_.keys, 0);
    commit_copies();
    if (lane_index() < Rows::kWarpRows) smem_.key_rows[Rows::own_row()] = row;
    smem_.present.set<8>(row >= 0);
    __syncwarp();
  }

  __device__ __forceinline__ void find_gradients(const RowTerms& terms) {
    float values[32];
    uint32_t pairs[16];
    if constexpr (kRole == 0) {
      const uint64_t present = smem_.present.bits;
      start_product<Element, kDim, false>(values, rows_of(smem_.q), rows_of(smem_.keys));
      await_products<0>(values);
      params_.rule.score(values);
      hide_absent_keys(values, present);
      terms.weigh(params_.rule, values);
      pack_fragment<Element>(pairs, values);
      store_fragment(smem_.weights, 0, 0, pairs);
      pass_turn(kWeighed, kBackwardThreads);
    } else {
      start_product<Element, kValueDim, false>(values, rows_of(smem_.d_out), rows_of(smem_.keys));
      await_products<0>(values);
      wait_for_turn(kWeighed, kBackwardThreads);
      load_fragment(pairs, smem_.weights, 0);
#pragma unroll
      for (int i = 0; i < 16; ++i) pairs[i] = terms.d_scores(params_.rule, i, Element::unpack(pairs[i]), values);
      store_fragment(smem_.d_scores, 0, 0, pairs);
    }
  }

  __device__ __forceinline__ void start_dk(float (&piece)[kPiece / 2], int column) const {
    const int panel = kFirstPanel + column / kPanelColumns;
    start_product<Element, 64, false>(piece, columns_of(smem_.d_scores), columns_of(smem_.q, panel));
    extend_product<Element, 64>(piece, columns_of(smem_.weights), columns_of(smem_.d_out, panel));
  }

  const Params& params_;
  const Gradients& gradients_;
  LatentBackwardSmem& smem_;
};

__global__ void __launch_bounds__(kBackwardThreads, 1)
    latent_backward(const __grid_constant__ Params params, const __grid_constant__ Gradients gradients) {
  LatentBackwardSmem& smem = dynamic_smem<LatentBackwardSmem>();
  if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
    LatentBackward<0>(params, gradients, smem).run();
  } else {
    LatentBackward<1>(params, gradients, smem).run();
  }
}

}  // namespace cubind::attention::gather
