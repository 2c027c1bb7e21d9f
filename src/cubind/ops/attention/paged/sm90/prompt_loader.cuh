// Loads a prompt's queries and pages into wgmma's tiles. The four warps take the tiles in turn, so that each may wait
// for its own copies. A tile whose keys are all real goes by TMA, a page at a time. Any other goes by cp.async, a key
// at a time, and so do all of small pages and of fp8.
#pragma once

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
inline constexpr int kLoaders = 4;
/// A task's Piece is read until its results are stored, when the loaders may be two tasks ahead.
inline constexpr int kKeptPieces = 4;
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
  uint32_t tickets[2];
  Ring<kQueryStages> resident_ring;
  OperandRing<kStages> ring;

  __device__ __forceinline__ void init_barriers() {
    resident_ring.init(kMathThreads);
    ring.init(kMathThreads);
  }
};

class PromptLoader {
 public:
  __device__ __forceinline__ PromptLoader(const Params& params, const PoolMaps& maps, PromptSmem& smem)
      : params_(params), maps_(maps), smem_(smem), turn_(uniform(threadIdx.x / 32)) {}

  __device__ __forceinline__ void run(const Partials& partials) {
    Pieces pieces(params_, partials, smem_.tickets);
#pragma unroll 1
    for (uint32_t count = 0;; ++count) {
      const Piece piece = pieces.next();
      if (takes_turn()) send_queries(piece, count % kKeptPieces);
      resident_at_.advance();
      if (piece.steps < 0) return;
      // In their order of use, which with a lag is k0, k1, v0, k2, v1 and so on.
#pragma unroll 1
      for (int load = 0; load < 2 * piece.steps; ++load, at_.advance()) {
        if (!takes_turn()) continue;
        const int order = kValuesLag && load > 0 && load < 2 * piece.steps - 1 ? (load - 1 ^ 1) + 1 : load;
        send_keys(piece, order / 2, order % 2 != 0);
      }
    }
  }

 private:
  __device__ __forceinline__ bool takes_turn() { return turn_-- % kLoaders == 0; }

  __device__ __forceinline__ void send_queries(const Piece& piece, int kept) {
    smem_.resident_ring.wait_until_free(resident_at_);
    if (lane_index() == 0) smem_.pieces[kept] = piece;
    if (piece.steps > 0) {
      const QueryTile q_tile = piece.q_tile(params_);
#pragma unroll 1
      for (int column = 0; column < 4; ++column) {
        const int row = row_of(column, lane_index());
        const void* from = row < q_tile.rows ? q_tile.query(row) : nullptr;
        copy_rows<kPieceRows, 2>(smem_.queries[resident_at_.slot], column, from, Params::dim);
      }
      commit_copies();
      wait_for_copies<0>();
    }
    hand_over(smem_.resident_ring.filled(resident_at_.slot));
  }

  __device__ __forceinline__ void send_keys(const Piece& piece, int step, bool of_values) {
    const QueryTile q_tile = piece.q_tile(params_);
    const Span real = piece.real_keys(params_);
    const int first_key = piece.first_key + step * kStepKeys;
    PromptStep message = {first_key, step == piece.steps - 1, piece.is_on_edge(step), 0};
    const int dim = of_values ? Params::v_dim : Params::dim;
    PromptSmem::KeyTile& tile = smem_.stages[at_.slot];
    OperandBarrier& done = smem_.ring.filled(at_.slot);

    if constexpr (kBoxKeys != 0) {
      const bool has_box = lane_index() < kStepKeys / kBoxKeys;
      const int key = first_key + lane_index() * kBoxKeys;
      const bool is_real = has_box && key >= real.begin && key + kBoxKeys <= real.end;
      const uint32_t page = load_if(is_real, q_tile.of(params_.page_table) + params_.page_size.quotient(key), -1);
      if (__all_sync(kWholeWarp, !has_box || page < params_.pages)) {
        const int panels = ceil_div(dim, kPanelColumns);
        smem_.ring.wait_until_free(at_);
        if (lane_index() < 4) smem_.steps.of[at_.slot][lane_index()] = message;
        __syncwarp();
        if (lane_index() == 0) done.arrive_expecting(panels * PromptSmem::KeyTile::kPanelBytes);
        __syncwarp();
#pragma unroll
        for (int panel = 0; panel < PromptSmem::KeyTile::kPanels; ++panel) {
          if (!has_box || panel >= panels) continue;
          const OperandAddress to = {shared_address(tile.at(panel, lane_index() * kBoxKeys))};
          load_box({to, done}, maps_.of[of_values], panel * kPanelColumns, params_.page_size.remainder(key),
                   q_tile.kv_head(), page);
        }
        __syncwarp();
        return;
      }
    }

    const Pool& pool = of_values ? params_.v : params_.k;
    bool has_holes = false;
#pragma unroll 1
    for (int column = 0; column < 4; ++column) {
      const int row = row_of(column, lane_index());
      const char* from = key_in(pool, q_tile, row < kStepKeys ? real : Span{}, first_key + row);
      const uint32_t holes = __ballot_sync(kWholeWarp, row < kStepKeys && from == nullptr);
      has_holes |= holes != 0;
      if (lane_index() == column) message.holes = holes;
      if (column == 0) smem_.ring.wait_until_free(at_);
      copy_rows<kStepKeys, Config::element_bytes>(tile, column, from, dim);
    }
    commit_copies();
    message.is_partial |= has_holes;
    if (lane_index() < 4) smem_.steps.of[at_.slot][lane_index()] = message;
    wait_for_copies<0>();
    if constexpr (Config::element_bytes == 1) widen_in_place(tile);
    hand_over(done);
  }

  /// Of the rows that a lane with this `column` among its four has scores for, the one of `bit`. So a ballot over the
  /// lanes is that lane's holes.
  static __device__ __forceinline__ uint32_t row_of(uint32_t column, uint32_t bit) {
    return bit / 2 * 8 + 2 * column + bit % 2;
  }

  template <class SharedTile>
  static __device__ __forceinline__ uint4& chunk_of(SharedTile& tile, uint32_t row, uint32_t chunk) {
    return reinterpret_cast<uint4*>(tile.at(chunk / 8, row))[(chunk ^ row) % 8];
  }

  /// Each lane has the address of row_of(column, lane), or null for zeros. Sixteen bytes of fp8 land in the first of the
  /// two chunks that they will fill.
  template <int kRows, int kElementBytes, class SharedTile>
  static __device__ __forceinline__ void copy_rows(SharedTile& tile, int column, const void* own, int dim) {
    constexpr int kChunks = kTileDim * kElementBytes / 16;
#pragma unroll 4
    for (int first = 0; first < kRows / 4; first += 4) {
      const int lane = first + lane_index() / 8;
      const auto* from = reinterpret_cast<const uint4*>(__shfl_sync(kWholeWarp, reinterpret_cast<uint64_t>(own), lane));
#pragma unroll
      for (int first_chunk = 0; first_chunk < kChunks; first_chunk += 8) {
        const int chunk = first_chunk + lane_index() % 8;
        if (kChunks % 8 != 0 && chunk >= kChunks) continue;
        copy_async_if(from != nullptr && 16 * chunk < dim * kElementBytes,
                      shared_address(&chunk_of(tile, row_of(column, lane), chunk * 2 / kElementBytes)), from + chunk);
      }
    }
  }

  static __device__ __forceinline__ void widen_in_place(PromptSmem::KeyTile& tile) {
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

  /// What the warp has written goes to wgmma.
  static __device__ __forceinline__ void hand_over(detail::Mbarrier& filled) {
    ProxyFence();
    __syncwarp();
    if (lane_index() == 0) detail::arrive(filled);
    __syncwarp();
  }

  const Params& params_;
  const PoolMaps& maps_;
  PromptSmem& smem_;
  uint32_t turn_;
  RingPosition<kQueryStages> resident_at_;
  RingPosition<kStages> at_;
};

}  // namespace cubind::attention::paged
