// A warpgroup's 64 keys, as the rows of its scores and of its sums. `first_row` is that of the first in their block.
#pragma once

#include "cubind/ops/attention/sparse/sm90/params.cuh"
#include "cubind/ops/attention/sparse/visibility.cuh"

namespace cubind::attention {

/// A block of keys, which load_keys starts with `pad` rows of zeros.
struct KeyBlockPlace {
  int batch, kv_head, block, pad, shift;
};

/// The rows of zeros that start a padded tile go to the padding at the block's end.
template <int kBlockKeys>
__device__ __forceinline__ int token_of_row(int block, int pad, int row) {
  return block * kBlockKeys + (row + kBlockKeys - pad) % kBlockKeys;
}

template <int kBlockKeys = Params::block, int kCount>
__device__ __forceinline__ void hide_queries(const Params& params, const KeyBlockPlace& place, int first_row,
                                             int first_query, float (&scores)[kCount]) {
  constexpr int kQueries = 2 * kCount;
  const int pad = place.pad - first_row;
  const auto tile = TileOrigin::by_keys(first_query, place.block * kBlockKeys - pad, place.shift);
  const ScoreBits across = across_segments<kQueries>(params, fragment_row(), key_side(params, place.batch, tile.key),
                                                     query_side(params, place.batch, tile.query));
  hide_scores<kQueries, Rule{}.ends_queries()>(scores, fragment_row(), across, [&](int row) {
    const Span visible = params.rule.visible_queries<kQueries>(tile, row);
    return Span{row < pad ? kQueries : visible.begin, visible.end};
  });
}

/// Rounds a warp's sums of dv or dk, which are those of the features from `first`. `row` is the lane's upper one.
template <int kBlockKeys, int kCount>
__device__ __forceinline__ void store_key_rows(const Params& params, Element* tensor, bool of_values,
                                               const KeyBlockPlace& place, int row, const float (&sums)[kCount],
                                               int first = 0) {
  const RowStrides& strides = of_values ? params.v_strides : params.kv_strides;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = token_of_row<kBlockKeys>(place.block, place.pad, row + 8 * half);
    store_row(token < params.kv_len ? tensor + first + strides.offset(place.batch, place.kv_head, token) : nullptr,
              sums, half, of_values ? 1 : params.rule.scale, (of_values ? params.v_dim : params.dim) - first);
  }
}

}  // namespace cubind::attention
