// The steps of the tuned Plans, and their kernels' constants, tensor maps and queues.
#include "cubind/base/text.h"
#include "cubind/jit/tuned_launches.h"
#include "cubind/ops/attention/sparse/backends.h"
#include "cubind/ops/attention/sparse/planner.h"
#include "cubind/ops/attention/sparse/sm90/band.h"
#include "cubind/ops/attention/sparse/sm90/config.h"

namespace cubind::attention {
namespace {

constexpr int64_t kL2Bytes = 50 << 20;

class Sm90Planner final : public Planner {
 public:
  /// The backward pass has blocks of its own, but checks the forward pass's knobs too.
  Sm90Planner(const Call& call, Arch arch, Plan& plan, const ForwardTiling& tiling, int dense_block)
      : Planner(call, plan, dense_block), arch_(arch), config_(make_config(problem(), tiling)) {
    find_spans();
  }

  void add_forward() {
    if (const std::optional<BandConfig> band = band_config(problem())) return add_band(*band);
    const Problem& p = problem();
    prepare_staged(config_.forward);
    const Expr& splits = config_.forward.splits;
    const bool may_split = !splits.is(1);
    const Expr split_rows = batch() * p.heads * p.q_len * (splits > 1).value();
    Fields<SplitResults> results;
    results.set(results->splits, splits);
    if (may_split) {
      const Expr& rows = config_.forward.scratch_rows;
      results.set(results->sums, add_vector_scratch("split_sums", {rows, p.v_dim}, DType::kFloat32))
          .set(results->weights, add_vector_scratch("split_weights", {rows, 2}, DType::kFloat32));
    } else {
      results.clear(results->sums).clear(results->weights);
    }
    const size_t first = pending_.size();
    launch_on_rows(
        "forward", "forward", config_.forward,
        {plan().buffer("out"), plan().buffer("lse"), results, tensor_map("out", p.heads, p.q_len, 16, false)});
    if (may_split) {
      launch("sm90/merge_splits", "merge_splits<>", ceil_div(split_rows * (p.v_dim / 4) * kMergeLanes, kMergeThreads),
             kMergeThreads, {params(), results, plan().buffer("out"), plan().buffer("lse")});
    }
    for (TunedLaunch& step : std::span(pending_).subspan(first)) step.launch.programmatic = true;
    finish();
  }

  void add_backward() {
    if (config_.few_keys) return add_short_backward(*config_.few_keys);
    const bool separate_dq = config_.keys.dq_path == DqPath::kSeparatePass;
    const Argument statistics = add_statistics();
    const Argument dq_sums = separate_dq ? nullptr : add_dq_sums(config_.dim);
    std::vector<Argument> join_args;
    if (problem().kv_len.is(0)) {
      prepare_rows(statistics, dq_sums);
    } else {
      join_args = add_key_gradients(statistics, dq_sums);
    }
    sum_d_sinks(statistics);
    if (separate_dq) {
      launch_on_rows("dq", "backward_queries", config_.dq, {statistics, plan().buffer("dq")});
    } else {
      launch("sm90/rowwise", "round_dq", row_tiles(), 2 * config_.dim,
             {params(), statistics, dq_sums, plan().buffer("dq")});
    }
    if (!join_args.empty()) {
      launch("sm90/join", "join_pieces", 2 * Expr::sm_count(), 256, std::move(join_args));
      pending_.back().launch.programmatic = !separate_dq;
    }
    finish();
  }

 private:
  /// What sets a queue going.
  enum class Start : uint8_t { kSchedule, kCounter };

  struct PlannedQueue {
    Argument argument;
    Expr most_tasks;
  };

  void add_band(const BandConfig& band) {
    const Problem& p = problem();
    Fields<TensorMaps> maps;
    maps.set(maps->q, tensor_map("q", p.heads, p.q_len, band.step_tokens(), false, band.step_heads))
        .set(maps->k, tensor_map("k", p.kv_heads, p.kv_len, band.box_keys(), false))
        .set(maps->v, tensor_map("v", p.kv_heads, p.kv_len, band.box_keys(), false))
        .clear(maps->d_out);
    const Expr tasks = batch() * (p.heads / band.heads) * ceil_div(p.q_len, band.tokens);
    launch("sm90/band", "forward_band", min(tasks, Expr::sm_count()), band.threads(),
           {maps, tensor_map("out", p.heads, p.q_len, 16, false), params(), plan().buffer("lse")});
    configure_last(band, band.constants());
    finish();
  }

  void prepare_rows(const Argument& statistics, const Argument& dq_sums) {
    launch("sm90/rowwise", "prepare_rows", row_tiles(), 256, {params(), statistics, dq_sums});
  }

  void add_short_backward(const ShortConfig& config) {
    const Problem& p = problem();
    Fields<ShortGradients> gradients;
    gradients.set(gradients->dq, plan().buffer("dq"))
        .set(gradients->dk, plan().buffer("dk"))
        .set(gradients->dv, plan().buffer("dv"));
    launch("sm90/short", "backward_short", min(ceil_div(batch() * p.kv_heads, config.pipelines()), Expr::sm_count()),
           config.threads(),
           {tensor_maps(64, 64), tensor_map("out", p.heads, p.q_len, 64, false), main_params(), gradients});
    configure_last(config, Constants("Config").set("key_tiles", config.key_tiles).set("key_slots", config.key_slots));
    pending_.back().definitions =
        function().source({.has_aligned_keys = has_aligned_keys(64), .has_slow_shuffles = true});
    if (plan().find("d_sinks") != nullptr) {
      const Argument statistics = add_statistics();
      prepare_rows(statistics, nullptr);
      sum_d_sinks(statistics);
    }
    finish();
  }

  /// Gives the arguments of join_pieces, or none if no column can be cut.
  std::vector<Argument> add_key_gradients(const Argument& statistics, const Argument& dq_sums) {
    const Problem& p = problem();
    const ColumnConfig& keys = config_.keys;
    prepare_staged(keys);
    const size_t first = pending_.size();
    const Argument columns = transpose_mask();

    // Four slots for each pipeline let a piece be half of a pipeline's fair share. The other bound keeps the scratch
    // of a small problem in proportion to it, and gives none to columns that are too short to cut.
    const Expr pipelines = Expr::sm_count() * keys.pipelines();
    const Expr longest_list = p.heads / p.kv_heads * ceil_div(p.q_len, block());
    const Expr most_cuts = keys.split_columns ? batch() * p.kv_heads * kv_blocks() * (longest_list / 8) : 0;
    const Expr slots = most_cuts.is(0) ? 0 : 4 * min(pipelines, most_cuts);
    // A KV head streams q and d_out of all its group, and perhaps the fp32 sums of dq.
    const Expr head_bytes =
        p.heads / p.kv_heads * p.q_len * config_.dim * (keys.dq_path == DqPath::kSeparatePass ? 4 : 8);
    Fields<Pieces> pieces;
    pieces.set(pieces->slots, slots)
        .set(pieces->pipelines, pipelines)
        .set(pieces->columns_in_l2, min(kL2Bytes / max(1, head_bytes), pipelines) * min(kv_blocks(), pipelines))
        .set(pieces->join_count, plan().add_scratch("join_count", {{1}, DType::kInt32}))
        .set(pieces->joins, add_vector_scratch("joins", {slots / 2, 4}, DType::kInt32))
        .set(pieces->sums, add_vector_scratch("partial_sums", {slots, 2, block(), config_.dim}, DType::kFloat32));
    // Columns that are all short need no order.
    const bool is_scheduled = p.has_mask() || !(longest_list < 8).surely();
    const auto queue = add_queue("columns", p.kv_heads, kv_blocks(), 1, head_bytes, slots,
                                 is_scheduled ? Start::kSchedule : Start::kCounter);
    if (is_scheduled) {
      launch("sm90/schedule", "schedule_columns", 1, 1024, {params(), queue.argument, columns, pieces});
    } else {
      launch("sm90/start_queue", "start_queue", 1, 1, {queue.argument});
    }
    prepare_rows(statistics, dq_sums);
    // Each of these may start before its predecessor ends, and waits for it itself.
    for (TunedLaunch& step : std::span(pending_).subspan(first + 1)) step.launch.programmatic = true;
    Fields<Gradients> gradients;
    gradients.set(gradients->dk, plan().buffer("dk"))
        .set(gradients->dv, plan().buffer("dv"))
        .set(gradients->dq_sums, plan().find("dq_sums"))
        .set(gradients->pieces, pieces);
    const bool is_fused = config_.dim > 128 && keys.chunk == 0;
    launch_persistent(
        is_fused ? "wide/fused" : "dkv", is_fused ? "fused_backward_keys" : "backward_keys", keys,
        Constants("Config").set("tile_q", keys.tile_q).set("dq_path", keys.dq_path).set("key_slots", keys.key_slots),
        keys.tile_q, queue, {columns, statistics, gradients});
    if (slots.is(0)) return {};
    return {params(), queue.argument, gradients};
  }

  /// A main kernel that holds queries, after its schedule.
  void launch_on_rows(std::string_view file, const std::string& kernel, const RowConfig& config,
                      const std::vector<Argument>& args) {
    const Problem& p = problem();
    const int tile_rows = config.shares_queries ? 64 : 64 * config.warpgroups;
    const int tile_q = tile_rows / config.tile_heads;
    const Expr in_group = ceil_div(p.heads / p.kv_heads, config.tile_heads);
    const Start start = p.has_mask() ? Start::kSchedule : Start::kCounter;
    const PlannedQueue queue = add_queue("rows", p.kv_heads * in_group, ceil_div(p.q_len, tile_q) * config.splits,
                                         in_group, 2 * p.kv_len * (p.dim + p.v_dim), 0, start);
    const Expr needs_start = (queue.most_tasks > config.pipelines() * Expr::sm_count()).value();
    if (p.has_mask()) {
      Fields<RowTiling> tiling;
      tiling.set(tiling->heads, config.tile_heads).set(tiling->tokens, tile_q).set(tiling->splits, config.splits);
      launch("sm90/schedule", "schedule_rows", needs_start, 1024, {params(), queue.argument, tiling});
    } else {
      launch("sm90/start_queue", "start_queue", needs_start, 1, {queue.argument});
    }
    Constants constants("Config");
    constants.set("tile_rows", tile_rows)
        .set("blocks_per_step", config.blocks_per_step)
        .set("queries_in_registers", config.queries_in_registers)
        .set("ping_pong", config.ping_pong)
        .set("chains_tasks", config.chains_tasks)
        .set("stages_output", config.stages_output)
        .set("query_stages", config.query_stages)
        .set("tile_heads", config.tile_heads)
        .set("may_split", !config.splits.is(1))
        .set("skips_idle_rows",
             config.warpgroups > 2 && config.tile_heads == 1 && (!config.ping_pong || config.chains_tasks));
    launch_persistent(file, kernel, config, constants, tile_q, queue, args, config.tile_heads);
  }

  /// A main kernel, on as many blocks as the card holds at once. Its first three arguments are added here, and `config`
  /// to the `constants` of its own.
  void launch_persistent(std::string_view file, const std::string& kernel, const BlockConfig& config,
                         Constants constants, int tile_q, const PlannedQueue& queue, const std::vector<Argument>& args,
                         int tile_heads = 1) {
    const bool is_wide = config.chunk != 0;
    if (is_wide) constants.set("chunk", config.chunk);
    const std::optional<TensorMap> staged = config.staged ? std::optional(staged_map(*staged_buffer_)) : std::nullopt;
    std::vector<Argument> all = {tensor_maps(tile_q, block(), tile_heads, is_wide ? block() / 64 : 1),
                                 main_params(staged), queue.argument};
    all.insert(all.end(), args.begin(), args.end());
    launch(concat(is_wide ? "sm90/wide/" : "sm90/", file), (is_wide ? "wide_" : "") + kernel,
           min(queue.most_tasks, Expr::sm_count()), config.threads(), std::move(all));
    configure_last(config, std::move(constants));
    pending_.back().definitions = function().source({.has_aligned_keys = has_aligned_keys(block()),
                                                     .has_fixed_padding = has_fixed_padding(problem()),
                                                     .has_slow_shuffles = file == "dkv",
                                                     // With two parts to a step, that kernel has four copies of it.
                                                     .unrolled_cost = file == "dkv" && tile_q == 128 ? 44 : 96,
                                                     .staged = config.staged ? config.staged->load : ir::kNone});
  }

  /// Asking about the length ties a Plan to the answer, so only a function does.
  [[nodiscard]] bool has_aligned_keys(int tile_keys) const {
    const Problem& p = problem();
    return has_functions(p.call) && has_fixed_padding(p) && (p.kv_len % tile_keys == 0).surely();
  }

  /// With fixed padding, the tile of the last block ends with the last key, so a copy has its gap before that block.
  void prepare_staged(const BlockConfig& config) {
    if (!config.staged) return;
    const Problem& p = problem();
    const Buffer& array = plan().buffer(config.staged->name);
    staged_buffer_ = &array;
    if (!config.staged->needs_copy) return;
    const int bytes = config.staged->item_bytes;
    Shape shape = array.shape;
    const Expr count = product(std::span(shape).first(shape.size() - 1));
    shape.back() = round_up(p.kv_len, 16 / bytes);
    staged_buffer_ = &add_vector_scratch("aligned_rows", shape, array.dtype);
    Fields<AlignedRows> rows;
    rows.set(rows->from, array)
        .set(rows->to, *staged_buffer_)
        .set(rows->count, count)
        .set(rows->from_keys, array.shape.back())
        .set(rows->to_keys, shape.back())
        .set(rows->keys, p.kv_len)
        .set(rows->gap_start, has_fixed_padding(p) ? p.kv_len / block() * block() : p.kv_len);
    launch("sm90/align_rows", concat("align_rows<", bytes == 1 ? "char" : (bytes == 2 ? "short" : "int"), ">"),
           ceil_div(count, kAlignThreads / 32), kAlignThreads, {rows});
  }

  void configure_last(const BlockConfig& config, Constants constants) {
    pending_.back().launch.smem_bytes = config.smem_bytes;
    pending_.back().constants.push_back(constants.set("warpgroups", config.warpgroups)
                                            .set("pipelines", config.pipelines())
                                            .set("stages", config.stages)
                                            .set("loader_registers", config.loader_registers)
                                            .set("smem_bytes", config.smem_bytes));
  }

  void launch(std::string_view file, const std::string& kernel, const Expr& grid, int threads,
              std::vector<Argument> args) override {
    const bool reads_options = !file.ends_with("rowwise") && !file.ends_with("align_rows") && file != "transpose" &&
                               file != "spans" && file != "sm90/start_queue";
    pending_.push_back({.header = concat("cubind/ops/attention/sparse/", file, ".cuh"),
                        .kernel = "cubind::attention::" + kernel,
                        .constants = constants(config_.dim, reads_options),
                        .launch = {.grid = {grid}, .block = {threads}, .args = std::move(args)}});
  }

  /// Compiles the kernels side by side, and adds the launches to the Plan. Fills come before them all.
  void finish() { compile_and_launch(std::move(pending_), arch_, plan()); }

  /// For `tiles` in each of `heads` heads, of which `sharing` read the same `head_bytes`. `slots` is how many pieces
  /// a schedule may cut items into.
  PlannedQueue add_queue(const std::string& name, const Expr& heads, const Expr& tiles, const Expr& sharing,
                         const Expr& head_bytes, const Expr& slots, Start start = Start::kSchedule) {
    const Expr items = batch() * heads * tiles;
    Fields<Queue> queue;
    const Buffer& counters = plan().add_scratch(name + "_counters", {{2}, DType::kInt32});
    queue.set(queue->taken, counters).set(queue->length, pointer_to(counters, 1));
    const bool has_tasks = start == Start::kSchedule;
    queue
        .set(queue->tasks,
             has_tasks ? &add_vector_scratch(name + "_tasks", {items + slots, 4}, DType::kInt32) : nullptr)
        .set(queue->items, items)
        .set(queue->heads_together, heads_together(heads, sharing, head_bytes));
    return {queue, items + slots};
  }

  [[nodiscard]] TensorMap tensor_map(std::string_view name, const Expr& heads, const Expr& length, int box_tokens,
                                     bool by_block, int box_heads = 1) const {
    const Problem& p = problem();
    const Expr dim = shape_of(name).back();
    const auto [batch_stride, head_stride, token_stride] = row_strides(name);
    const Expr token_bytes = 2 * token_stride;
    TensorMap map{
        .base = pointer_to(plan().buffer(name)),
        .shape = {p.call.has_input(name) ? product(batch_shape_of(p.call, name)) : batch(), heads, length, dim},
        .strides_bytes = {2 * batch_stride, 2 * head_stride, token_bytes},
        .box = {1, box_heads, box_tokens, 64},
        .swizzle_bytes = 128,
        .overhangs = by_block};
    if (by_block) {
      map.shape[2] = box_tokens;
      map.shape.insert(map.shape.begin() + 2, ceil_div(length, box_tokens));
      map.strides_bytes.insert(map.strides_bytes.begin() + 2, token_bytes * box_tokens);
      map.box.insert(map.box.begin() + 2, 1);
    }
    return map;
  }

  /// A block of `tile_kv` keys is loaded in `key_parts` boxes.
  [[nodiscard]] Argument tensor_maps(int tile_q, int tile_kv, int tile_heads = 1, int key_parts = 1) const {
    const Problem& p = problem();
    Fields<TensorMaps> maps;
    const auto set_map = [&](const device::TensorMap& field, std::string_view name, const Expr& heads,
                             const Expr& length, bool by_block) {
      // That of an empty tensor cannot be encoded, and no kernel uses it.
      if (!p.call.has_input(name) || length.is(0)) {
        maps.clear(field);
      } else {
        TensorMap map =
            tensor_map(name, heads, length, by_block ? tile_kv : tile_q, by_block, by_block ? 1 : tile_heads);
        if (by_block) map.box[3] = tile_kv / key_parts;
        maps.set(field, map);
      }
    };
    set_map(maps->q, "q", p.heads, p.q_len, false);
    set_map(maps->k, "k", p.kv_heads, p.kv_len, true);
    set_map(maps->v, "v", p.kv_heads, p.kv_len, true);
    set_map(maps->d_out, "d_out", p.heads, p.q_len, false);
    return maps;
  }

  Arch arch_;
  Sm90Config config_;
  const Buffer* staged_buffer_ = nullptr;
  std::vector<TunedLaunch> pending_;
};

std::optional<std::string> why_not_sm90(const Call& call, const DeviceInfo& gpu) {
  if (gpu.arch.sm != 90) return concat("needs a Hopper card (sm_90), found sm_", gpu.arch.sm);
  const Problem problem = make_problem(call);
  if (auto reason = why_no_kernel_takes(problem, kWidestDim)) return reason;
  return why_no_kernel_runs_function(problem);
}

void plan_sm90_forward(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  if (fill_if_no_queries(call, plan)) return;
  const ForwardTiling tiling = tile_forward(make_problem(call), gpu);
  Sm90Planner(call, gpu.arch, plan, tiling, tiling.block).add_forward();
}

void plan_sm90_backward(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  if (fill_if_no_queries(call, plan)) return;
  Sm90Planner(call, gpu.arch, plan, tile_forward(make_problem(call), gpu), 128).add_backward();
}

}  // namespace

GpuBackend sm90_forward() { return {.name = "tuned", .why_not = why_not_sm90, .plan = plan_sm90_forward}; }

GpuBackend sm90_backward() { return {.name = "tuned", .why_not = why_not_sm90, .plan = plan_sm90_backward}; }

}  // namespace cubind::attention
