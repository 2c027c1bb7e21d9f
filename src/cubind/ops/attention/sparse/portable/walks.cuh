// What a block of the portable kernels holds, and the steps that it takes: along a row of the mask if it holds queries,
// down a column if it holds keys.
//
// Every warp walks the list for itself, and they all find the same steps. A task lives in shared memory, because the
// main loops have no registers to spare for it.
#pragma once

#include "cubind/ops/attention/shared/walk.cuh"
#include "cubind/ops/attention/sparse/function/scores.cuh"
#include "cubind/ops/attention/sparse/lists.cuh"
#include "cubind/ops/attention/sparse/portable/tiles.cuh"

namespace cubind::attention {

inline constexpr int kMostHeld = 128;

/// A step's code is from 0 up, and its lowest bit is its Coverage.
__device__ __forceinline__ bool is_partial(int code) { return (code & kPartial) != 0; }

__device__ __forceinline__ Source source_of(const Params& params, const RowInput& input, int width, int batch,
                                            int head) {
  return {input.data + input.strides.offset(params.entry_of(input, batch), head, 0), input.strides.token, width};
}

/// q and k meet in the scores, and d_out and v in the weights' gradients.
enum Product : int { kOfScores, kOfValues };

__device__ __forceinline__ Source query_source(const Params& params, int product, int batch, int head) {
  const bool is_q = product == kOfScores;
  return source_of(params, is_q ? params.q : params.d_out, is_q ? params.dim : params.v_dim, batch, head);
}

__device__ __forceinline__ Source key_source(const Params& params, int product, int batch, int kv_head) {
  const bool is_k = product == kOfScores;
  return source_of(params, is_k ? params.k : params.v, is_k ? params.dim : params.v_dim, batch, kv_head);
}

/// The real keys among `count` from `first`, which lie in one block.
__device__ __forceinline__ Span real_part(const Params& params, int batch, int keys, int block, int first, int count) {
  return {first, clamp(real_keys(params, batch, keys, block).end, first, first + count)};
}

/// Holds queries, and takes kStep keys at a time. A code has the step's last real key.
template <int kStep>
struct RowTask {
  static constexpr bool kHoldsKeys = false;

  Source streamed[2];  ///< By Product.
  const int* blocks;
  Span steps;
  Span held;
  int batch, head, keys, shift;

  __device__ __forceinline__ void start(const Params& params, const Grid& grid) {
    const int tiles = ceil_div(params.q_len, grid.tile_tokens);
    const Place place = place_of(blockIdx.x, gridDim.x, grid.heads_together, params.heads, tiles);
    // Under a causal mask the last tiles are the longest.
    const int first = (tiles - 1 - place.tile) * grid.tile_tokens;
    batch = place.batch;
    head = place.head;
    held = {first, min(first + grid.tile_tokens, params.q_len)};
    keys = keys_of(params, batch);
    shift = diagonal_shift(params, keys);
    if (params.has_mask) {
      const RowList list = row_list(params, batch, head, first / params.block);
      blocks = list.blocks;
      steps = {0, list.count * (params.block / kStep)};
    } else {
      const Span reach = keys_in_reach<kMostHeld>(params, batch, held, shift, keys);
      steps = {reach.begin / kStep, ceil_div(reach.end, kStep)};
    }
    streamed[kOfScores] = key_source(params, kOfScores, batch, head / params.group);
    streamed[kOfValues] = key_source(params, kOfValues, batch, head / params.group);
  }

  __device__ __forceinline__ int classify(const Params& params, uint32_t step) const {
    const uint32_t steps_per_block = params.block / kStep;
    const int entry = step / steps_per_block;
    const int block = params.has_mask ? __ldg(blocks + entry) : entry;
    if (!is_block(params, block)) return -1;
    const int first = block * params.block + step % steps_per_block * kStep;
    const Span real = real_part(params, batch, keys, block, first, kStep);
    const Coverage covered = with_mask_function(params, coverage<kMostHeld, kStep>(params, batch, held, real, shift),
                                                batch, head, held.begin, block);
    return covered == kHidden ? -1 : (real.end - 1) << 1 | covered;
  }

  static __device__ __forceinline__ int first_key(uint32_t code) { return code / 2 / kStep * kStep; }

  __device__ __forceinline__ Source source(int product, int code) const {
    return streamed[product].from(first_key(code));
  }
  __device__ __forceinline__ int count(uint32_t code) const { return code / 2 % kStep + 1; }

  /// Of the 16 rows from `first_row` of the held tile.
  __device__ __forceinline__ WarpPlace place(const Params& /*params*/, int code, int first_row) const {
    return {batch, head, held.begin + first_row, first_key(code)};
  }
  __device__ __forceinline__ int padding(int code) const { return kStep - count(code); }

  /// `row` is that of this thread's first scores, within the held tile.
  __device__ __forceinline__ void hide(const Params& params, int code, int row, float* scores) const {
    const auto tile = TileOrigin::by_queries(held.begin, first_key(code), shift);
    const ScoreBits across =
        across_segments<kStep>(params, row, query_side(params, batch, tile.query), key_side(params, batch, tile.key));
    hide_scores<kStep>(scores, row, across, [&](int at) {
      const Span visible = params.rule.visible_keys<kStep>(tile, at);
      return Span{visible.begin, min(count(code), visible.end)};
    });
  }
};

/// Holds keys, and takes kStep queries at a time. A code has the step's tile of queries, counted through the heads of
/// the group.
template <int kStep>
struct ColumnTask {
  static constexpr bool kHoldsKeys = true;

  Source streamed[2];  ///< By Product, for the group's first head.
  int64_t head_strides[2];
  int64_t first_row;  ///< RowStatistics::offset of that head.
  ColumnList list;
  Span steps;
  Span held;  ///< The real keys.
  int batch, head, shift, tile_keys, q_len;
  uint32_t q_tiles;

  __device__ __forceinline__ void start(const Params& params, const Grid& grid, const Columns& columns,
                                        const RowStatistics& statistics) {
    const int tiles = ceil_div(params.kv_len, grid.tile_tokens);
    const Place place = place_of(blockIdx.x, gridDim.x, grid.heads_together, params.kv_heads, tiles);
    const int first = place.tile * grid.tile_tokens;
    const int keys = keys_of(params, place.batch);
    batch = place.batch;
    head = place.head;
    shift = diagonal_shift(params, keys);
    tile_keys = grid.tile_tokens;
    q_len = params.q_len;
    q_tiles = statistics.padded_len / kStep;
    held = real_part(params, batch, keys, first / params.block, first, tile_keys);
    list = column_list(params, columns, batch, head, first / params.block, held, shift);
    steps = {0, (list.entries.end - list.entries.begin) * columns.repeats * (params.block / kStep)};
    first_row = statistics.offset(params, batch, head * params.group, 0);
    streamed[kOfScores] = query_source(params, kOfScores, batch, head * params.group);
    streamed[kOfValues] = query_source(params, kOfValues, batch, head * params.group);
    head_strides[kOfScores] = params.q.strides.head;
    head_strides[kOfValues] = params.d_out.strides.head;
  }

  __device__ __forceinline__ int classify(const Params& params, uint32_t step) const {
    const uint32_t steps_per_block = params.block / kStep;
    const uint32_t length = list.entries.end - list.entries.begin;
    const uint32_t repeat = step / steps_per_block / length;
    const int entry = list.entries.begin + step / steps_per_block - repeat * length;
    const uint32_t tile =
        (params.has_mask ? __ldg(list.rows + entry) : entry) * steps_per_block + step % steps_per_block;
    const int first = tile % q_tiles * kStep;
    const Coverage by_rules =
        coverage<kStep, kMostHeld>(params, batch, {first, min(first + kStep, q_len)}, held, shift, tile_keys);
    const Coverage covered = with_mask_function(params, by_rules, batch, head * params.group + repeat + tile / q_tiles,
                                                first, held.begin / params.block);
    return covered == kHidden ? -1 : static_cast<int>((repeat * q_tiles + tile) << 1) | covered;
  }

  __device__ __forceinline__ int first_query(uint32_t code) const { return code / 2 % q_tiles * kStep; }
  /// RowStatistics::offset of the step's first query.
  __device__ __forceinline__ int64_t row_of(uint32_t code) const { return first_row + int64_t{code / 2} * kStep; }

  __device__ __forceinline__ Source source(int product, uint32_t code) const {
    Source source = streamed[product].from(first_query(code));
    source.first += code / 2 / q_tiles * head_strides[product];
    return source;
  }
  __device__ __forceinline__ int count(int code) const { return q_len - first_query(code); }

  __device__ __forceinline__ WarpPlace place(const Params& params, uint32_t code, int first_row) const {
    return {batch, head * params.group + static_cast<int>(code / 2 / q_tiles), first_query(code),
            held.begin + first_row};
  }
  __device__ __forceinline__ int padding(int /*code*/) const { return tile_keys - (held.end - held.begin); }

  __device__ __forceinline__ void hide(const Params& params, int code, int row, float* scores) const {
    const auto tile = TileOrigin::by_keys(first_query(code), held.begin, shift);
    const ScoreBits across =
        across_segments<kStep>(params, row, key_side(params, batch, tile.key), query_side(params, batch, tile.query));
    hide_scores<kStep>(scores, row, across, [&](int at) {
      return at >= held.end - held.begin ? Span{} : params.rule.visible_queries<kStep>(tile, at);
    });
  }
};

/// The code of the task's next step, or -1 at its end.
template <class Task>
__device__ __forceinline__ int next_step(const Params& params, const Task& task, Walk& walk) {
  return walk.next([&](int step) { return task.classify(params, step); });
}

/// For the scores of a warp whose tokens start at `first_row` of the held tile. The backward pass hides scores before
/// it gives them to a function, and so goes without kModifies.
template <bool kModifies, class Task, int kCount>
__device__ __forceinline__ void score_and_hide(const Params& params, const Task& task, int code, int first_row,
                                               float (&scores)[kStacked][kCount]) {
#pragma unroll
  for (int matrix = 0; matrix < kStacked; ++matrix) {
    params.rule.score(scores[matrix]);
    if constexpr (kModifies && kHasScoreFunction) {
      StepFunction<2 * kCount>(params, task.place(params, code, first_row + 16 * matrix))
          .modify(params, scores[matrix]);
    }
  }
  if (!is_partial(code)) return;
  // Or the rows below would be kept in registers through the whole loop.
  const int row = uniform(first_row) + lane_row();
#pragma unroll
  for (int matrix = 0; matrix < kStacked; ++matrix) {
    hide_by_function<Task::kHoldsKeys, 2 * kCount>(params, task.place(params, code, first_row + 16 * matrix),
                                                   scores[matrix]);
    if (rules_may_hide(params, task.padding(code))) task.hide(params, code, row + 16 * matrix, scores[matrix]);
  }
}

}  // namespace cubind::attention
