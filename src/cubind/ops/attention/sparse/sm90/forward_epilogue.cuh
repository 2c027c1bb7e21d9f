// How the forward pass writes a task's rows: as results, or for merge_splits if the task saw only some of their keys.
#pragma once

#include "cubind/ops/attention/sparse/sm90/merge_splits.cuh"
#include "cubind/ops/attention/sparse/sm90/row_loader.cuh"

namespace cubind::attention {

struct ForwardResults {
  Element* out;
  float* lse;
  const SplitResults& of_splits;
};

/// The sums are those of the features from `first`.
template <int kCount>
__device__ __forceinline__ void store_results(const Params& params, const ForwardResults& results, const RowTask& task,
                                              int warpgroup, const Softmax& softmax, const float (&sums)[kCount],
                                              int first = 0) {
  const uint32_t first_row = warpgroup * kFragmentRows + fragment_row();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = task.first_query + fragment_row() + kTokensToSecondRow * half;
    const int further = kTileHeads == 1 ? 0 : first_row / kTileTokens + kHeadsToSecondRow * half;
    const bool in_group = kTileHeads == 1 || task.head % params.group + further < params.group;
    const bool exists = in_group && token < params.q_len;
    const int head = in_group ? task.head + further : task.head;
    const int64_t row = int64_t{task.batch * params.heads + head} * params.q_len + token;
    const float2 weight = softmax.weight(half);
    if (Config::may_split && results.of_splits.splits > 1) {
      const SplitResults& splits = results.of_splits;
      const int64_t slot = row * splits.splits + task.split;
      if (exists) {
        store_partial_row(splits.sums + slot * (Params::v_dim / 4), splits.weights[slot], Params::v_dim, weight, sums,
                          half, first);
      }
      __syncwarp();
      continue;
    }
    const Normalizer whole = normalizer_of(params, task.batch, head, weight);
    Element* out = results.out + params.out_strides.offset(task.batch, head, token);
    store_row(exists ? out + first : nullptr, sums, half, whole.out_scale, params.v_dim - first);
    if (exists && first + fragment_column() == 0) results.lse[row] = whole.lse;
  }
}

/// What a function leaves to do before a task's sums are stored.
template <int kCount>
__device__ __forceinline__ void finish_function(const Params& params, const RowTask& task, LargestScores& largest,
                                                float (&sums)[kCount]) {
  make_up_for_dropout(params, sums);
  WarpPlace place = warp_place(task, 0);
  // A group's last tile may have heads of the next group.
  if (kTileHeads > 1 && place.head / params.group != task.head / params.group) place.query = params.q_len;
  largest.report(params, place);
}

using OutputTile = Tile<Element, kTileQ, (kValueWidth + kPanelColumns - 1) / kPanelColumns * kPanelColumns>;

/// The same through shared memory and TMA, which takes a third of the instructions. A warp's 16 rows must be of one
/// head, and the keys not split. The warp must wait for its bulk reads before it ends.
__device__ __forceinline__ void store_staged(const Params& params, const TensorMap& out, float* lse, OutputTile& tile,
                                             const RowTask& task, int warpgroup, const Softmax& softmax,
                                             const float (&sums)[kValueWidth / 2]) {
  const int row_in_warpgroup = uniform(fragment_row());
  const uint32_t first_row = warpgroup * kFragmentRows + row_in_warpgroup;
  const int first_token = uniform(task.first_query) + row_in_warpgroup;
  const int further = kTileHeads == 1 ? 0 : first_row / kTileTokens;
  if (first_token >= params.q_len || (kTileHeads > 1 && task.head % params.group + further >= params.group)) return;
  const int head = task.head + further;
  Normalizer rows[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) rows[half] = normalizer_of(params, task.batch, head, softmax.weight(half));
  uint32_t pairs[kValueWidth / 4];
#pragma unroll
  for (int i = 0; i < kValueWidth / 4; ++i) {
    pairs[i] = Element::pack(sums[2 * i] * rows[i % 2].out_scale, sums[2 * i + 1] * rows[i % 2].out_scale);
  }
  wait_for_bulk_reads();
  __syncwarp();
  store_fragment(tile, warpgroup * kFragmentRows, 0, pairs);
  const ProxyFence fence;
#pragma unroll
  for (int panel = 0; panel < OutputTile::kPanels; ++panel) {
    store_box(out, tile.at(panel, first_row), panel * kPanelColumns, first_token, head, task.batch, fence);
  }
  // Two of the four lanes that share two rows store one each.
  const int half = threadIdx.x % 4;
  const int token = first_token + lane_index() / 4 + 8 * half;
  if (half < 2 && token < params.q_len) {
    lse[int64_t{task.batch * params.heads + head} * params.q_len + token] = half == 0 ? rows[0].lse : rows[1].lse;
  }
}

}  // namespace cubind::attention
