// How a warp finds its tiles of keys, and copies them to shared memory.
#pragma once

#include "cubind/device/mma.cuh"
#include "cubind/ops/attention/paged/query_tile.cuh"

namespace cubind::attention::paged {

/// 16 keys or values. Chunk c of row r lies in place c ^ (r % 8), which spreads a column over all the banks.
template <int kDim>
struct Tile {
  static constexpr int kRowBytes = 2 * kDim;

  uint4 chunks[kTileKeys][kDim / 8];

  /// The offset of a lane's own row and chunk.
  static __device__ __forceinline__ uint32_t offset_of(uint32_t row, uint32_t chunk) {
    return row * kRowBytes + (chunk ^ row % 8) * 16;
  }

  /// So many rows and chunks on from `offset`. Neither may share a bit with the lane's own. Written this way, constant
  /// steps fold into the instruction.
  __device__ __forceinline__ const uint4& at(uint32_t offset, int rows, int chunks) const {
    const char* place = reinterpret_cast<const char*>(this) + (offset ^ (chunks ^ rows) % 8 * 16);
    return *reinterpret_cast<const uint4*>(place + (rows * kRowBytes + chunks / 8 * 128));
  }
};

template <int kDim>
struct Stage {
  Tile<kDim> k, v;
};

/// Key tiles `begin`, `begin + stride` and so on of a query tile, up to `limit` or to its last.
struct Share {
  int begin;
  int stride;
  int limit;
};

/// Each lane looks up one tile, so the chain from list to page table to keys is paid for once in 32 tiles. The lookup
/// does not wait for the count or the length: it follows whatever is in range, and they then say what was real.
template <class Kernel>
class Loader {
  static constexpr int kDim = Kernel::kTiling.dim;
  static constexpr int kRowLanes = kDim % 128 == 0 ? 16 : 8;

 public:
  __device__ __forceinline__ Loader(const QueryTile& q_tile, const Keys& keys, Share share)
      : q_tile_(q_tile), keys_(keys), share_(share) {
    const Params& params = q_tile.params;
    const int64_t offset_bytes = lane_index() / kRowLanes * params.token_bytes + lane_index() % kRowLanes * 16 +
                                 params.groups_per_kv_head.quotient(q_tile.group) * params.kv_head_bytes;
    k_ = reinterpret_cast<const char*>(q_tile.of(params.k_pages)) + offset_bytes;
    v_ = reinterpret_cast<const char*>(q_tile.of(params.v_pages)) + offset_bytes;
    look_up();
  }

  /// Starts to copy the next tile that has real keys, and gives their positions. An `end` of 0 means there is none.
  __device__ __forceinline__ Span load_next(Stage<kDim>& stage) {
    while (pending_ == 0) {
      if (share_.begin >= min(share_.limit, keys_.tiles)) return {0, 0};
      look_up();
    }
    const int lane = __ffs(pending_) - 1;
    pending_ &= pending_ - 1;
    const Span span = {__shfl_sync(kWholeWarp, span_.begin, lane), __shfl_sync(kWholeWarp, span_.end, lane)};
    const uint64_t offset = uint64_t{__shfl_sync(kWholeWarp, place_, lane)} * (kTileKeys * q_tile_.params.token_bytes);
    copy(stage.k, k_ + offset, span);
    copy(stage.v, v_ + offset, span);
    return span;
  }

 private:
  __device__ __forceinline__ void look_up() {
    const Params& params = q_tile_.params;
    const int tile = share_.begin + lane_index() * share_.stride;
    share_.begin += 32 * share_.stride;
    bool exists = tile < share_.limit;
    uint32_t logical = keys_.first / kTileKeys + tile;
    int end = keys_.length;
    int block_end = end;
    uint32_t block = 0;
    if (params.has_mask) {
      block = load_if(exists, q_tile_.list() + (tile >> params.block_shift), -1);
      exists = block < params.kv_blocks;
      logical = (block << params.block_shift) + (tile & ((1 << params.block_shift) - 1));
    }
    const uint32_t slot = params.page_tiles.quotient(logical);
    const uint32_t page = load_if(exists && slot < params.max_pages, q_tile_.of(params.page_table) + slot, -1);
    if (params.has_mask) {
      const int size = kTileKeys << params.block_shift;
      const bool padded = exists && params.kv_block_sizes.data != nullptr;
      block_end = block * size + clamp(load_if(padded, q_tile_.of(params.kv_block_sizes) + block, size), 0, size);
    }
    place_ = page * params.page_stride - slot * params.page_tiles.value + logical;
    const uint32_t position = logical * kTileKeys;
    span_ = {static_cast<int>(position), min(min(end, block_end), static_cast<int>(position + kTileKeys))};
    pending_ = __ballot_sync(
        kWholeWarp, (page < params.pages) & (tile < keys_.tiles) & (max(span_.begin, keys_.first) < span_.end));
  }

  /// Keys that no query sees arrive as zeros, so that NaN in them reaches nothing. So do the columns that pad dim.
  __device__ __forceinline__ void copy(Tile<kDim>& tile, const char* from, Span span) const {
    const Params& params = q_tile_.params;
    // Read here, since reading them after `&&` would put a branch around each copy of the portable kernels.
    const bool has_left = params.rule.has_left;
    const int dim = params.dim;
    const uint32_t offset = Tile<kDim>::offset_of(lane_index() / kRowLanes, lane_index() % kRowLanes);
#pragma unroll
    for (int first_row = 0; first_row < kTileKeys; first_row += 32 / kRowLanes) {
      const int row = first_row + lane_index() / kRowLanes;
      const int position = span.begin + row;
      const bool real = position < span.end && (!has_left || position >= keys_.first);
#pragma unroll
      for (int first_chunk = 0; first_chunk < kDim / 8; first_chunk += kRowLanes) {
        const int chunk = first_chunk + lane_index() % kRowLanes;
        const uint32_t to = shared_address(&tile.at(offset, first_row, first_chunk));
        const char* source = from + uint64_t{params.token_bytes} * first_row + 16 * first_chunk;
        const int size_bytes = real && (dim == kDim || 8 * chunk < dim) ? 16 : 0;
        if constexpr (Kernel::kWideFetch) {
          copy_async_fetching_256(to, source, size_bytes);
        } else {
          copy_async_or_zeros(to, source, size_bytes);
        }
      }
    }
  }

  const QueryTile& q_tile_;
  const Keys& keys_;
  Share share_;
  const char* k_;
  const char* v_;
  uint32_t pending_;  ///< The lanes whose tiles are real, and have not been loaded.
  uint32_t place_;    ///< Of this lane's tile among all those of the pages.
  Span span_;
};

}  // namespace cubind::attention::paged
