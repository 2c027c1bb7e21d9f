// The loading warpgroup of the kernel for prompts. Its first warp draws the tasks and loads their queries. The other
// three take the tiles of keys and values in turn, so that each may wait for its own copies. A tile whose keys are all
// real goes by TMA, a page at a time. Any other goes by cp.async, a key at a time, and so do all of small pages and of
// fp8.
#pragma once

#include "cubind/device/copy_barrier.cuh"
#include "cubind/device/mma.cuh"
#include "cubind/ops/attention/paged/e4m3.cuh"
#include "cubind/ops/attention/paged/sm90/pieces.cuh"
#include "cubind/ops/attention/shared/sm90/pipeline.cuh"

namespace cubind::attention::paged {

inline constexpr int kTileDim = (Params::dim > Params::v_dim ? Params::dim + 63 : Params::v_dim + 63) / 64 * 64;
inline constexpr bool kValuesLag = kTileDim < 256;
inline constexpr int kQueryStages = Config::query_stages;
/// The keys in a box of TMA, which divides the page size; or 0.
inline constexpr int kBoxKeys = Config::box_keys;
inline constexpr int kLoaders = 3;
/// A task's Piece is read until its results are stored, when the loaders may be four tasks ahead.
inline constexpr int kKeptPieces = 8;
/// The next task is drawn when so many tiles of this one are left to load. Any earlier, and the blocks would end
/// unevenly.
inline constexpr int kLoadsOfLead = 8;
static_assert(kStages >= kLoaders, "a warp could take the wait for one use of a slot for that of the use before");

struct alignas(16) PromptStep {
  int first_key, is_last, is_partial;
  uint32_t holes;
};

struct PromptSmem {
  /// Of a slot, each of the four lanes that share a row has its own.
  struct Steps {
    PromptStep of[kStages][4];

    __device__ __forceinline__ PromptStep operator[](uint32_t slot) const { return of[slot][threadIdx.x % 4]; }
  };
  using QueryTile = device::Tile<Element, kPieceRows, kTileDim>;
  using KeyTile = device::Tile<Element, kStepKeys, kTileDim>;

  QueryTile queries[kQueryStages];
  KeyTile stages[kStages];
  Steps steps;
  Piece pieces[kKeptPieces];
  ThreadRing<kKeptPieces> piece_ring;
  Ring<kQueryStages> resident_ring;
  OperandRing<kStages> ring;

  __device__ __forceinline__ void init_barriers() {
    piece_ring.init(32 * kLoaders);
    resident_ring.init(kMathThreads, 32);
    ring.init(kMathThreads, 32);
  }
};

/// Of the rows that a lane with this `column` among its four has scores for, the one of `bit`. So a ballot over the
/// lanes is that lane's holes.
__device__ __forceinline__ uint32_t row_of(uint32_t column, uint32_t bit) { return bit / 2 * 8 + 2 * column + bit % 2; }

template <class SharedTile>
__device__ __forceinline__ uint4& chunk_of(SharedTile& tile, uint32_t row, uint32_t chunk) {
  return reinterpret_cast<uint4*>(tile.at(chunk / 8, row))[(chunk ^ row) % 8];
}

/// Each of kLanes lanes has the address of row `row_of_lane(lane)`, or null for zeros. Sixteen bytes of fp8 land in the
/// first of the two chunks that they will fill.
template <int kLanes, int kElementBytes, class SharedTile, class RowOfLane>
__device__ __forceinline__ void copy_rows(SharedTile& tile, const void* own, int dim, const RowOfLane& row_of_lane) {
  constexpr int kChunks = kTileDim * kElementBytes / 16;
#pragma unroll 4
  for (int first = 0; first < kLanes; first += 4) {
    const int lane = first + lane_index() / 8;
    const auto* from = reinterpret_cast<const uint4*>(__shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own), lane));
#pragma unroll
    for (int first_chunk = 0; first_chunk < kChunks; first_chunk += 8) {
      const int chunk = first_chunk + lane_index() % 8;
      if (kChunks % 8 != 0 && chunk >= kChunks) continue;
      copy_async_if(from != nullptr && 16 * chunk < dim * kElementBytes,
                    shared_address(&chunk_of(tile, row_of_lane(lane), chunk * 2 / kElementBytes)), from + chunk);
    }
  }
}

__device__ __forceinline__ void widen_in_place(PromptSmem::KeyTile& tile) {
  __syncwarp();
#pragma unroll 2
  for (int at = lane_index(); at < kStepKeys * kTileDim / 16; at += 32) {
    const int row = at % kStepKeys;
    const int chunk = at / kStepKeys * 2;
    const uint4 bytes = chunk_of(tile, row, chunk);
    chunk_of(tile, row, chunk) = widen<Element>(bytes.x, bytes.y);
    chunk_of(tile, row, chunk + 1) = widen<Element>(bytes.z, bytes.w);
  }
}

__device__ __forceinline__ void send_pieces(const Params& params, const Partials& partials, PromptSmem& smem) {
  Pieces pieces(params, partials);
  RingPosition<kKeptPieces> piece_at;
  RingPosition<kQueryStages> at;
#pragma unroll 1
  for (;; piece_at.advance(), at.advance()) {
    const Piece piece = pieces.at(pieces.draw());
    smem.piece_ring.wait_until_free(piece_at);
    if (lane_index() == 0) {
      smem.pieces[piece_at.slot] = piece;
      smem.piece_ring.filled(piece_at.slot).arrive();
    }
    smem.resident_ring.wait_until_free(at);
    if (piece.steps > 0) {
      const QueryTile q_tile = piece.q_tile(params);
#pragma unroll 1
      for (int first = 0; first < kPieceRows; first += 32) {
        const int row = first + lane_index();
        copy_rows<32, 2>(smem.queries[at.slot], row < q_tile.rows ? q_tile.query(row) : nullptr, Params::dim,
                         [&](int lane) { return first + lane; });
      }
      commit_copies();
      wait_for_copies<0>();
    }
    hand_over(smem.resident_ring.filled(at.slot));
    if (piece.steps < 0) return;
    if (piece.steps > 0) wait_for_turn(kLoadersBarrier, 64);
  }
}

class PageLoader {
 public:
  __device__ __forceinline__ PageLoader(const Params& params, const PoolMaps& maps, PromptSmem& smem, int loader)
      : params_(params), maps_(maps), smem_(smem), turn_(loader) {}

  __device__ __forceinline__ void run() {
    if (kBoxKeys != 0 && turn_ < 2) prefetch_map(maps_.of[turn_]);
    RingPosition<kKeptPieces> piece_at;
#pragma unroll 1
    while (true) {
      const uint32_t slot = smem_.piece_ring.take(piece_at);
      const Piece& piece = smem_.pieces[slot];
      const int loads = 2 * uniform(piece.steps);
      if (loads < 0) return;
      const Source source = source_of(piece);
      // In their order of use, which with a lag is k0, k1, v0, k2, v1 and so on.
#pragma unroll 1
      for (int load = 0; load < loads; ++load, at_.advance(), turn_ = (turn_ == 0 ? kLoaders : turn_) - 1) {
        if (turn_ != 0) continue;
        if (load == max(loads - kLoadsOfLead, 0)) pass_turn(kLoadersBarrier, 64);
        const int order = kValuesLag && load > 0 && load < loads - 1 ? (load - 1 ^ 1) + 1 : load;
        send_keys(piece, source, order / 2, order % 2 != 0);
      }
      smem_.piece_ring.release(slot);
    }
  }

 private:
  /// What all the loads of a task need. Found anew for each, it would make the loaders the slowest part.
  struct Source {
    const int* page_table;
    Span real;
    int kv_head;
  };

  __device__ __forceinline__ Source source_of(const Piece& piece) const {
    const QueryTile q_tile = piece.q_tile(params_);
    return {q_tile.of(params_.page_table), piece.real_keys(params_), uniform(q_tile.kv_head())};
  }

  __device__ __forceinline__ void send_keys(const Piece& piece, const Source& source, int step, bool of_values) {
    const Span real = source.real;
    const int first_key = piece.first_key + step * kStepKeys;
    PromptStep message = {first_key, step == piece.steps - 1, piece.is_on_edge(step), 0};
    const int dim = of_values ? Params::v_dim : Params::dim;
    PromptSmem::KeyTile& tile = smem_.stages[at_.slot];
    OperandBarrier& done = smem_.ring.filled(at_.slot);

    if constexpr (kBoxKeys != 0) {
      const bool has_box = lane_index() < kStepKeys / kBoxKeys;
      const int key = first_key + lane_index() * kBoxKeys;
      const bool is_real = has_box && key >= real.begin && key + kBoxKeys <= real.end;
      const uint32_t page = load_if(is_real, source.page_table + params_.page_size.quotient(key), -1);
      if (__all_sync(kWholeWarp, !has_box || page < params_.pages)) {
        smem_.ring.wait_until_free(at_);
        if (lane_index() < 4) smem_.steps.of[at_.slot][lane_index()] = message;
        const int panels = ceil_div(dim, kPanelColumns);
        done.arrive_expecting(panels * PromptSmem::KeyTile::kPanelBytes / 32);  // Each lane expects its share.
        // With uniform values and one lane, a load is a few instructions.
        const int own_place = params_.page_size.remainder(key);
#pragma unroll
        for (int box = 0; box < kStepKeys / kBoxKeys; ++box) {
          const int its_page = __shfl_sync(kWholeWarp, page, box);
          const int place = __shfl_sync(kWholeWarp, own_place, box);
          if (!elect_one()) continue;
#pragma unroll
          for (int panel = 0; panel < PromptSmem::KeyTile::kPanels; ++panel) {
            const OperandAddress to = {shared_address(tile.at(panel, box * kBoxKeys))};
            if (panel < panels)
              load_box({to, done}, maps_.of[of_values], panel * kPanelColumns, place, source.kv_head, its_page);
          }
        }
        __syncwarp();
        return;
      }
    }

    const QueryTile q_tile = piece.q_tile(params_);
    const Pool& pool = of_values ? params_.v : params_.k;
    const char* keys[4];
#pragma unroll
    for (int column = 0; column < 4; ++column) {
      const int row = row_of(column, lane_index());
      keys[column] = key_in(pool, q_tile, row < kStepKeys ? real : Span{}, first_key + row);
    }
    smem_.ring.wait_until_free(at_);
#pragma unroll 1
    for (int column = 0; column < 4; ++column) {
      const uint32_t holes = __ballot_sync(kWholeWarp, lane_index() < kStepKeys / 4 && keys[0] == nullptr);
      message.is_partial |= holes != 0;
      if (lane_index() == column) message.holes = holes;
      copy_rows<kStepKeys / 4, Config::element_bytes>(tile, keys[0], dim,
                                                      [&](int lane) { return row_of(column, lane); });
      keys[0] = keys[1], keys[1] = keys[2], keys[2] = keys[3];
    }
    commit_copies();
    if (lane_index() < 4) smem_.steps.of[at_.slot][lane_index()] = message;
    wait_for_copies<0>();
    if constexpr (Config::element_bytes == 1) widen_in_place(tile);
    hand_over(done);
  }

  const Params& params_;
  const PoolMaps& maps_;
  PromptSmem& smem_;
  int turn_;  ///< The loads before this warp's next.
  RingPosition<kStages> at_;
};

}  // namespace cubind::attention::paged
