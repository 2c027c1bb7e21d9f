// What lengths, padding and segments hide besides the Rule: whole tiles, which loaders skip or flag, and single scores.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"
#include "cubind/ops/attention/sparse/params.cuh"

namespace cubind::attention {

__device__ __forceinline__ int keys_of(const Params& params, int batch) {
  return params.has_lengths ? clamp(__ldg(params.data_of(params.kv_lengths, batch, 1)), 0, params.kv_len)
                            : params.kv_len;
}

/// Query i lies on the diagonal at key i + shift.
__device__ __forceinline__ int diagonal_shift(const Params& params, int keys) {
  return params.bottom_right ? keys - params.q_len : 0;
}

/// The tokens of a block that are neither padding nor past the end.
__device__ __forceinline__ Span real_keys(const Params& params, int batch, int keys, int block) {
  int size = params.block;
  if (params.has_block_sizes) size = __ldg(params.data_of(params.kv_block_sizes, batch, params.kv_blocks) + block);
  return {block * params.block,
          block * params.block + max(0, min(min(size, params.block), keys - block * params.block))};
}

/// Joins what `of_stretches` has for each kSegmentTokens of `tokens`, which are not empty, and start a tile of
/// kMostTokens.
template <int kMostTokens, class Summary, class Join>
__device__ __forceinline__ Summary summary_of(const Summary* of_stretches, int batch, int length, Span tokens,
                                              Join join) {
  const uint32_t first = batch * ceil_div(length, kSegmentTokens);
  const auto summary_at = [&](uint32_t token) { return __ldg(of_stretches + (first + token / kSegmentTokens)); };
  Summary summary = summary_at(tokens.begin);
  constexpr bool kIsAligned = kMostTokens % kSegmentTokens == 0 || kSegmentTokens % kMostTokens == 0;
#pragma unroll
  for (int ahead = kSegmentTokens; ahead < kMostTokens + (kIsAligned ? 0 : kSegmentTokens); ahead += kSegmentTokens) {
    summary = join(summary, summary_at(min(tokens.begin + ahead, tokens.end - 1)));
  }
  return summary;
}

template <int kMostTokens>
__device__ __forceinline__ int2 range_of_ids(const Segments& segments, int batch, int length, Span tokens) {
  return summary_of<kMostTokens>(segments.ranges, batch, length, tokens,
                                 [](int2 one, int2 other) { return int2{min(one.x, other.x), max(one.y, other.y)}; });
}

template <int kMostTokens>
__device__ __forceinline__ Reach reach_of(const Segments& segments, int batch, int length, Span tokens) {
  const auto join = [](int4 one, int4 other) {
    return int4{min(one.x, other.x), max(one.y, other.y), max(one.z, other.z), min(one.w, other.w)};
  };
  const int4 reach =
      summary_of<kMostTokens>(reinterpret_cast<const int4*>(segments.reaches), batch, length, tokens, join);
  return {{reach.x, reach.y}, {reach.z, reach.w}};
}

/// Of `keys` keys, none outside these is visible to any of the queries.
template <int kMostQueries>
__device__ __forceinline__ Span keys_in_reach(const Params& params, int batch, Span queries, int shift, int keys) {
  if (!params.has_segments) return params.rule.keys_in_reach(queries, shift, keys);
  const Span reach = reach_of<kMostQueries>(params.q_segments, batch, params.q_len, queries).of_any;
  const int end = min(reach.end, keys);
  return {min(reach.begin, end), end};
}

template <int kMostKeys>
__device__ __forceinline__ Span queries_in_reach(const Params& params, int batch, Span keys, int shift) {
  return params.has_segments ? reach_of<kMostKeys>(params.kv_segments, batch, params.kv_len, keys).of_any
                             : params.rule.queries_in_reach(keys, shift, params.q_len);
}

/// `keys` are the real ones of a tile that has room for `tile_keys`.
template <int kMostQueries, int kMostKeys>
__device__ __forceinline__ Coverage coverage(const Params& params, int batch, Span queries, Span keys, int shift,
                                             int tile_keys = kMostKeys) {
  return params.rule.coverage(queries, keys, shift, tile_keys, [&](bool partial) {
    bool hidden = false;
    if (params.has_segments) {
      const auto [of_any, of_all] = reach_of<kMostQueries>(params.q_segments, batch, params.q_len, queries);
      hidden = keys.end <= of_any.begin || of_any.end <= keys.begin;
      partial |= keys.begin < of_all.begin || of_all.end < keys.end;
    }
    if (params.has_segment_ids) {
      const int2 of_queries = range_of_ids<kMostQueries>(params.q_segments, batch, params.q_len, queries);
      const int2 of_keys = range_of_ids<kMostKeys>(params.kv_segments, batch, params.kv_len, keys);
      hidden |= of_queries.y < of_keys.x || of_keys.y < of_queries.x;
      partial |= min(of_queries.x, of_keys.x) != max(of_queries.y, of_keys.y);
    }
    return hidden ? kHidden : (partial ? kPartial : kWhole);
  });
}

/// One side of a tile of scores: its segment ids and spans, and the token at its row or column 0.
struct Side {
  const int* segment_ids;
  const int2* spans;
  int length;
  int first;

  __device__ __forceinline__ int token_at(int at) const { return clamp(first + at, 0, length - 1); }
  __device__ __forceinline__ int segment_at(int at) const { return __ldg(segment_ids + token_at(at)); }
  __device__ __forceinline__ int2 span_at(int at) const { return __ldg(spans + token_at(at)); }

  /// A loader warp calls it for the tokens that it is about to hand to the math warps.
  __device__ __forceinline__ void prefetch_spans(int count) const {
    if (8 * lane_index() < count) prefetch_to_l1(spans + token_at(8 * lane_index()));
  }
};

__device__ __forceinline__ Side query_side(const Params& params, int batch, int first) {
  return {params.data_of(params.q_segment_ids, batch, params.q_len),
          params.q_segments.spans + int64_t{batch} * params.q_len, params.q_len, first};
}

__device__ __forceinline__ Side key_side(const Params& params, int batch, int first) {
  return {params.data_of(params.kv_segment_ids, batch, params.kv_len),
          params.kv_segments.spans + int64_t{batch} * params.kv_len, params.kv_len, first};
}

/// For hide_scores: those of this thread's scores whose column lies outside their row's span, or in another segment.
/// Ids are compared only where a span holds several.
template <int kColumns>
__device__ __forceinline__ ScoreBits across_segments(const Params& params, int row, Side rows, Side columns) {
  ScoreBits bits = {};
  if (!params.has_segments) return bits;
  int2 spans[2] = {rows.span_at(row), rows.span_at(row + 8)};
  if (params.has_segment_ids && __any_sync(kWholeWarp, (spans[0].x | spans[1].x) < 0)) {
    const int own[2] = {rows.segment_at(row), rows.segment_at(row + 8)};
#pragma unroll 2
    for (int bit = 0; bit < kColumns / 4; ++bit) {
      const int id = columns.segment_at(fragment_column() + bit / 2 * 8 + bit % 2);
      bits.of_row[0] |= uint32_t{id != own[0]} << bit;
      bits.of_row[1] |= uint32_t{id != own[1]} << bit;
    }
    for (int2& span : spans) span.x = max(span.x, ~span.x);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    bits.of_row[half] |= bits_before(spans[half].x - columns.first) | ~bits_before(spans[half].y - columns.first);
  }
  return bits;
}

}  // namespace cubind::attention
