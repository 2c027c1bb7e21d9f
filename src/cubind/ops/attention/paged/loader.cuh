// How a warp finds its tiles of keys, and copies them to shared memory.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/ops/attention/paged/query_tile.cuh"

namespace cubind::attention::paged {

/// 16 keys or values. Chunk c of row r lies in place c ^ (r % 8), which spreads a column over all the banks.
template <int kUsedBytes>
struct Tile {
  static constexpr int kChunks = kUsedBytes / 16;
  static constexpr int kRowBytes = (kUsedBytes + 127) / 128 * 128;
  /// So many lanes copy a row.
  static constexpr int kRowLanes = kRowBytes % 256 == 0 ? 16 : 8;

  uint4 chunks[kTileKeys][kRowBytes / 16];

  /// The offset of a lane's own row and chunk.
  static __device__ __forceinline__ uint32_t offset_of(uint32_t row, uint32_t chunk) {
    return row * kRowBytes + (chunk ^ row % 8) * 16;
  }

  /// So many rows and chunks on from `offset`. Neither may share a bit with the lane's own. Written this way, constant
  /// steps fold into the instruction.
  __device__ __forceinline__ const uint4& at(uint32_t offset, int rows, int chunks) const {
    const char* place = reinterpret_cast<const char*>(this) + swizzled(offset, rows, chunks);
    return *reinterpret_cast<const uint4*>(place + distance(rows, chunks));
  }

  /// The two parts of such a step. The first also takes an address, since a tile starts at a multiple of 128 bytes.
  static __device__ __forceinline__ uint32_t swizzled(uint32_t offset, int rows, int chunks) {
    return offset ^ (chunks ^ rows) % 8 * 16;
  }
  static __device__ __forceinline__ int distance(int rows, int chunks) { return rows * kRowBytes + chunks / 8 * 128; }
};

template <class Kernel>
struct Stage {
  static constexpr Tiling kTiling = Kernel::kTiling;
  using KeyTile = Tile<kTiling.dim * kTiling.element_bytes>;
  using ValueTile = Tile<kTiling.v_dim * kTiling.element_bytes>;

  char bytes[sizeof(KeyTile) + kTiling.has_values * sizeof(ValueTile)];

  __device__ __forceinline__ const KeyTile& k() const { return *reinterpret_cast<const KeyTile*>(bytes); }
  /// Values that are part of the keys have tiles of the same width.
  __device__ __forceinline__ const ValueTile& v(const Params& params) const {
    return *reinterpret_cast<const ValueTile*>(bytes + (params.shares_values ? 0 : sizeof(KeyTile)));
  }
};

/// Key tiles `begin`, `begin + stride` and so on of a query tile, up to `limit` or to its last.
struct Share {
  int begin;
  int stride;
  int limit;
};

struct Loaded {
  int first_key;   ///< Below 0 if there is no tile.
  uint32_t holes;  ///< A bit for each key that is past the end, padding, or in no page.
};

/// Each lane looks up one tile, so the chain from list to page table to keys is paid for once in 32 tiles. The lookup
/// does not wait for the count or the length: it follows whatever is in range, and they then say what was real.
template <class Kernel>
class Loader {
  static constexpr Tiling kTiling = Kernel::kTiling;
  using KeyTile = typename Stage<Kernel>::KeyTile;
  using ValueTile = typename Stage<Kernel>::ValueTile;

 public:
  /// It loads the features from `first_feature`.
  __device__ __forceinline__ Loader(const QueryTile& q_tile, const Keys& keys, Share share, int first_feature)
      : q_tile_(q_tile),
        keys_(keys),
        share_(share),
        first_feature_(first_feature),
        k_(start_of<KeyTile>(q_tile.params.k)),
        v_(start_of<ValueTile>(q_tile.params.v)) {
    look_up();
  }

  /// Starts to copy the next tile that has real keys.
  __device__ __forceinline__ Loaded load_next(Stage<Kernel>& stage) {
    while (pending_ == 0) {
      if (share_.begin >= min(share_.limit, keys_.tiles)) return {-1, 0};
      look_up();
    }
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    const Span span = {__shfl_sync(kWholeWarp, span_.begin, lane), __shfl_sync(kWholeWarp, span_.end, lane)};
    if (!q_tile_.params.has_small_pages) {
      copy_both<false>(stage, __shfl_sync(kWholeWarp, place_, lane), span);
      return {span.begin, ~0u << (span.end - span.begin)};
    }
    const int position = span.begin + lane_index() % kTileKeys;
    const int slot = slot_of(q_tile_, position >= keys_.first && position < span.end, position);
    copy_both<true>(stage, slot, span);
    return {span.begin, __ballot_sync(kWholeWarp, slot < 0)};
  }

 private:
  template <class SharedTile>
  __device__ __forceinline__ const char* start_of(const Pool& pool) const {
    const uint32_t row = q_tile_.params.has_small_pages ? 0 : lane_index() / SharedTile::kRowLanes;
    return q_tile_.head_in(pool) + (row * pool.token_bytes + lane_index() % SharedTile::kRowLanes * 16 +
                                    first_feature_ * kTiling.element_bytes);
  }

  __device__ __forceinline__ void look_up() {
    const Params& params = q_tile_.params;
    const int tile = share_.begin + lane_index() * share_.stride;
    share_.begin += 32 * share_.stride;
    bool exists = tile < share_.limit;
    uint32_t logical = keys_.first / kTileKeys + tile;
    int block_end = keys_.end;
    uint32_t block = 0;
    if (params.has_mask) {
      block = load_if(exists, q_tile_.list() + (tile >> params.block_shift), -1);
      exists = block < params.kv_blocks;
      logical = (block << params.block_shift) + (tile & ((1 << params.block_shift) - 1));
    }
    const uint32_t position = logical * kTileKeys;
    const uint32_t slot =
        params.has_small_pages ? params.page_size.quotient(position) : params.page_tiles.quotient(logical);
    const uint32_t page = load_if(exists && slot < params.max_pages, q_tile_.of(params.page_table) + slot, -1);
    if (params.has_mask) {
      const int size = kTileKeys << params.block_shift;
      const bool padded = exists && params.kv_block_sizes.data != nullptr;
      block_end = block * size + clamp(load_if(padded, q_tile_.of(params.kv_block_sizes) + block, size), 0, size);
    }
    place_ = page * params.page_stride - slot * params.page_tiles.value + logical;
    span_ = {static_cast<int>(position), min(min(keys_.end, block_end), static_cast<int>(position + kTileKeys))};
    // Small pages are looked up again for each key, and this load has brought their entries near.
    const bool is_there = params.has_small_pages ? exists : page < params.pages;
    pending_ = __ballot_sync(kWholeWarp, is_there & (tile < keys_.tiles) & (max(span_.begin, keys_.first) < span_.end));
  }

  /// `place` is that of the tile, or with kByKey the slot of this lane's key.
  template <bool kByKey>
  __device__ __forceinline__ void copy_both(Stage<Kernel>& stage, uint32_t place, Span span) const {
    const Params& params = q_tile_.params;
    copy<kByKey>(stage.k(), k_, params.k.token_bytes, params.dim, place, span);
    if (!params.shares_values) copy<kByKey>(stage.v(params), v_, params.v.token_bytes, params.v_dim, place, span);
  }

  /// Keys that no query sees arrive as zeros, so that NaN in them reaches nothing. So do the columns that pad dim.
  template <bool kByKey, class SharedTile>
  __device__ __forceinline__ void copy(const SharedTile& tile, const char* start, uint32_t token_bytes, int dim,
                                       uint32_t place, Span span) const {
    constexpr int kRowLanes = SharedTile::kRowLanes;
    // Read here, since reading it after `&&` would put a branch around each copy of the portable kernels.
    const bool has_left = q_tile_.params.rule.has_left;
    const int chunks = (dim - first_feature_) * kTiling.element_bytes / 16;
    const bool is_full = kTiling.slices * SharedTile::kChunks * 16 == dim * kTiling.element_bytes &&
                         SharedTile::kChunks % kRowLanes == 0;
    const uint32_t offset = SharedTile::offset_of(lane_index() / kRowLanes, lane_index() % kRowLanes);
    const uint32_t own = Kernel::kEvictsFirst ? as_one_register(shared_address(&tile) + offset) : 0;
    const char* const first_key = start + uint64_t{place} * (kTileKeys * token_bytes);
#pragma unroll
    for (int first_row = 0; first_row < kTileKeys; first_row += 32 / kRowLanes) {
      const int row = first_row + lane_index() / kRowLanes;
      const int position = span.begin + row;
      bool real = position < span.end && (!has_left || position >= keys_.first);
      const char* from = first_key + uint64_t{token_bytes} * first_row;
      if constexpr (kByKey) {
        const int slot = __shfl_sync(kWholeWarp, place, row);
        real = slot >= 0;
        from = start + uint64_t{token_bytes} * max(slot, 0);
      }
#pragma unroll
      for (int first_chunk = 0; first_chunk < SharedTile::kChunks; first_chunk += kRowLanes) {
        const int chunk = first_chunk + lane_index() % kRowLanes;
        const uint32_t to = shared_address(&tile.at(offset, first_row, first_chunk));
        const int size_bytes = real && (is_full || chunk < min(chunks, SharedTile::kChunks)) ? 16 : 0;
        if constexpr (Kernel::kEvictsFirst) {
          const uint32_t moved = tile.swizzled(own, first_row, first_chunk) + tile.distance(first_row, first_chunk);
          copy_async_under(evict_first(), moved, from + 16 * first_chunk, size_bytes);
        } else if constexpr (Kernel::kWideFetch) {
          copy_async_fetching_256(to, from + 16 * first_chunk, size_bytes);
        } else {
          copy_async_or_zeros(to, from + 16 * first_chunk, size_bytes);
        }
      }
    }
  }

  const QueryTile& q_tile_;
  const Keys& keys_;
  Share share_;
  int first_feature_;
  const char* k_;
  const char* v_;
  uint32_t pending_;  ///< The lanes whose tiles are real, and have not been loaded.
  uint32_t place_;    ///< Of this lane's tile among all those of the pages.
  Span span_;
};

}  // namespace cubind::attention::paged
