// The lists that the kernels walk: a mask's rows as they are given, and its columns as transpose.cuh makes them.
#pragma once

#include "cubind/ops/attention/sparse/visibility.cuh"

namespace cubind::attention {

struct RowList {
  const int* blocks;
  int count;
};

/// `row` counts through the mask's heads and their blocks of queries.
__device__ __forceinline__ RowList row_list(const Params& params, int batch, int row) {
  const int64_t rows = params.mask_heads * ceil_div(params.q_len, params.block);
  return {params.indices.data + (params.entry_of(params.indices, batch) * rows + row) * params.max_count,
          clamp(__ldg(params.data_of(params.counts, batch, rows) + row), 0, params.max_count)};
}

__device__ __forceinline__ RowList row_list(const Params& params, int batch, int head, int q_block) {
  return row_list(params, batch, head / params.heads_per_mask * ceil_div(params.q_len, params.block) + q_block);
}

__device__ __forceinline__ bool is_block(const Params& params, int index) {
  return static_cast<uint32_t>(index) < static_cast<uint32_t>(params.kv_blocks);
}

struct ColumnList {
  const int* rows;
  Span entries;  ///< Of `rows`; without a mask, the blocks of queries themselves.
};

__device__ __forceinline__ ColumnList column_list(const Params& params, const Columns& columns, int batch, int kv_head,
                                                  int block, Span keys, int shift) {
  if (keys.begin == keys.end) return {};
  if (params.has_mask) {
    const int table =
        (columns.table_batch > 1 ? batch : 0) * columns.table_heads + (columns.table_heads > 1 ? kv_head : 0);
    const int* ends = columns.ends_of(params, table) + block * kRuns;
    // From L2: the schedule starts while these are still being written.
    return {columns.rows_of(params, table), {block > 0 ? __ldcg(ends - 1) : 0, __ldcg(ends + kRuns - 1)}};
  }
  const Span queries = queries_in_reach<128>(params, batch, keys, shift);
  if (queries.begin >= queries.end) return {};
  return {nullptr, {queries.begin / params.block, ceil_div(queries.end, params.block)}};
}

}  // namespace cubind::attention
