// The loader of the kernels that hold a tile of queries and stream keys: the forward pass, and the separate pass for
// dq. It alone reads the lists. The math warps learn each step from it, so the two cannot disagree on a trip count.
#pragma once

#include "cubind/ops/attention/sparse/sm90/staged.cuh"

namespace cubind::attention {

inline constexpr int kTileQ = Config::tile_rows;
inline constexpr int kBlocksPerStep = Config::blocks_per_step;
inline constexpr int kTileKv = kBlocksPerStep * kBlock;
/// wgmma then reads less shared memory, and the next tile's queries can load early.
inline constexpr bool kQueriesInRegisters = Config::queries_in_registers;
/// With more than one, the next task's queries load while this one's are in use.
inline constexpr int kQueryStages = Config::query_stages;
/// A tile's rows are kTileTokens queries of one head, then those of the next.
inline constexpr int kTileHeads = Config::tile_heads;
inline constexpr int kTileTokens = kTileQ / kTileHeads;
/// How far a thread's second row is from its first.
inline constexpr int kTokensToSecondRow = 8 % kTileTokens;
inline constexpr int kHeadsToSecondRow = 8 / kTileTokens;
static_assert(!kHasMask || kBlock % kTileTokens == 0);
static_assert(kTileTokens % 16 == 0 || (8 % kTileTokens == 0 && !Params::has_segments && !Function::exists));

struct RowTask {
  Status status;
  int batch, head, first_query, shift, split;
  int slot;  ///< Of its queries.
};

/// A block of keys in one word, so that it takes one shuffle.
struct KeyBlock {
  int code;

  static __device__ __forceinline__ int encode(int block, int pad, Coverage covered) {
    return block << 8 | pad << 1 | covered;
  }
  __device__ __forceinline__ int block() const { return code >> 8; }
  __device__ __forceinline__ int pad() const { return code >> 1 & 127; }
  __device__ __forceinline__ bool partial() const { return (code & 1) != 0; }
  /// That of the tile's row 0.
  __device__ __forceinline__ int first_key() const { return block() * kBlock - pad(); }
};

struct alignas(8 * kBlocksPerStep) RowStep {
  KeyBlock blocks[kBlocksPerStep];
  int is_last;
};

/// Threads read the tile only if q is held in registers. Otherwise handing it back needs no fence, which would wait for
/// the stores of the task before.
template <bool kThreadsRead>
struct QueryBuffers {
  using Tile = HeadTile<kTileQ>;
  using Ring = OperandRing<kQueryStages>;
};
template <>
struct QueryBuffers<true> {
  using Tile = device::Tile<Element, kTileQ, kDim>;
  using Ring = device::Ring<kQueryStages>;
};
using QueryTile = QueryBuffers<kQueriesInRegisters>::Tile;

/// Tiles of k and v share one ring. `queries` is q, and then d_out if there are two.
template <int kQueryTiles>
struct RowSmem : StagedTiles<kWarpgroups * kBlocksPerStep> {
  static_assert(kQueryTiles == 1 || kQueryStages == 1);

  QueryTile queries[kQueryStages * kQueryTiles];
  HeadTile<kTileKv> stages[kStages];
  RowStep steps[kStages];
  RowTask tasks[kQueryStages];
  QueryBuffers<kQueriesInRegisters>::Ring resident_ring;
  OperandRing<kStages> ring;
  Ring<kStagedSlots> staged_ring;

  __device__ __forceinline__ void init_barriers() {
    resident_ring.init(kMathThreads);
    ring.init(kMathThreads);
    if (kHasStaged) staged_ring.init(kMathThreads);
  }
};

/// A math warpgroup's side: waits for the next task, and gives its own rows of it. A thread's first row is query
/// `first_query + fragment_row()`. A busy task's queries are for the caller to release.
template <class Smem>
__device__ __forceinline__ RowTask take_task(Smem& smem, int warpgroup, RingPosition<kQueryStages>& at) {
  const uint32_t slot = smem.resident_ring.take(at);
  RowTask task = smem.tasks[kQueryStages == 1 ? 0 : slot];
  task.slot = kQueryStages == 1 ? 0 : slot;
  task.status = static_cast<Status>(uniform(static_cast<int>(task.status)));
  const uint32_t row = warpgroup * kFragmentRows + fragment_row();
  task.first_query += kTileHeads == 1 ? warpgroup * kFragmentRows : row % kTileTokens - fragment_row();
  if (task.status == Status::kEmpty) smem.resident_ring.release(task.slot);
  return task;
}

/// Calls `take(task, is_busy)` with each task, until there is no more.
template <class Smem, class Take>
__device__ __forceinline__ void take_tasks(Smem& smem, int warpgroup, const Take& take) {
  RingPosition<kQueryStages> at;
  while (true) {
    const RowTask task = take_task(smem, warpgroup, at);
    if (task.status == Status::kFinished) return;
    take(task, task.status == Status::kBusy);
    __syncwarp();
  }
}

/// A head's short tile is its first, which a causal mask gives the fewest keys, if whole warpgroups can sit it out.
__device__ __forceinline__ int rows_before_start(const Params& params) {
  if constexpr (!Config::skips_idle_rows) return 0;
  return (ceil_div(params.q_len, kTileQ) * kWarpgroups - ceil_div(params.q_len, kFragmentRows)) * kFragmentRows;
}

/// The entries of one of `splits` items. Shares are whole steps, and differ by one at most.
__device__ __forceinline__ Span share_of(Span entries, uint32_t split, uint32_t splits) {
  if (splits == 1) return entries;
  const uint32_t steps = ceil_div(max(entries.end - entries.begin, 0), kBlocksPerStep);
  const auto start_of = [&](uint32_t share) -> int {
    return entries.begin + (steps / splits * share + min(steps % splits, share)) * kBlocksPerStep;
  };
  return {start_of(split), min(start_of(split + 1), entries.end)};
}

/// In place of a stream of chunks, which the kernels for wide heads have.
template <int kQueryTiles>
struct WholeTiles {
  using Smem = RowSmem<kQueryTiles>;
  static constexpr bool kInChunks = false;

  __device__ __forceinline__ explicit WholeTiles(Smem& /*smem*/) {}
};

/// With kValuesLag, each v is used a step after its k. The ring keeps the order of use.
template <int kQueryTiles, bool kValuesLag = false, class Stream = WholeTiles<kQueryTiles>>
class RowLoader {
 public:
  __device__ __forceinline__ RowLoader(const Params& params, const TensorMaps& maps, typename Stream::Smem& smem)
      : params_(params), maps_(maps), smem_(smem), stream_(smem) {}

  __device__ __forceinline__ void run(const Queue& queue, int splits = 1) {
    // If each pipeline has one task at most, nothing has started the queue.
    const bool is_started = queue.items > pipeline_count();
    for (int ticket = first_ticket();; ticket = next_ticket(queue, pipeline_count())) {
      const int item = (kHasMask && is_started ? task_of<true>(queue, ticket) : task_of<false>(queue, ticket)).item;
      if (item < 0) break;
      load_tile(place_of(params_, queue, {kTileHeads, kTileTokens, splits}, item), splits);
      if (!is_started) break;
    }
    send_task({Status::kFinished});
  }

 private:
  __device__ __forceinline__ void load_tile(const RowPlace& place, uint32_t splits) {
    const int batch = place.batch;
    const int head = place.head;
    const int keys = keys_of(params_, batch);
    const int shift = diagonal_shift(params_, keys);
    const int first_query = place.tile * kTileTokens - rows_before_start(params_);
    const Span queries = {max(first_query, 0), min(first_query + kTileTokens, params_.q_len)};
    const Span reach = keys_in_reach<kTileTokens>(params_, batch, queries, shift, keys);
    if (params_.has_segments) query_side(params_, batch, queries.begin).prefetch_spans(kTileTokens);
    const RowList list = kHasMask ? row_list(params_, batch, head, first_query / kBlock) : RowList{};
    const Span entries = kHasMask ? Span{0, list.count} : Span{reach.begin / kBlock, ceil_div(reach.end, kBlock)};
    const Span share = share_of(entries, place.split, splits);
    Walk walk(share.begin, share.end);
    const auto classify = [&](int entry) {
      // A position bias mostly favours the latest keys, and the softmax is fastest if the largest scores come first.
      if (kHasScoreFunction) entry = share.begin + share.end - 1 - entry;
      const int block = kHasMask ? __ldg(list.blocks + entry) : entry;
      if (!is_block(params_, block)) return -1;
      const Span real = real_keys(params_, batch, keys, block);
      const Coverage covered = with_mask_function(
          params_, coverage<kTileQ, kBlock>(params_, batch, queries, real, shift), batch, head, queries.begin, block);
      return covered == kHidden ? -1 : KeyBlock::encode(block, kBlock - (real.end - real.begin), covered);
    };

    int code = walk.next(classify);
    if (code < 0) return send_task({Status::kEmpty, batch, head, first_query, shift, place.split});
    const int kv_head = head / params_.group;
    RowStep previous;
#pragma unroll 1
    for (bool first = true; code >= 0; first = false) {
      RowStep step;
#pragma unroll
      for (KeyBlock& block : step.blocks) {
        block.code = code >= 0 ? code : KeyBlock::encode(0, kBlock, kPartial);
        code = walk.next(classify);
      }
      step.is_last = code < 0;
      if constexpr (!Stream::kInChunks) send_keys<kKeyWidth>(maps_.k, params_.k, batch, kv_head, step);
      if (first) send_task({Status::kBusy, batch, head, first_query, shift, place.split});
      if constexpr (Stream::kInChunks) {
        stream_.send(params_, maps_, batch, kv_head, step);
      } else if (!kValuesLag || !first) {
        send_keys<kValueWidth>(maps_.v, params_.v, batch, kv_head, kValuesLag ? previous : step);
      }
      send_staged(params_, smem_, staged_at_, batch, head, [&](int tile) {
        return int2{first_query + tile / kBlocksPerStep * kFragmentRows,
                    step.blocks[tile % kBlocksPerStep].first_key()};
      });
      previous = step;
    }
    if constexpr (kValuesLag) send_keys<kValueWidth>(maps_.v, params_.v, batch, kv_head, previous);
  }

  __device__ __forceinline__ void send_task(const RowTask& task) {
    if (elect_one()) {
      smem_.resident_ring.wait_until_free(resident_at_);
      const uint32_t slot = kQueryStages == 1 ? 0 : resident_at_.slot;
      smem_.tasks[slot] = task;
      auto& done = smem_.resident_ring.filled(slot);
      done.arrive_expecting(task.status == Status::kBusy ? kQueryTiles * sizeof(QueryTile) : 0);
      if (task.status == Status::kBusy) {
        load_queries(smem_.queries[slot], maps_.q, done, params_.entry_of(params_.q, task.batch), task.head,
                     task.first_query);
        if constexpr (kQueryTiles == 2) {
          const int entry = params_.entry_of(params_.d_out, task.batch);
          load_queries(smem_.queries[1], maps_.d_out, done, entry, task.head, task.first_query);
        }
      }
    }
    resident_at_.advance();
  }

  template <int kWidth>
  __device__ __forceinline__ void send_keys(const TensorMap& map, const Input<Element>& input, int batch, int kv_head,
                                            const RowStep& step) {
    constexpr int kPanels = (kWidth + kPanelColumns - 1) / kPanelColumns;
    if (elect_one()) {
      smem_.ring.wait_until_free(at_);
      smem_.steps[at_.slot] = step;
      OperandBarrier& done = smem_.ring.filled(at_.slot);
      done.arrive_expecting(kPanels * HeadTile<kTileKv>::kPanelBytes);
#pragma unroll
      for (int part = 0; part < kBlocksPerStep; ++part) {
        load_keys(smem_.stages[at_.slot], part * kBlock, map, done, params_.entry_of(input, batch), kv_head,
                  step.blocks[part].block(), step.blocks[part].pad(), kPanels);
      }
    }
    at_.advance();
  }

  const Params& params_;
  const TensorMaps& maps_;
  typename Stream::Smem& smem_;
  Stream stream_;
  RingPosition<kQueryStages> resident_at_;
  RingPosition<kStages> at_;
  RingPosition<kStagedSlots> staged_at_;
};

/// A warpgroup's rows of q or d_out, as wgmma's first operand.
template <int kWidth>
using QueryOperand = HeldRows<Element, kWidth, kQueriesInRegisters, QueryTile>;

/// Of the calling warp. `task.first_query` is that of its warpgroup, here and below.
__device__ __forceinline__ WarpPlace warp_place(const RowTask& task, int first_key) {
  const int further = kTileHeads == 1 ? 0 : math_warp() * 16 % kTileQ / kTileTokens;
  return {task.batch, task.head + further, task.first_query + warp_row(), first_key};
}

/// For a tile whose first `pad` columns are padding.
template <int kColumns, class Staged = NothingStaged>
__device__ __forceinline__ void hide_keys(const Params& params, const RowTask& task, int first_key, int pad,
                                          float* scores, const Staged& staged = {}) {
  hide_by_function<false, kColumns>(params, warp_place(task, first_key), scores, staged);
  if (!rules_may_hide(params, pad)) return;
  const auto tile = TileOrigin::by_queries(task.first_query, first_key, task.shift);
  const ScoreBits across = across_segments<kColumns>(params, fragment_row(), query_side(params, task.batch, tile.query),
                                                     key_side(params, task.batch, tile.key));
  hide_scores<kColumns, Rule{}.ends_keys()>(scores, fragment_row(), across, [&](int row) {
    const Span visible = params.rule.visible_keys<kColumns>(tile, kTokensToSecondRow == 0 ? fragment_row() : row);
    return Span{max(pad, visible.begin), visible.end};
  });
}

__device__ __forceinline__ void score_and_hide(const Params& params, const RowTask& task, const RowStep& step,
                                               float (&scores)[kTileKv / 2]) {
  params.rule.score(scores);
#pragma unroll
  for (int part = 0; part < kBlocksPerStep; ++part) {
    const KeyBlock block = step.blocks[part];
    if (!block.partial()) continue;
    hide_keys<kBlock>(params, task, block.first_key(), block.pad(), scores + part * kBlock / 2);
  }
}

/// Null past the end.
__device__ __forceinline__ Element* query_row(const Params& params, Element* tensor, const RowStrides& strides,
                                              const RowTask& task, int token) {
  return token < params.q_len ? tensor + strides.offset(task.batch, task.head, token) : nullptr;
}

}  // namespace cubind::attention
