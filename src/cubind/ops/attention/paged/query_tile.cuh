// A tile of queries, and where it finds its data and its keys.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/paged/params.cuh"

namespace cubind::attention::paged {

/// Up to kTiling.rows rows of one head group of one batch entry. Making one reads no global memory.
struct QueryTile {
  const Params& params;
  uint32_t entry, group, first_row;
  int rows;
  uint32_t coordinates[kMaxBatchRank];

  __device__ __forceinline__ QueryTile(const Params& params, int most_rows, uint32_t index) : params(params) {
    first_row = params.q_tiles_per_group.remainder(index) * most_rows;
    rows = min(params.group_heads.value * params.q_len - first_row, most_rows);
    group = params.groups.remainder(params.q_tiles_per_group.quotient(index));
    entry = params.groups.quotient(params.q_tiles_per_group.quotient(index));
    uint32_t rest = entry;
#pragma unroll
    for (int axis = 0; axis < kMaxBatchRank; ++axis) {
      const bool is_last = !params.is_vmapped || axis == kMaxBatchRank - 1;
      coordinates[axis] = is_last ? rest : params.batch_sizes[axis].remainder(rest);
      rest = is_last ? 0 : params.batch_sizes[axis].quotient(rest);
    }
  }

  template <class Value>
  __device__ __forceinline__ const Value* of(const Input<Value>& input) const {
    const Value* data = input.data;
#pragma unroll
    for (int axis = 0; axis < kMaxBatchRank; ++axis) data += coordinates[axis] * input.batch_strides[axis];
    return data;
  }

  __device__ __forceinline__ uint32_t token(int row) const { return params.group_heads.quotient(first_row + row); }
  __device__ __forceinline__ uint32_t head(int row) const {
    return group * params.group_heads.value + params.group_heads.remainder(first_row + row);
  }
  __device__ __forceinline__ const Half* query(int row) const {
    return of(params.q) + token(row) * params.q_token_stride + head(row) * params.q_head_stride;
  }
  __device__ __forceinline__ const int* count() const { return of(params.counts) + group * params.list_stride; }
  __device__ __forceinline__ const int* list() const {
    return of(params.indices) + int64_t{group * params.list_stride} * params.max_count;
  }
};

/// The keys of a query tile, by its length and its count. With a mask its tiles are those of the listed blocks, in
/// their order; without one they are the sequence's, from the first that the window reaches.
struct Keys {
  int length;
  int first;  ///< No query sees a key before this one.
  int tiles;

  __device__ __forceinline__ explicit Keys(const QueryTile& q_tile) {
    const Params& params = q_tile.params;
    const int count = params.has_mask ? load_if(true, q_tile.count(), 0) : 0;
    length = clamp(load_if(true, q_tile.of(params.kv_lengths), 0), 0, params.kv_len);
    const int q_len = params.q_len;
    first = params.rule.keys_in_reach({0, q_len}, length - q_len, length).begin;
    tiles = params.has_mask ? clamp(count, 0, params.max_count) << params.block_shift
                            : ceil_div(length, kTileKeys) - first / kTileKeys;
  }
};

}  // namespace cubind::attention::paged
