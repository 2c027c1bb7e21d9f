// A tile of queries, and where it finds its data and its keys.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/paged/params.cuh"

namespace cubind::attention::paged {

/// A batch entry, along the caller's axis and those of vmap.
class Entry {
 public:
  __device__ __forceinline__ Entry(const Params& params, uint32_t rest) {
#pragma unroll
    for (int axis = 0; axis < kMaxBatchRank; ++axis) {
      const bool is_last = !params.is_vmapped || axis == kMaxBatchRank - 1;
      coordinates_[axis] = is_last ? rest : params.batch_sizes[axis].remainder(rest);
      rest = is_last ? 0 : params.batch_sizes[axis].quotient(rest);
    }
  }

  template <class Value>
  __device__ __forceinline__ const Value* of(const Input<Value>& input) const {
    const Value* data = input.data;
#pragma unroll
    for (int axis = 0; axis < kMaxBatchRank; ++axis) data += coordinates_[axis] * input.batch_strides[axis];
    return data;
  }

 private:
  uint32_t coordinates_[kMaxBatchRank];
};

/// Rows of one head group of one sequence.
struct QueryTile : Entry {
  const Params& params;
  Rows place;
  uint32_t group;
  int rows;

  __device__ __forceinline__ QueryTile(const Params& params, int most_rows, const Rows& place, uint32_t group)
      : Entry(params, place.entry),
        params(params),
        place(place),
        group(group),
        rows(min(params.group_heads.value * place.q_len - place.first, most_rows)) {}

  /// Without offsets it reads no global memory.
  static __device__ __forceinline__ QueryTile at(const Params& params, int most_rows, uint32_t index) {
    const uint32_t of_groups = params.has_offsets ? index : params.q_tiles_per_group.quotient(index);
    const uint32_t outer = params.groups.quotient(of_groups);
    Rows place = {outer, 0, params.q_len, params.q_tiles_per_group.remainder(index) * most_rows};
    if (params.has_offsets) place = params.schedule.tiles[outer];
    return {params, most_rows, place, params.groups.remainder(of_groups)};
  }

  /// Among the sequence's queries.
  __device__ __forceinline__ uint32_t token(int row) const { return params.group_heads.quotient(place.first + row); }
  __device__ __forceinline__ Span tokens() const { return {int(token(0)), int(token(rows - 1)) + 1}; }
  __device__ __forceinline__ uint32_t head(int row) const {
    return group * params.group_heads.value + params.group_heads.remainder(place.first + row);
  }
  __device__ __forceinline__ uint32_t kv_head() const { return params.groups_per_kv_head.quotient(group); }
  __device__ __forceinline__ const Half* query(int row) const {
    return of(params.q) + (place.q_begin + token(row)) * params.q_token_stride + head(row) * params.q_head_stride;
  }
  __device__ __forceinline__ const char* head_in(const Pool& pool) const {
    return of(pool.bytes) + kv_head() * pool.head_bytes;
  }
  __device__ __forceinline__ float scale_in(const Input<float>& scales) const {
    return scales.data == nullptr ? 1 : of(scales)[kv_head()];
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
  int first, end;  ///< No query of the tile sees a key outside these.
  int tiles;

  __device__ __forceinline__ explicit Keys(const QueryTile& q_tile) {
    const Params& params = q_tile.params;
    const int count = params.has_mask ? load_if(true, q_tile.count(), 0) : 0;
    length = clamp(load_if(true, q_tile.of(params.kv_lengths), 0), 0, params.kv_len);
    const Span reach = params.rule.keys_in_reach(q_tile.tokens(), length - int(q_tile.place.q_len), length);
    first = reach.begin;
    end = reach.end;
    tiles = params.has_mask ? clamp(count, 0, params.max_count) << params.block_shift
                            : ceil_div(end, kTileKeys) - first / kTileKeys;
  }
};

/// Where a key lies in either pool, counted in keys, or -1 if it is in no page.
__device__ __forceinline__ int64_t slot_of(const QueryTile& q_tile, bool exists, uint32_t position) {
  const Params& params = q_tile.params;
  const uint32_t page = load_if(exists, q_tile.of(params.page_table) + params.page_size.quotient(position), -1);
  const int64_t first = int64_t{page * params.page_stride} * (params.has_small_pages ? 1 : kTileKeys);
  return page < params.pages ? first + params.page_size.remainder(position) : -1;
}

}  // namespace cubind::attention::paged
