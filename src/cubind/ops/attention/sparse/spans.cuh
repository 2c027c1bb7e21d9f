// Turns segment ids, or the offsets of sequences, into the span of the other side that each token sees. The Rule's
// window is applied here, so the main kernels of such a call have none.
#pragma once

#include "cubind/ops/attention/sparse/visibility.cuh"

namespace cubind::attention {

/// The kSegmentTokens tokens that a warp takes: those of the queries come first in each batch entry, then the keys'.
struct Stretch {
  int batch, first, length;
  bool of_keys;

  __device__ __forceinline__ explicit Stretch(const Params& params) {
    const uint32_t warp = blockIdx.x * (kSpanThreads / 32) + threadIdx.x / 32;
    const uint32_t of_queries = ceil_div(params.q_len, kSegmentTokens);
    const uint32_t of_both = of_queries + ceil_div(params.kv_len, kSegmentTokens);
    batch = warp / of_both;
    of_keys = warp % of_both >= of_queries;
    first = (warp % of_both - (of_keys ? of_queries : 0)) * kSegmentTokens;
    length = of_keys ? params.kv_len : params.q_len;
  }

  /// The last token stands in for those past the end.
  __device__ __forceinline__ int token(int half) const { return min(first + 32 * half + lane_index(), length - 1); }
  __device__ __forceinline__ int index() const {
    return batch * ceil_div(length, kSegmentTokens) + first / kSegmentTokens;
  }
};

/// The ids of one side of a batch entry, and its table of runs. An id has the entry of its remainder by the length, so
/// ids that count up never share one.
struct Ids {
  const int* ids;
  Runs* table;
  int length;

  __device__ __forceinline__ Ids(const Params& params, int batch, bool of_keys)
      : length(of_keys ? params.kv_len : params.q_len) {
    ids = params.data_of(of_keys ? params.kv_segment_ids : params.q_segment_ids, batch, length);
    table = (of_keys ? params.kv_segments : params.q_segments).runs + int64_t{batch} * length;
  }
  __device__ __forceinline__ Runs& runs_of(uint32_t id) const { return table[id % length]; }
};

/// Fills the tables of runs, which start as zeros, and the ranges of ids.
__global__ void __launch_bounds__(kSpanThreads) find_runs(const __grid_constant__ Params params) {
  const Stretch stretch(params);
  if (stretch.batch >= params.batch) return;
  const Ids own(params, stretch.batch, stretch.of_keys);
  int ids[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = stretch.token(half);
    const int id = ids[half] = own.ids[token];
    const bool begins = token == 0 || own.ids[token - 1] != id;
    const bool ends = token == own.length - 1 || own.ids[token + 1] != id;
    if (token != stretch.first + 32 * half + lane_index()) continue;
    if (begins) {
      atomicAdd(&own.runs_of(id).count, 1);
      atomicMax(&own.runs_of(id).from_end, own.length - token);
    }
    if (ends) atomicMax(&own.runs_of(id).end, token + 1);
  }
  const int2 range = {__reduce_min_sync(kWholeWarp, min(ids[0], ids[1])),
                      __reduce_max_sync(kWholeWarp, max(ids[0], ids[1]))};
  if (lane_index() == 0) (stretch.of_keys ? params.kv_segments : params.q_segments).ranges[stretch.index()] = range;
}

/// One block for each side of each batch entry. Each offset is kept within the length, and raised to those before it.
__global__ void __launch_bounds__(1024) order_offsets(const __grid_constant__ Params params, const Offsets offsets) {
  const int batch = blockIdx.x / 2;
  const bool of_keys = blockIdx.x % 2 != 0;
  const int length = of_keys ? params.kv_len : params.q_len;
  const int* given = params.data_of(of_keys ? offsets.of_keys : offsets.of_queries, batch, offsets.count);
  int* ordered = offsets.ordered + int64_t{blockIdx.x} * offsets.count;
  const int share = ceil_div(offsets.count, blockDim.x);
  const int begin = min(threadIdx.x * share, offsets.count);
  const int end = min(begin + share, offsets.count);
  __shared__ int of_threads[1024];
  __shared__ int of_warps[32];
  int highest = 0;
  for (int at = begin; at < end; ++at) highest = max(highest, given[at]);
  of_threads[threadIdx.x] = highest;
  highest = __reduce_max_sync(kWholeWarp, highest);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = highest;
  __syncthreads();
  highest = __reduce_max_sync(kWholeWarp, lane_index() < threadIdx.x / 32 ? of_warps[lane_index()] : 0);
  for (int before = threadIdx.x - lane_index(); before < threadIdx.x; ++before)
    highest = max(highest, of_threads[before]);
  for (int at = begin; at < end; ++at) {
    highest = max(highest, given[at]);
    ordered[at] = min(highest, length);
  }
  if (threadIdx.x == blockDim.x - 1) offsets.ends[of_keys * params.batch + batch] = min(highest, length);
}

/// The tokens of the other side that may belong with a token, and the diagonal there.
struct Partners {
  Span tokens;
  int shift;
  bool is_scattered;  ///< Other ids lie among them.
};

__device__ __forceinline__ Partners partners_by_id(const Params& params, const Stretch& stretch, int token) {
  const Ids other(params, stretch.batch, !stretch.of_keys);
  if (other.length == 0) return {};
  const int id = Ids(params, stretch.batch, stretch.of_keys).ids[token];
  const Runs runs = other.runs_of(id);
  if (runs.count == 0 || (runs.count == 1 && other.ids[runs.end - 1] != id)) return {};
  return {
      {other.length - runs.from_end, runs.end}, diagonal_shift(params, keys_of(params, stretch.batch)), runs.count > 1};
}

__device__ __forceinline__ Partners partners_by_offset(const Params& params, const Offsets& offsets,
                                                       const Stretch& stretch, int token) {
  const int* of_queries = offsets.ordered + int64_t{2 * stretch.batch} * offsets.count;
  const int* of_keys = of_queries + offsets.count;
  const int* own = stretch.of_keys ? of_keys : of_queries;
  int next = 0;  // Becomes the first offset above the token.
  for (int past = offsets.count; next < past;) {
    const int middle = (next + past) / 2;
    if (own[middle] <= token) {
      next = middle + 1;
    } else {
      past = middle;
    }
  }
  if (next == 0 || next == offsets.count) return {};
  const Span queries = {of_queries[next - 1], of_queries[next]};
  const Span keys = {of_keys[next - 1], of_keys[next]};
  return {stretch.of_keys ? queries : keys, params.bottom_right ? keys.end - queries.end : keys.begin - queries.begin};
}

/// Writes each token's span, and each stretch's Reach.
__global__ void __launch_bounds__(kSpanThreads)
    find_spans(const __grid_constant__ Params params, const Offsets offsets, const Rule rule) {
  const Stretch stretch(params);
  if (stretch.batch >= params.batch) return;
  const Segments& segments = stretch.of_keys ? params.kv_segments : params.q_segments;
  Reach reach[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = stretch.token(half);
    const auto [tokens, shift, is_scattered] = params.has_segment_ids
                                                   ? partners_by_id(params, stretch, token)
                                                   : partners_by_offset(params, offsets, stretch, token);
    Span span = stretch.of_keys ? rule.queries_in_reach({token, token + 1}, shift, tokens.end)
                                : rule.keys_in_reach({token, token + 1}, shift, tokens.end);
    span.begin = max(span.begin, tokens.begin);
    if (span.begin >= span.end) span = {kPastEveryToken, 0};
    if (token == stretch.first + 32 * half + lane_index()) {
      segments.spans[int64_t{stretch.batch} * stretch.length + token] = {is_scattered ? ~span.begin : span.begin,
                                                                         span.end};
    }
    reach[half] = {span, span};
  }
  const auto [of_any, of_all] = reach[0].with(reach[1]);
  const Reach whole = {{__reduce_min_sync(kWholeWarp, of_any.begin), __reduce_max_sync(kWholeWarp, of_any.end)},
                       {__reduce_max_sync(kWholeWarp, of_all.begin), __reduce_min_sync(kWholeWarp, of_all.end)}};
  if (lane_index() == 0) segments.reaches[stretch.index()] = whole;
}

}  // namespace cubind::attention
