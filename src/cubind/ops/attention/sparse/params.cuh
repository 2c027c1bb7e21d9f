// The struct parameters that the kernels of both backends take. planner.cpp fills them.
#pragma once

#include "cubind/ops/attention/shared/rule.cuh"

namespace cubind::generated {
struct Geometry;
struct Features;
}  // namespace cubind::generated

namespace cubind::attention {

// kDim is the width of a tile. Smaller dims are padded with zeros.
#if defined(ELEMENT)  // By portable.cmake.
using Element = ELEMENT;
inline constexpr int kDim = DIM;
inline constexpr int kUnrolledAxes = 1;
#elif defined(__CUDACC__)
using Element = decltype(element_of<generated::Geometry::is_bf16>());
inline constexpr int kDim = generated::Geometry::tile_dim;
inline constexpr int kUnrolledAxes = kMaxBatchRank;
#else
struct Element;
#endif

inline constexpr int kSegmentTokens = 64;
inline constexpr int kSpanThreads = 256;
inline constexpr int kPastEveryToken = 1 << 29;

/// What some tokens see of the other side: none of them anything outside `of_any`, and each has `of_all` in its span.
struct alignas(16) Reach {
  Span of_any, of_all;

#ifdef __CUDACC__
  __device__ __forceinline__ Reach with(const Reach& more) const {
    return {{min(of_any.begin, more.of_any.begin), max(of_any.end, more.of_any.end)},
            {max(of_all.begin, more.of_all.begin), min(of_all.end, more.of_all.end)}};
  }
#endif
};

/// How many runs of equal ids there are, and the hull of them all. Zeros say that there is none.
struct Runs {
  int count, from_end, end;
};

/// What spans.cuh finds out about the queries or the keys, by batch entry.
struct Segments {
  /// For each token, the begin and end of those that it sees. The begin is complemented if other ids lie between.
  int2* spans;
  Reach* reaches;  ///< Of every kSegmentTokens tokens.
  int2* ranges;    ///< Their least and greatest id.
  Runs* runs;
};

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
template <class Value>
struct Input {
  const Value* data;
  int batch_strides[kMaxBatchRank];  ///< In batch entries; 0 where it is broadcast.
};

/// Where the rows of q, k or a tensor like them lie, in elements.
struct RowStrides {
  long long batch, head, token;

  [[nodiscard]] CUBIND_HOST_DEVICE long long offset(int at_batch, int at_head, int at_token) const {
    return at_batch * batch + at_head * head + at_token * token;
  }
};

/// q, k, v, out or d_out, which may be a view with strides of its own.
struct RowInput : Input<Element> {
  RowStrides strides;
};

struct Geometry {
  int block;  ///< Tokens in a block of keys. Without a mask the kernels still walk blocks, of 128.
  int batch_rank, dim, v_dim;
};

struct Features {
  int has_mask, has_block_sizes, has_lengths, has_sinks, bottom_right;
  int has_segments;  ///< By ids or by offsets.
  int has_segment_ids;
};

struct Params : Specialized<Geometry, generated::Geometry>, Specialized<Features, generated::Features> {
  int batch_sizes[kMaxBatchRank];
  int batch, heads, kv_heads, group, q_len, kv_len, kv_blocks;
  int mask_heads, heads_per_mask, max_count;
  Rule rule;
  /// Of what the kernels write: dq, dk, out and dv. An input that is read by pointer has its own.
  RowStrides q_strides, kv_strides, out_strides, v_strides;
  RowInput q, k, v, out, d_out;
  Input<float> lse, d_lse, sinks;
  Input<int> indices, counts, kv_block_sizes, kv_lengths, q_segment_ids, kv_segment_ids;
  Segments q_segments, kv_segments;

#ifdef __CUDACC__
  /// The entry of an input's own batch that serves an entry of the whole batch.
  template <class Value>
  __device__ __forceinline__ int entry_of(const Input<Value>& input, uint32_t at_batch) const {
    int entry = 0;
#pragma unroll(kUnrolledAxes)
    for (int axis = batch_rank - 1; axis > 0; --axis) {
      entry += at_batch % batch_sizes[axis] * input.batch_strides[axis];
      at_batch /= batch_sizes[axis];
    }
    return entry + at_batch * input.batch_strides[0];
  }

  template <class Value>
  __device__ __forceinline__ const Value* data_of(const Input<Value>& input, int at_batch, int64_t per_entry) const {
    return input.data + entry_of(input, at_batch) * per_entry;
  }
#endif
};
// NOLINTEND(modernize-avoid-c-arrays)

struct Offsets {
  Input<int> of_queries, of_keys;
  int* ordered;  ///< [batch, queries and keys, count].
  int* ends;     ///< [queries and keys, batch]: the last of those.
  int count;
};

/// What the backward pass knows of each query, as [batch, heads, padded_len].
struct RowStatistics {
  /// lse in base 2. It is +inf for padding and for rows that see nothing, which makes all their weights 0.
  float* lse;
  /// Delta is the sum of d_out * out, less lse's cotangent.
  float* minus_delta;
  int padded_len;

#ifdef __CUDACC__
  __device__ __forceinline__ int64_t offset(const Params& params, int batch, int head, int token) const {
    return int64_t{batch * params.heads + head} * padded_len + token;
  }
#endif
};

/// A mask's rows are counted and placed in this many runs at once. Runs keep their order, so a column comes out sorted.
inline constexpr int kRuns = 32;

/// The transposed mask: one table for each mask that a KV head can have. A table's rows are the blocks of queries of
/// all the mask's heads that use that KV head.
struct Columns {
  int* ends;  ///< [tables, kv_blocks, kRuns]: where each run's part of each column ends.
  int* rows;  ///< [tables, table_rows * max_count].
  int table_batch, table_heads, table_rows;
  /// How many heads of q share each row.
  int repeats;

#ifdef __CUDACC__
  __device__ __forceinline__ int* ends_of(const Params& params, int table) const {
    return ends + int64_t{table} * params.kv_blocks * kRuns;
  }
  __device__ __forceinline__ int* rows_of(const Params& params, int table) const {
    return rows + int64_t{table} * table_rows * params.max_count;
  }
#endif
};

/// The portable kernels have one block for each tile of each head.
struct Grid {
  int tile_tokens;
  int heads_together;
};

}  // namespace cubind::attention
