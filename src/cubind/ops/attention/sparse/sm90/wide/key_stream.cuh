// The keys of the kernels for wide heads that hold queries. A step takes 64 of them, so a block may be two steps.
#pragma once

#include "cubind/ops/attention/sparse/sm90/row_loader.cuh"
#include "cubind/ops/attention/sparse/sm90/wide/chunks.cuh"

namespace cubind::attention {

/// Two warpgroups share 64 queries, and each keeps half of the result's features. Otherwise each has its own queries.
inline constexpr bool kSharesQueries = kTileQ == kFragmentRows;
inline constexpr int kKeyHalf = whole_panels(kKeyColumns / 2);
inline constexpr int kValueHalf = whole_panels(kValueColumns / 2);

struct alignas(16) KeyStep {
  int first_key;  ///< That of row 0, which may be padding.
  int pad, is_partial, is_last;
};

/// Warpgroups that share queries have a ring each.
template <int kQueryTiles, int kRings>
struct WideRowSmem {
  static constexpr int kSlots = kStages / kRings;

  QueryTile queries[kQueryTiles];
  ChunkRing<kSlots> rings[kRings];
  StepRing<KeyStep> steps;
  RowTask tasks[1];
  Ring<1> resident_ring;

  __device__ __forceinline__ void init_barriers() {
    for (ChunkRing<kSlots>& ring : rings) ring.barriers.init(kMathThreads / kRings);
    steps.init();
    resident_ring.init(kMathThreads);
  }
};

/// What the RowLoader streams to such a kernel. For each step, `Order::send(k, v)` is given two loads for ChunkWriters.
template <class Order>
class WideKeyStream {
 public:
  using Smem = typename Order::Smem;
  static constexpr bool kInChunks = true;

  __device__ __forceinline__ explicit WideKeyStream(Smem& smem) : smem_(smem), order_(smem) {}

  __device__ __forceinline__ void send(const Params& params, const TensorMaps& maps, int batch, int kv_head,
                                       const RowStep& step) {
    const KeyBlock keys = step.blocks[0];
#pragma unroll 1
    for (int row = keys.pad() / kStepTokens * kStepTokens; row < kBlock; row += kStepTokens) {
      const int pad = keys.pad() - row;
      const auto loader = [&](const TensorMap& map, const Input<Element>& input) {
        return [&, entry = params.entry_of(input, batch)](Chunk& chunk, OperandBarrier& done, int panels, int feature) {
          load_keys(chunk, 0, map, done, entry, kv_head, keys.block(), pad, panels, feature);
        };
      };
      smem_.steps.send(step_at_,
                       {keys.block() * kBlock - pad, pad, keys.partial(), step.is_last && row + kStepTokens == kBlock});
      order_.send(loader(maps.k, params.k), loader(maps.v, params.v));
    }
  }

 private:
  Smem& smem_;
  Order order_;
  StepRing<KeyStep>::Position step_at_;
};

/// The backward pass hides scores before it gives them to a function, and passes none here.
template <class... Modifier>
__device__ __forceinline__ void score_and_hide(const Params& params, const RowTask& task, const KeyStep& step,
                                               float (&scores)[kStepScores], const Modifier&... function) {
  params.rule.score(scores);
  (function.modify(params, scores), ...);
  if (uniform(step.is_partial)) hide_keys<kStepTokens>(params, task, step.first_key, step.pad, scores);
}

}  // namespace cubind::attention
