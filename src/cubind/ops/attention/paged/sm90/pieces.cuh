// The tasks of Hopper's persistent kernels, which hold many rows: how a block draws them, masks them and stores them.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/ops/attention/paged/epilogue.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"
#include "cubind/ops/attention/shared/walk.cuh"

namespace cubind::attention::paged {

using generated::Config;
using Element = decltype(element_of<Params::is_bf16>());

inline constexpr int kPieceRows = Config::tile_rows;
inline constexpr int kStepKeys = Config::step_keys;
/// A named barrier among the loading warps. Ping-pong has the lower ones.
inline constexpr int kLoadersBarrier = 8;

/// A tile of queries, with all its keys or one split of them.
struct Piece {
  Rows place;
  uint32_t group;
  int steps;  ///< -1 when there is no more.
  int first_key;
  Span whole;  ///< The steps in which the Rule hides nothing.
  int length;
  int slot;  ///< Of its Partials, or -1 if it has all the keys.
  float k_scale;

  __device__ __forceinline__ QueryTile q_tile(const Params& params) const { return {params, kPieceRows, place, group}; }
  /// Query i of the sequence meets the diagonal at key i + shift().
  __device__ __forceinline__ int shift() const { return length - int(place.q_len); }
  __device__ __forceinline__ bool is_on_edge(int step) const { return step < whole.begin || step >= whole.end; }
  /// The keys that some query of the sequence sees. No other is read, since it may hold NaN.
  __device__ __forceinline__ Span real_keys(const Params& params) const {
    return params.rule.keys_in_reach({0, int(place.q_len)}, shift(), length);
  }
};

/// The queue of them. A whole warp calls each method.
class Pieces {
 public:
  /// After stream-K it does not wait, so that the two overlap. That kernel has waited for the schedule and all before
  /// it, and the two write different rows.
  __device__ __forceinline__ Pieces(const Params& params, const Partials& partials)
      : params_(params), partials_(partials) {
    if constexpr (Config::follows_stream_k) {
      __threadfence();
    } else {
      wait_for_previous_kernel();
    }
    let_next_kernel_start();
    items_ = params.schedule.counts->items;
    prompts_ = params.schedule.counts->prompts;
  }

  __device__ __forceinline__ uint32_t draw() const {
    return uniform(lane_index() == 0 ? atomicAdd(&params_.schedule.counts->taken, 1) : 0);
  }

  __device__ __forceinline__ Piece at(uint32_t ticket) {
    if (ticket >= items_) {
      // The next kernel waits only for this one, and must find stream-K ended too.
      if constexpr (Config::follows_stream_k) wait_for_previous_kernel();
      return {.steps = -1};
    }
    // Tickets only rise, so the search goes on from the last prompt.
    for (int passed = 32; passed == 32; at_ += passed) {
      const uint32_t later = at_ + 1 + lane_index();
      const Prompt* record = params_.schedule.prompts + later;
      if (lane_index() == 0) prefetch_to_l1(record - 1);
      passed = __popc(__ballot_sync(kWholeWarp, later < prompts_ && record->first_item <= ticket));
    }
    const Prompt prompt = params_.schedule.prompts[at_];
    return piece_of(prompt, ticket - prompt.first_item);
  }

 private:
  /// Head groups advance together while their keys and values fit this much of L2.
  static constexpr int kCachedKeys = (16 << 20) / (Config::element_bytes * (Params::dim + Params::v_dim));

  __device__ __forceinline__ Piece piece_of(const Prompt& prompt, uint32_t item) const {
    const int length = prompt.length;
    const uint32_t groups = params_.groups.value;
    const uint32_t tiles = ceil_div(prompt.q_len * params_.group_heads.value, kPieceRows);
    const uint32_t splits = prompt.splits;
    const int together = clamp(kCachedKeys / max(length, 1), 1, groups);
    const auto [unused, group, from_end] = place_of(item, groups * tiles * splits, together, groups, tiles * splits);
    const uint32_t tile = tiles - 1 - from_end / splits;
    const uint32_t split = from_end % splits;
    Piece piece = {{prompt.entry, prompt.q_begin, prompt.q_len, tile * kPieceRows}, uint32_t(group)};
    const QueryTile q_tile = piece.q_tile(params_);
    piece.length = length;
    piece.k_scale = Config::element_bytes == 1 ? q_tile.scale_in(params_.k_scales) : 1;

    const Span reach = params_.rule.keys_in_reach(q_tile.tokens(), piece.shift(), length);
    const uint32_t steps = ceil_div(reach.end, kStepKeys) - reach.begin / kStepKeys;
    piece.first_key = (reach.begin / kStepKeys + steps * split / splits) * kStepKeys;
    piece.steps = steps * (split + 1) / splits - steps * split / splits;
    const Span tokens = q_tile.tokens();
    const Span of_all = params_.rule.keys_in_reach({tokens.end - 1, tokens.begin + 1}, piece.shift(), length);
    piece.whole = {ceil_div(of_all.begin, kStepKeys) - piece.first_key / kStepKeys,
                   of_all.end / kStepKeys - piece.first_key / kStepKeys};
    const int first_slot = prompt.first_slot + (group * tiles + tile) * splits;
    piece.slot = splits == 1 ? -1 : first_slot + split;
    if (splits > 1 && split == 0 && threadIdx.x == 0) {
      partials_.cuts[first_slot / 2] = {piece.place, piece.group, int(splits), first_slot, first_slot + 1};
    }
    return piece;
  }

  const Params& params_;
  const Partials& partials_;
  uint32_t items_, prompts_;
  uint32_t at_ = 0;
};

/// Null unless the key is real, and in a page.
__device__ __forceinline__ const char* key_in(const Pool& pool, const QueryTile& q_tile, Span real, int position) {
  const int64_t slot = slot_of(q_tile, position >= real.begin && position < real.end, position);
  return slot < 0 ? nullptr : q_tile.head_in(pool) + slot * pool.token_bytes;
}

/// `first_row` is that of the calling warpgroup, and `holes` has a bit for each of a thread's columns.
__device__ __forceinline__ void hide_keys(const Params& params, const Piece& piece, int first_row, int first_key,
                                          uint32_t holes, float* scores) {
  const auto origin = TileOrigin::by_queries(0, first_key, piece.shift());
  hide_scores<kStepKeys>(scores, first_row + fragment_row(), {holes, holes}, [&](int row) {
    return params.rule.visible_keys<kStepKeys>(origin, params.group_heads.quotient(piece.place.first + row));
  });
}

/// The sums are those of the features from `first`.
template <int kCount>
__device__ __forceinline__ void store_piece(const Params& params, const Partials& partials, const Piece& piece,
                                            int first_row, int first, const Softmax& softmax,
                                            const float (&sums)[kCount]) {
  const QueryTile q_tile = piece.q_tile(params);
  const int slot = piece.slot;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + fragment_row() + 8 * half;
    const bool exists = row < q_tile.rows;
    const float2 weight = softmax.weight(half);
    if (slot >= 0) {
      const int at = slot * partials.rows + row;
      if (exists)
        store_partial_row(partials.sums + at * partials.row_items, partials.weights[at], Params::v_dim, weight, sums,
                          half, first);
      __syncwarp();
      continue;
    }
    const Output output(q_tile, exists ? row : 0, first);
    const float factor = output.finish(weight, exists && fragment_column() == 0);
    store_row(exists ? reinterpret_cast<Element*>(output.out()) : nullptr, sums, half, factor, Params::v_dim - first);
  }
}

}  // namespace cubind::attention::paged
