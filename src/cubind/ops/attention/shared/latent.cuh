// Hopper's main loop for latent attention (MLA), in which the values are the first 512 features of the keys.
//
// A task has 64 rows of queries. Their sums fill half of an SM's registers, so two warpgroups keep 256 columns each.
// They score alternate tiles of 64 keys, and hand each other the weights and the state of the one softmax. A third
// warpgroup copies rows from wherever the kernel's loader says they are. Only two tiles fit, so each half of one is
// refilled as soon as the warpgroup that keeps its columns is done with it.
#pragma once

#include "cubind/ops/attention/shared/params.cuh"

#ifdef __CUDACC__
#include "cubind/device/wgmma.cuh"
#include "cubind/ops/attention/shared/gathered_rows.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"
#endif

namespace cubind::attention {

inline constexpr int kLatentValues = 512;
inline constexpr int kLatentThreads = 384;
inline constexpr int kLatentSmemBytes = 232448;

#ifdef __CUDACC__
inline constexpr int kLatentHalf = kLatentValues / 2;
inline constexpr int kLatentHalfPanels = kLatentHalf / kPanelColumns;

template <class ElementType, int kWidth, class TaskType>
struct LatentSmem {
  using Element = ElementType;
  using Task = TaskType;
  /// Features that are no values.
  static constexpr int kExtra = kWidth - kLatentValues;

  Tile<Element, 64, kWidth> q, keys[2];
  /// What a thread hands to the one with the same rows in the other warpgroup.
  uint4 weights[4][kWarpgroupThreads];
  float4 softmax[kWarpgroupThreads];
  /// The results of one task are stored while the next is loaded.
  Task tasks[2];
  int tiles[2];
  KeyBits present[2];
  /// Of each slot of keys: the scoring warpgroup's half with the extra features, and the other half.
  CopyRing q_ring, early[2], late[2];
  ThreadSignal handed[2];

  __device__ __forceinline__ void init_barriers() {
    q_ring.init(2 * kWarpgroupThreads);
    for (int slot = 0; slot < 2; ++slot) {
      early[slot].init(kWarpgroupThreads);
      late[slot].init(kWarpgroupThreads);
      handed[slot].init(kWarpgroupThreads);
    }
  }
};

/// The row of each tile whose address the calling loader thread gives.
__device__ __forceinline__ int latent_row() { return GatheredRows<4>::own_row(); }

/// All the threads of the loading warpgroup call each method together. A null row is zeros, and a null key is hidden.
template <class Smem>
class LatentFeed {
 public:
  __device__ __forceinline__ explicit LatentFeed(Smem& smem) : smem_(smem) {}

  /// `tiles` calls of send_keys must follow, which may be none.
  __device__ __forceinline__ void start_task(const typename Smem::Task& task, int tiles, const void* q_row) {
    const GatheredRows<4> rows(q_row);
    smem_.q_ring.wait_until_free(task_parity_);
    if (threadIdx.x == 0) {
      smem_.tasks[task_parity_] = task;
      smem_.tiles[task_parity_] = tiles;
    }
    if (tiles > 0) rows.copy<kLatentValues / kPanelColumns + Smem::kExtra / kPanelColumns>(smem_.q, 0);
    smem_.q_ring.fill();
    task_parity_ ^= 1;
    slot_ = 0;
  }

  __device__ __forceinline__ void send_keys(const void* key_row) {
    const GatheredRows<4> rows(key_row);
    const uint32_t parity = parities_ >> slot_ & 1;
    smem_.early[slot_].wait_until_free(parity);
    rows.copy<kLatentHalfPanels>(smem_.keys[slot_], slot_ * kLatentHalfPanels);
    rows.copy<Smem::kExtra / kPanelColumns>(smem_.keys[slot_], 2 * kLatentHalfPanels);
    smem_.present[slot_].set<4>(key_row != nullptr);
    smem_.early[slot_].fill();
    smem_.late[slot_].wait_until_free(parity);
    rows.copy<kLatentHalfPanels>(smem_.keys[slot_], (1 - slot_) * kLatentHalfPanels);
    smem_.late[slot_].fill();
    parities_ ^= 1 << slot_;
    slot_ ^= 1;
  }

  __device__ __forceinline__ void finish() {
    start_task({}, -1, nullptr);
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  Smem& smem_;
  uint32_t task_parity_ = 0, parities_ = 0, slot_ = 0;
};

/// Warpgroup w scores the tiles in slot w. It adds the other's tile between the halves of its own scores,
/// which frees that slot in time for the next keys.
template <class Smem>
class LatentMath {
 public:
  __device__ __forceinline__ LatentMath(Smem& smem, const Rule& rule, int warpgroup)
      : smem_(smem), rule_(rule), own_(warpgroup) {}

  template <class Hide, class Store>
  __device__ __forceinline__ void run(const Hide& hide, const Store& store) {
    for (uint32_t parity = 0;; parity ^= 1) {
      smem_.q_ring.take(parity);
      const int tiles = uniform(smem_.tiles[parity]);
      if (tiles < 0) return;
      const typename Smem::Task& task = smem_.tasks[parity];
      Softmax softmax;
      float sums[kLatentHalf / 2];
      clear(sums);
      int tile = own_;
      if (tile == 0 && tiles > 0) {
        attend<false>(task, tile, tiles, hide, softmax, sums);
        tile = 2;
      }
#pragma unroll 1
      for (; tile < tiles; tile += 2) attend<true>(task, tile, tiles, hide, softmax, sums);
      if (tiles == 0) {
        smem_.q_ring.release();
      } else if (tile == tiles) {
        uint32_t weights[16];
        take_over(softmax, weights, sums);
        // Only now, or the next task's first weights could overwrite these.
        smem_.q_ring.release();
        start_sums(sums, weights, 1 - own_);
        await_products<0>(sums);
        smem_.late[1 - own_].release();
      }
      store(task, own_ * kLatentHalf, softmax, sums);
      __syncwarp();
    }
  }

 private:
  using Element = typename Smem::Element;
  using Sums = float[kLatentHalf / 2];

  template <bool kHasPrevious, class Hide>
  __device__ __forceinline__ void attend(const typename Smem::Task& task, int tile, int tiles, const Hide& hide,
                                         Softmax& softmax, Sums& sums) {
    float scores[32];
    uint32_t others[16];
    smem_.early[own_].take(keys_parity_);
    const uint64_t present = smem_.present[own_].bits;
    start_scores<kLatentHalf, false>(scores, own_ * kLatentHalfPanels);
    if constexpr (Smem::kExtra != 0) start_scores<Smem::kExtra, true>(scores, 2 * kLatentHalfPanels);
    if constexpr (kHasPrevious) {
      take_over(softmax, others, sums);
      start_sums(sums, others, 1 - own_);
    }
    smem_.late[own_].take(keys_parity_);
    keys_parity_ ^= 1;
    start_scores<kLatentHalf, true>(scores, (1 - own_) * kLatentHalfPanels);
    if constexpr (kHasPrevious) {
      await_products<1>(sums);
      smem_.late[1 - own_].release();
    }
    await_products<0>(scores);
    if (tile == tiles - 1) smem_.q_ring.release();

    rule_.score(scores);
    hide_absent_keys(scores, present);
    hide(task, tile, scores);
    const bool outgrown = softmax.follow(scores, rule_.exp2_scale);
    softmax.weigh(scores, rule_.exp2_scale);
    uint32_t weights[16];
    pack_fragment<Element>(weights, scores);
    hand_over(softmax, weights);
    if (kHasPrevious && outgrown) softmax.rescale(sums);
    start_sums(sums, weights, own_);
    await_products<0>(sums);
    smem_.early[own_].release();
  }

  template <int kTerms, bool kAdd>
  __device__ __forceinline__ void start_scores(float (&scores)[32], int panel) const {
    const auto q = rows_of(smem_.q, 0, panel);
    const auto keys = rows_of(smem_.keys[own_], 0, panel);
    if constexpr (kAdd) {
      extend_product<Element, kTerms>(scores, q, keys);
    } else {
      start_product<Element, kTerms, false>(scores, q, keys);
    }
  }

  __device__ __forceinline__ void start_sums(Sums& sums, const uint32_t (&weights)[16], int slot) const {
    start_product<Element, 64, true>(sums, weights, columns_of(smem_.keys[slot], own_ * kLatentHalfPanels));
  }

  __device__ __forceinline__ void hand_over(const Softmax& softmax, const uint32_t (&weights)[16]) {
    const int thread = threadIdx.x % kWarpgroupThreads;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      smem_.weights[i][thread] = {weights[4 * i], weights[4 * i + 1], weights[4 * i + 2], weights[4 * i + 3]};
    }
    smem_.softmax[thread] = softmax.state();
    smem_.handed[1 - own_].arrive();
  }

  __device__ __forceinline__ void take_over(Softmax& softmax, uint32_t (&weights)[16], Sums& sums) {
    const int thread = threadIdx.x % kWarpgroupThreads;
    smem_.handed[own_].wait(handed_parity_);
    handed_parity_ ^= 1;
    const float4 state = smem_.softmax[thread];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 four = smem_.weights[i][thread];
      weights[4 * i] = four.x, weights[4 * i + 1] = four.y, weights[4 * i + 2] = four.z, weights[4 * i + 3] = four.w;
    }
    softmax.resume(state, sums);
  }

  Smem& smem_;
  const Rule& rule_;
  int own_;
  uint32_t keys_parity_ = 0, handed_parity_ = 0;
};

/// The roles of a block. `load(feed)` sends all its tasks, and `math(smem, warpgroup)` takes them.
template <class Smem, class Load, class Math>
__device__ __forceinline__ void run_latent_roles(const Load& load, const Math& math) {
  static_assert(sizeof(Smem) <= kLatentSmemBytes);
  Smem& smem = dynamic_smem<Smem>();
  if (threadIdx.x == 0) smem.init_barriers();
  __syncthreads();
  const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    shrink_registers<56>();
    LatentFeed<Smem> feed(smem);
    load(feed);
    feed.finish();
  } else {
    grow_registers<224>();
    math(smem, warpgroup - 1);
  }
}

/// A whole kernel. `hide(task, tile, scores)` may set more scores to -inf, and `store(task, first_column, softmax,
/// sums)` takes each warpgroup's results.
template <class Smem, class Load, class Hide, class Store>
__device__ __forceinline__ void run_latent(const Rule& rule, const Load& load, const Hide& hide, const Store& store) {
  run_latent_roles<Smem>(load,
                         [&](Smem& smem, int warpgroup) { LatentMath<Smem>(smem, rule, warpgroup).run(hide, store); });
}
#endif

}  // namespace cubind::attention
