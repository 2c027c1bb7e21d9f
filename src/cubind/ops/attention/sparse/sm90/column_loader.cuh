// The loader of the backward kernel that holds a block of keys and streams the queries that see it.
#pragma once

#include "cubind/device/garbage.cuh"
#include "cubind/ops/attention/sparse/sm90/key_tile.cuh"
#include "cubind/ops/attention/sparse/sm90/staged.cuh"

namespace cubind::attention {

inline constexpr int kTileQ = Config::tile_q;
inline constexpr int kStepsPerBlock = kBlock / kTileQ;

/// A step takes its queries in parts of this many, and finds dq once it has them all.
inline constexpr int kPartQ = 64;
inline constexpr int kParts = kTileQ / kPartQ;
/// Threads read lse and delta, so TMA may overwrite them only after a fence. At dim 64 a fence of its own would cost a
/// tenth of the speed, so the one early in each step serves. That follows the reads of part 0. Those of part 1 come
/// later, and have a ring with one more slot: it is not overwritten until the next step has been released too.
inline constexpr bool kFencesEarly = kDim == 64;
inline constexpr int kLateSlots = kParts == 2 ? kStages + 1 : 0;

inline constexpr auto kDqPath = static_cast<DqPath>(Config::dq_path);
/// dq needs the d_scores of both warpgroups. Taken from the step before, they leave the two free to fall out of step,
/// so that one multiplies while the other does its arithmetic.
inline constexpr bool kDqLags = kWarpgroups == 2 && kDqPath != DqPath::kSeparatePass;
inline constexpr int kScoreBuffers = kDqLags ? 2 : 1;

/// With room for two columns' keys, a column's last dq lags into the first step of the next, and the warpgroups stay
/// out of step. At dim 128 the values have one slot all the same, and so a ring of their own.
inline constexpr int kKeySlots = Config::key_slots;
inline constexpr bool kChainsColumns = kKeySlots == 2;
inline constexpr bool kValuesApart = kChainsColumns && kDim == 128;
inline constexpr int kValueSlots = kValuesApart ? 1 : kKeySlots;
static_assert(kDqLags || !kChainsColumns);

struct ColumnTask : KeyBlockPlace {
  Status status;
  int slot;  ///< As in Task.
  int pass;
};

/// What a function needs to know of a step besides its first query. `first_key` is that of the block's row 0.
template <bool kExists = Function::exists>
struct StepOrigin {
  int batch, head, first_key;
};
template <>
struct StepOrigin<false> {
  StepOrigin() = default;
  __device__ __forceinline__ StepOrigin(int, int, int) {}
  static constexpr int batch = 0, head = 0, first_key = 0;
};

struct alignas(16) ColumnStep : StepOrigin<> {
  int row_tile;  ///< RowStatistics::offset of the first query, in units of 64.
  int first_query, is_partial, is_last;

  /// Of the calling warp, whose warpgroup starts at `first_row` of the block.
  __device__ __forceinline__ WarpPlace warp_place(int first_row, int part = 0) const {
    return {batch, head, first_query + part * kPartQ, first_key + first_row + warp_row()};
  }
};

/// What dq needs of shared memory on each path.
template <DqPath>
struct DqBuffers {
  __device__ __forceinline__ void allow_first_read() {}
};
template <>
struct DqBuffers<DqPath::kFromRegisters> {
  Tile<Element, kBlock, kTileQ> d_scores[kScoreBuffers];

  /// When dq lags, the first step multiplies a buffer that no step has written.
  __device__ __forceinline__ void allow_first_read() {
    if constexpr (kDqLags) allow_garbage<sizeof(d_scores[0])>(&d_scores[kScoreBuffers - 1]);
  }
};
template <>
struct DqBuffers<DqPath::kThroughSmem> : DqBuffers<DqPath::kFromRegisters> {
  float4 dq[kMathWarps][8][32];
};

/// Past dim 128, a ColumnSmem serves only a v of at most 128.
template <int kRows>
using ValueTile = OperandTile<Element, kRows, (kDim < 128 ? kDim : 128)>;

struct ColumnSmem : StagedTiles<1>, DqBuffers<kDqPath> {
  HeadTile<kKeySlots * kBlock> k;
  ValueTile<kValueSlots * kBlock> v;
  HeadTile<kTileQ> q[kStages];
  ValueTile<kTileQ> d_out[kStages];
  alignas(16) float lse[kStages + kLateSlots][kPartQ];
  alignas(16) float minus_delta[kStages + kLateSlots][kPartQ];
  ColumnStep steps[kStages];
  ColumnTask task, second_task;
  OperandRing<kKeySlots> resident_ring;
  OperandRing<1> value_ring;
  Ring<kStages> ring;
  /// A phase ends once both warpgroups have written one buffer of d_scores, and are done with the other.
  Barrier handover;
  Ring<kStagedSlots> staged_ring;

  __device__ __forceinline__ ColumnTask& task_in(uint32_t slot) { return slot == 0 ? task : second_task; }

  __device__ __forceinline__ void init_barriers() {
    allow_first_read();
    value_ring.init(kMathThreads);
    resident_ring.init(kMathThreads);
    ring.init(kMathThreads);
    handover.init(kMathThreads);
    if (kHasStaged) staged_ring.init(kMathThreads);
  }
};

/// Sends whole tiles of q and d_out, and their statistics.
class QueryStream {
 public:
  using Smem = ColumnSmem;
  /// A column is walked kPassesPerKey times for each kKeys of its block.
  static constexpr int kKeys = kBlock;
  static constexpr int kPassesPerKey = 1;

  __device__ __forceinline__ QueryStream(const Params& params, const TensorMaps& maps, const RowStatistics& statistics,
                                         Smem& smem)
      : params_(params), maps_(maps), statistics_(statistics), smem_(smem) {}

  __device__ __forceinline__ void send_queries(int batch, int head, const ColumnStep& step, int /*pass*/) {
    if (elect_one()) {
      const uint32_t slot = at_.slot;
      smem_.ring.wait_until_free(at_);
      smem_.steps[slot] = step;
      Barrier& done = smem_.ring.filled(slot);
      done.arrive_expecting(sizeof(smem_.q[0]) + sizeof(smem_.d_out[0]) + 2 * kParts * sizeof(smem_.lse[0]));
      load_queries(smem_.q[slot], maps_.q, done, params_.entry_of(params_.q, batch), head, step.first_query);
      load_queries(smem_.d_out[slot], maps_.d_out, done, params_.entry_of(params_.d_out, batch), head,
                   step.first_query);
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        const int64_t row = int64_t{step.row_tile} * kFragmentRows + part * kPartQ;
        const uint32_t to = part == 0 ? slot : kStages + late_at_.slot;
        load_bytes({smem_.lse[to], done}, statistics_.lse + row, sizeof(smem_.lse[0]));
        load_bytes({smem_.minus_delta[to], done}, statistics_.minus_delta + row, sizeof(smem_.minus_delta[0]));
      }
    }
    at_.advance();
    late_at_.advance();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      send_staged(params_, smem_, staged_at_, batch, head,
                  [&](int) { return int2{step.first_query + part * kPartQ, step.first_key}; });
    }
  }

 private:
  const Params& params_;
  const TensorMaps& maps_;
  const RowStatistics& statistics_;
  Smem& smem_;
  RingPosition<kStages> at_;
  RingPosition<kLateSlots> late_at_;
  RingPosition<kStagedSlots> staged_at_;
};

template <class Stream>
class ColumnLoader {
 public:
  __device__ __forceinline__ ColumnLoader(const Params& params, const TensorMaps& maps, const RowStatistics& statistics,
                                          typename Stream::Smem& smem)
      : params_(params), maps_(maps), statistics_(statistics), smem_(smem), stream_(params, maps, statistics, smem) {}

  __device__ __forceinline__ void run(const Queue& queue, const Columns& columns) {
    for (int ticket = first_ticket();; ticket = next_ticket(queue, pipeline_count())) {
      const Task task = queue.tasks == nullptr ? task_of<false>(queue, ticket) : task_of<true>(queue, ticket);
      if (task.item < 0) break;
#pragma unroll 1
      for (int pass = 0; pass < kBlock / Stream::kKeys * Stream::kPassesPerKey; ++pass)
        load_column(queue, columns, task, pass);
    }
    send_task({{}, Status::kFinished});
  }

 private:
  /// A stream that needs several passes cannot hold a whole step.
  static constexpr bool kQueriesLead = Stream::kPassesPerKey == 1;

  static __device__ __forceinline__ int first_row_of(int pass) { return pass / Stream::kPassesPerKey * Stream::kKeys; }

  __device__ __forceinline__ void load_column(const Queue& queue, const Columns& columns, const Task& task, int pass) {
    const auto [batch, kv_head, block] = place_of(queue, task.item, params_.kv_heads, params_.kv_blocks);
    const int keys = keys_of(params_, batch);
    const int shift = diagonal_shift(params_, keys);
    const Span real = real_keys(params_, batch, keys, block);
    const ColumnList list = column_list(params_, columns, batch, kv_head, block, real, shift);
    if (params_.has_segments) key_side(params_, batch, real.begin).prefetch_spans(kBlock);
    const uint32_t length = list.entries.end - list.entries.begin;
    // Padding starts the block's tile, of which this pass holds some rows.
    const int first_key = real.end - kBlock + first_row_of(pass);
    const Span held =
        Stream::kKeys == kBlock ? real : Span{max(real.begin, first_key), max(real.begin, first_key + Stream::kKeys)};
    const uint32_t q_tiles = ceil_div(params_.q_len, kBlock) * kStepsPerBlock;
    Walk walk(task.begin * kStepsPerBlock, (task.slot < 0 ? length * columns.repeats : task.end) * kStepsPerBlock);
    // A code is a tile of queries, counted through the heads of the group, and its coverage.
    const auto classify = [&, batch = batch, kv_head = kv_head, block = block](uint32_t step) {
      const uint32_t repeat = step / kStepsPerBlock / length;
      const int entry = list.entries.begin + step / kStepsPerBlock - repeat * length;
      const uint32_t tile = (kHasMask ? __ldg(list.rows + entry) : entry) * kStepsPerBlock + step % kStepsPerBlock;
      const int first = tile % q_tiles * kTileQ;
      const Coverage by_rules = coverage<kTileQ, kBlock>(params_, batch, {first, min(first + kTileQ, params_.q_len)},
                                                         held, shift, Stream::kKeys);
      const int head = kv_head * params_.group + repeat + tile / q_tiles;
      const Coverage covered = with_mask_function(params_, by_rules, batch, head, first, block);
      return covered == kHidden ? -1 : static_cast<int>((repeat * q_tiles + tile) << 1) | covered;
    };

    const auto send_step = [&, batch = batch, kv_head = kv_head](int code, bool is_last) {
      const uint32_t tile = code >> 1;
      const int head = kv_head * params_.group + tile / q_tiles;
      const int first = tile % q_tiles * kTileQ;
      const auto row_tile = static_cast<int>(statistics_.offset(params_, batch, head, first) / kFragmentRows);
      stream_.send_queries(batch, head, {{batch, head, real.end - kBlock}, row_tile, first, code & 1, is_last}, pass);
    };

    const int first_code = walk.next(classify);
    int code = walk.next(classify);
    const bool is_busy = first_code >= 0;
    const ColumnTask column = {{batch, kv_head, block, kBlock - (real.end - real.begin), shift},
                               is_busy ? Status::kBusy : Status::kEmpty,
                               task.slot,
                               pass};
    // What has one slot waits for the column before to end. Meanwhile it comes into L2, and the first queries go ahead.
    if (is_busy && kQueriesLead && kValueSlots == 1) prefetch(column);
    if (kChainsColumns || !kQueriesLead) send_task(column);
    if (is_busy) send_step(first_code, code < 0);
    if (!kChainsColumns && kQueriesLead) send_task(column);
    send_values(column);
#pragma unroll 1
    while (code >= 0) {
      const int current = code;
      code = walk.next(classify);
      send_step(current, code < 0);
    }
  }

  __device__ __forceinline__ void prefetch(const ColumnTask& task) const {
    if (!elect_one()) return;
#pragma unroll
    for (int column = 0; column < kDim; column += kPanelColumns) {
      if (!kChainsColumns)
        prefetch_box(maps_.k, column, first_row_of(task.pass) - task.pad, task.block, task.kv_head,
                     params_.entry_of(params_.k, task.batch));
      prefetch_box(maps_.v, column, first_row_of(task.pass) - task.pad, task.block, task.kv_head,
                   params_.entry_of(params_.v, task.batch));
    }
  }

  __device__ __forceinline__ void send_task(const ColumnTask& task) {
    if (elect_one()) {
      const uint32_t slot = tasks_sent_ % kKeySlots;
      smem_.resident_ring.wait_until_free({slot, tasks_sent_ / kKeySlots % 2});
      if constexpr (kChainsColumns) {
        smem_.task_in(slot) = task;
      } else {
        smem_.task = task;
      }
      OperandBarrier& done = smem_.resident_ring.filled(slot);
      const int bytes = (sizeof(smem_.k) + (kValuesApart ? 0 : sizeof(smem_.v))) / kKeySlots;
      done.arrive_expecting(task.status == Status::kBusy ? bytes : 0);
      if (task.status == Status::kBusy) {
        load(smem_.k, slot, maps_.k, params_.k, done, task);
        if (!kValuesApart) load(smem_.v, slot, maps_.v, params_.v, done, task);
      }
    }
    ++tasks_sent_;
  }

  /// Follows each send_task.
  __device__ __forceinline__ void send_values(const ColumnTask& task) {
    if constexpr (kValuesApart) {
      if (!elect_one()) return;
      smem_.value_ring.wait_until_free({0, (tasks_sent_ - 1) % 2});
      OperandBarrier& done = smem_.value_ring.filled(0);
      done.arrive_expecting(task.status == Status::kBusy ? sizeof(smem_.v) : 0);
      if (task.status == Status::kBusy) load(smem_.v, 0, maps_.v, params_.v, done, task);
    }
  }

  template <class SharedTile>
  __device__ __forceinline__ void load(SharedTile& tile, int slot, const TensorMap& map, const Input<Element>& input,
                                       OperandBarrier& done, const ColumnTask& task) const {
    load_keys(tile, slot * kBlock, map, done, params_.entry_of(input, task.batch), task.kv_head, task.block,
              task.pad - first_row_of(task.pass));
  }

  const Params& params_;
  const TensorMaps& maps_;
  const RowStatistics& statistics_;
  typename Stream::Smem& smem_;
  uint32_t tasks_sent_ = 0;  ///< A RingPosition would take one more register.
  Stream stream_;
};

}  // namespace cubind::attention
