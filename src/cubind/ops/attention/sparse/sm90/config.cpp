#include "cubind/ops/attention/sparse/sm90/config.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/ops/attention/sparse/backends.h"

namespace cubind::attention {
namespace {

constexpr int64_t kKib = 1024;
/// Barriers and the loader's messages.
constexpr int64_t kBookkeepingBytes = 512;

class Chooser {
 public:
  Chooser(const Problem& problem, const ForwardTiling& tiling)
      : call_(problem.call),
        problem_(problem),
        tiling_(tiling),
        dim_(tile_width(problem)),
        block_(problem.block_size == 0 ? 128 : problem.block_size),
        staged_(staged_array(problem)) {}

  [[nodiscard]] Sm90Config choose() const {
    if (dim_ > 128) return {.dim = dim_, .forward = forward(), .keys = wide_keys(), .dq = wide_dq()};
    return {.dim = dim_, .forward = forward(), .keys = keys(), .dq = dq(), .few_keys = few_keys()};
  }

 private:
  [[nodiscard]] int knob(std::string_view name, int otherwise) const {
    return static_cast<int>(call_.knob(name, otherwise));
  }

  void require(bool legal, std::string_view name, std::string_view reason) const {
    if (legal) return;
    throw InvalidArgument(call_.op, ": config sets ", name, " to ", call_.knob(name, 0), ", but ", reason);
  }

  void share_registers(RowConfig& config, std::string_view name, bool queries_fit, int roomy_loader) const {
    config.queries_in_registers = knob(name, queries_fit && !has_many_rules(problem_) ? 1 : 0) != 0;
    config.loader_registers =
        config.warpgroups * config.pipelines() > 2 ? 32 : (config.queries_in_registers ? 40 : roomy_loader);
  }

  [[nodiscard]] int64_t tile_bytes(int64_t rows) const { return rows * dim_ * 2; }

  /// Of the two slots for a function's dense array, if each has so many tiles of 64 queries.
  [[nodiscard]] int64_t staged_bytes(int tiles, int block) const {
    return !staged_ ? 0 : int64_t{2} * tiles * 64 * std::max(block * staged_->item_bytes, 128);
  }

  [[nodiscard]] static int most_stages(const BlockConfig& config, int64_t fixed_bytes, int64_t stage_bytes) {
    const int64_t limit = kHopperSmemBytes / kKib / config.pipelines() * kKib;
    return static_cast<int>((limit - kBookkeepingBytes - fixed_bytes) / stage_bytes);
  }

  /// Takes as many stages as fit, up to `wanted`, unless the knob says how many.
  void fit_stages(BlockConfig& config, std::string_view name, int fewest, int wanted, int64_t fixed_bytes,
                  int64_t stage_bytes) const {
    const int most = most_stages(config, fixed_bytes, stage_bytes);
    config.stages = knob(name, std::min(wanted, most));
    require(config.stages >= fewest && config.stages <= most, name,
            concat("this problem and the other knobs allow ", fewest, " to ", most, ", by their shared memory"));
    config.smem_bytes =
        config.pipelines() * ((fixed_bytes + config.stages * stage_bytes + kBookkeepingBytes + kKib - 1) / kKib * kKib);
  }

  [[nodiscard]] RowConfig forward() const {
    RowConfig config;
    config.warpgroups = tiling_.warpgroups;
    config.chosen_pipelines = tiling_.pipelines;
    config.blocks_per_step = tiling_.step_keys / tiling_.block;
    config.tile_heads = tiling_.heads;
    config.splits = tiling_.splits;
    config.scratch_rows = tiling_.scratch_rows;
    if (dim_ > 256) {
      config.shares_queries = true;
      fit_chunks(config, dim_ / 2, 2, tile_bytes(64) + 32 * kKib);
      return config;
    }
    const int math_warpgroups = tiling_.warpgroups * tiling_.pipelines;
    // The loader gets what the sums of v leave.
    const int64_t v_dim = problem_.v_dim.evaluate({});
    const int roomy_loader = v_dim <= 128 ? 56 : 40;
    share_registers(config, "forward_q_in_registers", math_warpgroups < 3 && dim_ <= 128, roomy_loader);
    require(!config.queries_in_registers || dim_ <= 128, "forward_q_in_registers", "q fits them only up to dim 128");
    config.ping_pong = knob("forward_take_turns", 1) != 0 && config.warpgroups > 1 && tiling_.pipelines == 1;
    // Chains and staged results measured no faster under masks with blocks of 128.
    const bool shortcuts_pay = problem_.block_size != 128;
    // Unless q is in registers, a chain needs a second tile of it, which must not crowd out the keys.
    const bool has_room = dim_ == 64 ? tiling_.pipelines != 3 : dim_ == 128 && tiling_.pipelines == 1;
    config.chains_tasks =
        knob("forward_chain_tasks", (config.queries_in_registers || has_room) && shortcuts_pay ? 1 : 0) != 0;
    require(!config.chains_tasks || dim_ <= 128, "forward_chain_tasks", "shared memory allows that only up to dim 128");
    config.query_stages = config.chains_tasks && !config.queries_in_registers ? 2 : 1;
    const int64_t rows = int64_t{64} * config.warpgroups;
    const bool can_stage = dim_ <= 128 && rows / tiling_.heads % 16 == 0 && !tiling_.is_surely_split;
    config.stages_output =
        can_stage && knob("forward_stage_output", dim_ == 64 && tiling_.pipelines < 3 && shortcuts_pay ? 1 : 0) != 0;
    const int64_t output_bytes = config.stages_output ? 2 * rows * round_up(v_dim, 64).evaluate({}) : 0;
    const int64_t fixed_bytes = config.query_stages * tile_bytes(rows) + output_bytes;
    const int64_t array_bytes = staged_bytes(config.warpgroups * config.blocks_per_step, tiling_.block);
    if (tiling_.heads == 1 && most_stages(config, fixed_bytes + array_bytes, tile_bytes(tiling_.step_keys)) >= 2) {
      config.staged = staged_;
    }
    fit_stages(config, "forward_stages", 2, dim_ == 64 ? 8 : 6, fixed_bytes + (config.staged ? array_bytes : 0),
               tile_bytes(tiling_.step_keys));
    return config;
  }

  /// Whether a head's q, d_out and sums of dq pass through L2 with little use. Atomic sums then cost twice as much if
  /// the listed blocks are scattered, and gain little if they are not.
  [[nodiscard]] bool outgrows_l2() const {
    if (!problem_.has_mask() || problem_.left) return false;
    const Condition is_long = problem_.q_len * (8 * dim_) > 64 * kKib * kKib;
    return (is_long & (problem_.max_count * (16 * block_) <= problem_.kv_len)).surely();
  }

  [[nodiscard]] DqPath dq_path(DqPath fastest) const {
    const auto path = static_cast<DqPath>(knob("backward_dq", problem_.deterministic ? 0 : static_cast<int>(fastest)));
    require(!problem_.deterministic || path == DqPath::kSeparatePass, "backward_dq",
            "that adds in no fixed order, and deterministic=True needs 0");
    return path;
  }

  [[nodiscard]] ColumnConfig keys() const {
    ColumnConfig config;
    config.warpgroups = block_ / 64;
    // A staged array takes the shared memory of the sums of dq or of the second slot for keys, and in float32 of both.
    const int64_t array_bytes = staged_bytes(1, block_);
    const bool takes_both = array_bytes > 32 * kKib;
    const bool takes_sums = takes_both || (staged_ && dim_ == 64 && block_ == 128);
    const bool takes_slot = takes_both || (staged_ && !takes_sums);
    const DqPath atomic = takes_sums ? DqPath::kFromRegisters : DqPath::kThroughSmem;
    const DqPath fastest = (block_ == 64 && dim_ == 128) || outgrows_l2() ? DqPath::kSeparatePass : atomic;
    config.dq_path = dq_path(fastest);
    require(config.dq_path != DqPath::kThroughSmem || block_ == 128 || dim_ == 64, "backward_dq",
            "blocks of 64 at dim 128 leave no shared memory for that; use 0 or 1");
    config.tile_q = dim_ == 64 ? block_ : 64;
    config.split_columns = knob("backward_split_columns", 1) != 0;
    config.loader_registers = 40;
    const bool dq_lags = block_ == 128 && config.dq_path != DqPath::kSeparatePass;
    config.key_slots = 1 + knob("backward_chain_columns", dq_lags && !takes_slot ? 1 : 0);
    require(config.key_slots == 1 || dq_lags, "backward_chain_columns",
            "that needs blocks of 128 and atomic sums of dq");
    int64_t fixed_bytes = 2 * tile_bytes(block_) + (config.key_slots - 1) * 32 * kKib;
    if (config.dq_path != DqPath::kSeparatePass) fixed_bytes += int64_t{2} * config.warpgroups * block_ * config.tile_q;
    if (config.dq_path == DqPath::kThroughSmem) fixed_bytes += 16 * kKib * config.warpgroups;
    const int64_t stage_bytes = 2 * tile_bytes(config.tile_q) + int64_t{8} * config.tile_q;
    // The late slot of the statistics, and the steps' places, outgrow the bookkeeping.
    if (has_functions(call_)) fixed_bytes += 512;
    if (most_stages(config, fixed_bytes + array_bytes, stage_bytes) >= 2) config.staged = staged_;
    fit_stages(config, "backward_stages", 2, 4, fixed_bytes + (config.staged ? array_bytes : 0), stage_bytes);
    return config;
  }

  [[nodiscard]] RowConfig dq() const {
    RowConfig config;
    config.warpgroups = block_ / 64;
    config.blocks_per_step = dim_ == 64 ? 128 / block_ : 1;
    // With a q of 64 features, ptxas 13.0 would put the d_scores in its registers, though the next step needs it.
    const bool queries_fit = block_ == 64 && (min(problem_.dim, problem_.v_dim) > 64).surely();
    share_registers(config, "dq_q_in_registers", queries_fit, 56);
    require(!config.queries_in_registers || queries_fit, "dq_q_in_registers",
            "q and d_out can stay in registers only with blocks of 64 and dims above 64");
    fit_stages(config, "dq_stages", 2, 6, 2 * tile_bytes(block_), tile_bytes(int64_t{config.blocks_per_step} * block_));
    return config;
  }

  [[nodiscard]] std::optional<ShortConfig> few_keys() const {
    const Problem& p = problem_;
    const auto has_at_most = [&](int keys) { return ((p.kv_len > 0) & (p.kv_len <= keys)).surely(); };
    const bool fits = !p.has_mask() && has_at_most(dim_ == 64 ? 256 : 128);
    // A KV head has one pipeline, so it must not have many steps while most of the card is idle.
    const Expr steps = p.heads / p.kv_heads * ceil_div(p.q_len, 64);
    const bool fills_card = ((steps <= 8) | (product(p.batch) * p.kv_heads >= 64)).surely();
    // It stages no array, and only a small one is fast to gather.
    const bool pays = fills_card && (!staged_ || has_at_most(128));
    if (knob("backward_short", fits && pays ? 1 : 0) == 0) return std::nullopt;
    require(fits, "backward_short", "that needs no block mask, and 1 to 128 keys, or to 256 up to dim 64");
    ShortConfig config;
    config.warpgroups = dim_ == 64 && has_at_most(64) ? 1 : 2;
    config.key_tiles = has_at_most(128) ? 1 : 2;
    // As many as leave room for three stages, or for two at dim 128.
    config.key_slots = dim_ > 64 ? 2 : (config.key_tiles == 2 ? 3 : 2 * config.warpgroups);
    config.loader_registers = 40;
    const int64_t own_keys = int64_t{64} * config.key_tiles;
    const int64_t d_scores_bytes = config.warpgroups * own_keys * 128;
    const int64_t handover_bytes = (config.warpgroups - 1) * 2 * tile_bytes(64);
    fit_stages(config, "backward_stages", 2, 4,
               config.key_slots * 2 * tile_bytes(own_keys) + d_scores_bytes + handover_bytes, 3 * tile_bytes(64) + 512);
    return config;
  }

  /// Fills the shared memory of a kernel in wide/ with so many `rings` of chunks. Its `fixed_bytes` include mailboxes
  /// of 16 or 8 KiB.
  static void fit_chunks(BlockConfig& config, int chunk, int rings, int64_t fixed_bytes) {
    // The barriers of each ring, and all the others, are padded to the tiles' alignment.
    const int64_t other_bytes = fixed_bytes + (rings + 1) * kKib;
    const int64_t chunk_bytes = int64_t{128} * chunk;
    config.warpgroups = 2;
    config.loader_registers = 40;
    config.chunk = chunk;
    config.stages = static_cast<int>(std::min<int64_t>(16, (kHopperSmemBytes - other_bytes) / chunk_bytes));
    config.smem_bytes = other_bytes + config.stages * chunk_bytes;
  }

  /// Past dim 256 the rings are so short that only the smallest chunks keep loads in flight.
  [[nodiscard]] int backward_chunk() const {
    if (dim_ > 256) return 64;
    return dim_ == 192 ? 192 : 128;
  }

  [[nodiscard]] ColumnConfig wide_keys() const {
    ColumnConfig config;
    config.tile_q = 64;
    config.split_columns = knob("backward_split_columns", 1) != 0;
    const int64_t key_columns = round_up(problem_.dim, 64).evaluate({});
    const int64_t value_columns = round_up(problem_.v_dim, 64).evaluate({});
    const bool dq_fits =
        key_columns == 192 && value_columns <= 128 && block_ == 128 && !problem_.softcap && !has_functions(call_);
    if (dq_fits) config.dq_path = dq_path(outgrows_l2() ? DqPath::kSeparatePass : DqPath::kThroughSmem);
    if (config.dq_path == DqPath::kSeparatePass) {
      fit_chunks(config, backward_chunk(), 2, 128 * (key_columns + value_columns) + 16 * kKib);
      return config;
    }
    config.warpgroups = 2;
    config.loader_registers = 24;
    config.stages = 2;
    // k and v take 80 KiB, the stages 82 with the barriers, d_scores 32, and the staged squares of dq 32.
    config.smem_bytes = (config.dq_path == DqPath::kThroughSmem ? 226 : 194) * kKib;
    return config;
  }

  [[nodiscard]] RowConfig wide_dq() const {
    RowConfig config;
    config.shares_queries = dim_ > 256 || block_ == 64;
    if (config.shares_queries) {
      fit_chunks(config, backward_chunk(), 2, 2 * tile_bytes(64) + 24 * kKib);
    } else {
      fit_chunks(config, backward_chunk(), 1, 2 * tile_bytes(128));
    }
    return config;
  }

  const Call& call_;
  const Problem& problem_;
  const ForwardTiling& tiling_;
  int dim_;
  int block_;
  std::optional<StagedArray> staged_;
};

}  // namespace

std::vector<Knob> sm90_knobs() {
  return {{"forward_warpgroups", {1, 2, 3, 4}},
          {"forward_pipelines", {1, 2, 3, 4}},
          {"forward_step_keys", {64, 128}},
          {"forward_tile_heads", {1, 2, 4, 8, 16, 32, 64}},
          {"forward_splits", {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128}},
          {"forward_chain_tasks", {0, 1}},
          {"forward_stage_output", {0, 1}},
          {"forward_stages", {2, 3, 4, 5, 6, 7, 8}},
          {"forward_q_in_registers", {0, 1}},
          {"forward_take_turns", {0, 1}},
          {"forward_band", {0, 1}},
          {"backward_dq", {0, 1, 2}},
          {"backward_stages", {2, 3, 4, 5}},
          {"backward_split_columns", {0, 1}},
          {"backward_chain_columns", {0, 1}},
          {"backward_short", {0, 1}},
          {"dq_stages", {2, 3, 4, 5, 6, 7, 8}},
          {"dq_q_in_registers", {0, 1}},
          {"l2_mib", {0, 4, 8, 16, 32, 64}}};
}

Sm90Config make_config(const Problem& problem, const ForwardTiling& tiling) {
  return Chooser(problem, tiling).choose();
}

}  // namespace cubind::attention
