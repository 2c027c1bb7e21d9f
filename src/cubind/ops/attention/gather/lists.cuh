// Which keys a query sees, and where its rows and theirs lie.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/gather/params.cuh"

namespace cubind::attention::gather {

using generated::Features;
using Element = decltype(element_of<Features::is_bf16>());

inline constexpr int kDim = Features::dim;
inline constexpr int kValueDim = Features::v_dim;
inline constexpr bool kHasV = Features::has_v;
inline constexpr uint32_t kEntryKeys = Features::entry_keys;

/// Null for a row of -1.
template <int kWidth>
__device__ __forceinline__ const Element* row_in(const void* array, int row) {
  return row < 0 ? nullptr : static_cast<const Element*>(array) + int64_t{row} * kWidth;
}

/// The row of a head of a group, or -1 if it has fewer heads.
__device__ __forceinline__ int row_of(const Params& params, int group, int head) {
  return head < params.group_heads ? group * params.group_heads + head : -1;
}

/// The row of a group's key 0.
__device__ __forceinline__ int first_key_row(const Params& params, uint32_t group) {
  const uint32_t kv_entry = group / params.kv_heads / params.q_len / params.kv_sharing;
  return kv_entry * params.kv_len * params.kv_heads + group % params.kv_heads;
}

/// Where a row lies in lse, and its sink.
struct RowPlace {
  int in_lse, in_sinks;

  __device__ __forceinline__ RowPlace(const Params& params, uint32_t row) {
    const uint32_t heads = params.kv_heads * params.group_heads;
    const uint32_t entry = row / heads / params.q_len;
    in_lse = (entry * heads + row % heads) * params.q_len + row / heads % params.q_len;
    in_sinks = entry / params.batch * heads + row % heads;
  }
};

/// In base 2. It is +inf for a row that sees nothing or is -1, whose weights are then 0.
__device__ __forceinline__ float saved_lse(const Params& params, const float* lse, int row) {
  const float natural = row < 0 ? -infinity() : __ldg(lse + RowPlace(params, row).in_lse);
  return natural == -infinity() ? infinity() : natural * kLog2E;
}

/// The list of a group. Each entry takes kEntryKeys *places*.
class KeyList {
 public:
  __device__ __forceinline__ KeyList(const Params& params, uint32_t group) : kv_heads_(params.kv_heads) {
    const uint32_t query = group / params.kv_heads;
    const uint32_t list = params.list_heads == 1 ? query : group;
    entries_ = params.indices + int64_t{list} * params.top_k;
    count_ = params.counts == nullptr ? params.top_k : clamp(__ldg(params.counts + list), 0, params.top_k);
    end_ = clamp(static_cast<int>(query % params.q_len) + params.shift + 1, 0, params.kv_len);
    first_row_ = first_key_row(params, group);
  }

  /// Drops the entries after the last that names a visible key, as padding is. A whole warp calls it.
  __device__ __forceinline__ void trim() {
    constexpr int kInFlight = 8;
    for (; count_ > 0; count_ -= 32 * kInFlight) {
      int found[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int at = count_ - 1 - 32 * i - lane_index();
        found[i] = load_if(at >= 0, entries_ + at, -1);
      }
      int last = 0;
#pragma unroll
      for (int i = kInFlight - 1; i >= 0; --i) last = key(found[i], 0) >= 0 ? count_ - 32 * i - lane_index() : last;
      last = __reduce_max_sync(kWholeWarp, last);
      if (last > 0) {
        count_ = last;
        return;
      }
    }
    count_ = 0;
  }

  __device__ __forceinline__ int places() const { return count_ * kEntryKeys; }
  /// The query sees no key from here on.
  __device__ __forceinline__ int end() const { return end_; }

  /// Starts to load the entry that has a place.
  __device__ __forceinline__ int entry(uint32_t place) const {
    return load_if(place < places(), entries_ + place / kEntryKeys, -1);
  }
  /// The key at a place of that entry, or -1 if the query does not see it.
  __device__ __forceinline__ int key(uint32_t entry, uint32_t place) const {
    const uint64_t named = uint64_t{entry} * kEntryKeys + place % kEntryKeys;
    return named < end_ ? static_cast<int>(named) : -1;
  }
  __device__ __forceinline__ int row(int key) const { return key < 0 ? -1 : first_row_ + key * kv_heads_; }

 private:
  const int* entries_;
  int count_, end_, first_row_, kv_heads_;
};

/// Gives the row of keys at one place of each tile of a list, and loads the entries a tile ahead.
template <int kTileKeys>
class KeyWalk {
 public:
  __device__ __forceinline__ KeyWalk(const KeyList& list, int place)
      : list_(list), place_(place), entry_(list.entry(place)) {}

  __device__ __forceinline__ int next() {
    const int row = list_.row(list_.key(entry_, place_));
    place_ += kTileKeys;
    entry_ = list_.entry(place_);
    return row;
  }

 private:
  const KeyList& list_;
  int place_, entry_;
};

/// Some heads of a group, and one split of its tiles of keys.
struct Task {
  int group, first_head, split, first_tile, tiles;

  Task() = default;
  /// The heads of a group are neighbours, so that they read its keys together.
  __device__ __forceinline__ Task(const Params& params, uint32_t index, int tile_heads, uint32_t splits) {
    const uint32_t head_tiles = ceil_div(params.group_heads, tile_heads);
    first_head = index % head_tiles * tile_heads;
    split = index / head_tiles % splits;
    group = index / head_tiles / splits;
  }

  /// A whole warp calls it.
  __device__ __forceinline__ KeyList open(const Params& params, int tile_keys, int splits) {
    KeyList list(params, group);
    list.trim();
    const int all = ceil_div(list.places(), tile_keys);
    const int share = ceil_div(all, splits);
    first_tile = min(split * share, all);
    tiles = min(share, all - first_tile);
    return list;
  }

  __device__ __forceinline__ int row(const Params& params, int head) const {
    return row_of(params, group, first_head + head);
  }
};

}  // namespace cubind::attention::gather
