// The steps of the tuned Plans, and their kernels' constants, tensor maps and queues.
#include "cubind/base/text.h"
#include "cubind/jit/tuned_launches.h"
#include "cubind/ops/attention/sparse/backends.h"
#include "cubind/ops/attention/sparse/planner.h"
#include "cubind/ops/attention/sparse/sm90/config.h"

namespace cubind::attention {
namespace {

class Sm90Planner final : public Planner {
 public:
  Sm90Planner(const Call& call, Arch arch, Plan& plan)
      : Planner(call, plan), arch_(arch), config_(make_config(problem())) {
    find_segment_ranges();
  }

  void add_forward() {
    launch_on_rows("forward", "forward", config_.forward, {plan().buffer("out"), plan().buffer("lse")});
    finish();
  }

  void add_backward() {
    const bool separate_dq = config_.keys.dq_path == DqPath::kSeparatePass;
    const Argument statistics = add_statistics();
    const Argument dq_sums = separate_dq ? nullptr : add_dq_sums(config_.dim);
    if (problem().kv_len.known() == 0) {
      prepare_rows(statistics, dq_sums);
    } else {
      add_key_gradients(statistics, dq_sums);
    }
    sum_d_sinks(statistics);
    if (separate_dq) {
      launch_on_rows("dq", "backward_queries", config_.dq, {statistics, plan().buffer("dq")});
    } else {
      launch("sm90/rowwise", "round_dq", row_tiles(), 2 * config_.dim,
             {params(), statistics, dq_sums, plan().buffer("dq")});
    }
    finish();
  }

 private:
  struct PlannedQueue {
    Argument argument;
    Expr most_tasks;
  };

  void prepare_rows(const Argument& statistics, const Argument& dq_sums) {
    launch("sm90/rowwise", "prepare_rows", row_tiles(), 256, {params(), statistics, dq_sums});
  }

  void add_key_gradients(const Argument& statistics, const Argument& dq_sums) {
    const Problem& p = problem();
    const ColumnConfig& keys = config_.keys;
    const size_t first = pending_.size();
    const Argument columns = transpose_mask();

    // Four slots for each pipeline let a piece be half of a pipeline's fair share. The other bound keeps the
    // scratch of a small problem in proportion to it.
    const Expr column_count = batch() * p.kv_heads * kv_blocks();
    const Expr slots = keys.split_columns ? 4 * min(Expr::sm_count() * keys.pipelines(), column_count) : 0;
    const Buffer& partial_sums = add_vector_scratch("partial_sums", {slots, 2, block(), config_.dim}, DType::kFloat32);
    const Buffer& arrivals = plan().add_scratch("arrivals", {{slots, 4 * keys.warpgroups}, DType::kInt32});
    // A KV head streams q and d_out of all its group, and perhaps the fp32 sums of dq.
    const Expr head_bytes =
        p.heads / p.kv_heads * p.q_len * config_.dim * (keys.dq_path == DqPath::kSeparatePass ? 4 : 8);
    const auto queue = add_queue("columns", p.kv_heads, kv_blocks(), 1, head_bytes, slots);
    launch("sm90/schedule", "schedule_columns", 1, 1024,
           {params(), queue.argument, columns, i32(slots), arrivals, i32(Expr::sm_count() * keys.pipelines())});
    prepare_rows(statistics, dq_sums);
    // Each of these may start before its predecessor ends, and waits for it itself.
    for (TunedLaunch& step : std::span(pending_).subspan(first + 1)) step.launch.programmatic = true;
    Fields<Gradients> gradients;
    gradients.set(gradients->dk, plan().buffer("dk"))
        .set(gradients->dv, plan().buffer("dv"))
        .set(gradients->dq_sums, plan().find("dq_sums"))
        .set(gradients->partial_sums, partial_sums)
        .set(gradients->arrivals, arrivals);
    const bool is_fused = config_.dim > 128 && keys.chunk == 0;
    launch_persistent(is_fused ? "wide/fused" : "dkv", is_fused ? "fused_backward_keys" : "backward_keys", keys,
                      Constants("Config").set("tile_q", keys.tile_q).set("dq_path", keys.dq_path), keys.tile_q, queue,
                      {columns, statistics, gradients});
  }

  /// A main kernel that holds queries, after its schedule.
  void launch_on_rows(std::string_view file, const std::string& kernel, const RowConfig& config,
                      const std::vector<Argument>& args) {
    const Problem& p = problem();
    const int tile_q = config.shares_queries ? 64 : 64 * config.warpgroups;
    const PlannedQueue queue =
        add_queue("rows", p.heads, ceil_div(p.q_len, tile_q), p.heads / p.kv_heads, 2 * p.kv_len * (p.dim + p.v_dim),
                  p.has_mask() ? std::optional<Expr>(0) : std::nullopt);
    if (p.has_mask()) launch("sm90/schedule", "schedule_rows", 1, 1024, {params(), queue.argument, i32(tile_q)});
    Constants constants("Config");
    constants.set("tile_q", tile_q)
        .set("blocks_per_step", config.blocks_per_step)
        .set("queries_in_registers", config.queries_in_registers)
        .set("ping_pong", config.ping_pong)
        .set("overlap_softmax", config.overlap_softmax);
    launch_persistent(file, kernel, config, constants, tile_q, queue, args);
  }

  /// A main kernel, on as many blocks as the card holds at once. Its first three arguments are added here, and `config`
  /// to the `constants` of its own.
  void launch_persistent(std::string_view file, const std::string& kernel, const BlockConfig& config,
                         Constants constants, int tile_q, const PlannedQueue& queue,
                         const std::vector<Argument>& args) {
    const bool is_wide = config.chunk != 0;
    if (is_wide) constants.set("chunk", config.chunk);
    if (config_.dim > 128 && file != "forward") constants.set("variant", problem().call.knob("w_variant", 0));
    std::vector<Argument> all = {tensor_maps(tile_q, is_wide ? 64 : block()), params(), queue.argument};
    all.insert(all.end(), args.begin(), args.end());
    launch(concat(is_wide ? "sm90/wide/" : "sm90/", file), (is_wide ? "wide_" : "") + kernel, min(queue.most_tasks, Expr::sm_count()), config.threads(), std::move(all));
    pending_.back().launch.smem_bytes = config.smem_bytes;
    pending_.back().constants.push_back(constants.set("warpgroups", config.warpgroups)
                                            .set("stages", config.stages)
                                            .set("loader_registers", config.loader_registers)
                                            .set("smem_bytes", config.smem_bytes));
  }

  void launch(std::string_view file, const std::string& kernel, const Expr& grid, int threads,
              std::vector<Argument> args) override {
    std::vector constants = {geometry().constants()};
    constants.front().set("is_bf16", problem().dtype == DType::kBfloat16).set("tile_dim", config_.dim);
    // These files read no other option, so one compilation of them serves all.
    if (!file.ends_with("rowwise") && file != "transpose") {
      constants.insert(constants.end(), {features().constants(), plan_rule(problem()).constants});
    }
    pending_.push_back({.header = concat("cubind/ops/attention/sparse/", file, ".cuh"),
                        .kernel = "cubind::attention::" + kernel,
                        .constants = std::move(constants),
                        .launch = {.grid = {grid}, .block = {threads}, .args = std::move(args)}});
  }

  /// Compiles the kernels side by side, and adds the launches to the Plan. Fills come before them all.
  void finish() { compile_and_launch(std::move(pending_), arch_, plan()); }

  /// For `tiles` in each of `heads` heads, of which `sharing` read the same `head_bytes`. `slots` is how many pieces
  /// a schedule may cut items into, or nothing if there is no schedule.
  PlannedQueue add_queue(const std::string& name, const Expr& heads, const Expr& tiles, const Expr& sharing,
                         const Expr& head_bytes, const std::optional<Expr>& slots) {
    const Expr items = batch() * heads * tiles;
    const Buffer& counters = plan().add_scratch(name + "_counters", {{2}, DType::kInt32});
    if (!slots) plan().fill(counters, Expr(0));
    Fields<Queue> queue;
    queue.set(queue->taken, counters)
        .set(queue->length, pointer_to(counters, 1))
        .set(queue->tasks, slots ? &add_vector_scratch(name + "_tasks", {items + *slots, 4}, DType::kInt32) : nullptr)
        .set(queue->items, items)
        .set(queue->heads_together, heads_together(heads, sharing, head_bytes));
    return {queue, items + slots.value_or(0)};
  }

  [[nodiscard]] Argument tensor_maps(int tile_q, int tile_kv) const {
    const Problem& p = problem();
    Fields<TensorMaps> maps;
    const auto set_map = [&](const device::TensorMap& field, std::string_view name, const Expr& heads,
                             const Expr& length, bool by_block) {
      // That of an empty tensor cannot be encoded, and no kernel uses it.
      if (!p.call.has_input(name) || length.known() == 0) {
        maps.clear(field);
        return;
      }
      const int box_tokens = by_block ? tile_kv : tile_q;
      const Expr dim = p.call.input(name).shape.back();
      const Expr row_bytes = 2 * dim;
      const Expr token_bytes = p.heads_first ? row_bytes : heads * row_bytes;
      TensorMap map{
          .base = pointer_to(plan().buffer(name)),
          .shape = {product(batch_shape_of(p.call, name)), heads, length, dim},
          .strides_bytes = {heads * length * row_bytes, p.heads_first ? length * row_bytes : row_bytes, token_bytes},
          .box = {1, 1, box_tokens, 64},
          .swizzle_bytes = 128,
          .overhangs = by_block};
      if (by_block) {
        map.shape[2] = block();
        map.shape.insert(map.shape.begin() + 2, kv_blocks());
        map.strides_bytes.insert(map.strides_bytes.begin() + 2, token_bytes * block());
        map.box.insert(map.box.begin() + 2, 1);
      }
      maps.set(field, map);
    };
    set_map(maps->q, "q", p.heads, p.q_len, false);
    set_map(maps->k, "k", p.kv_heads, p.kv_len, true);
    set_map(maps->v, "v", p.kv_heads, p.kv_len, true);
    set_map(maps->d_out, "d_out", p.heads, p.q_len, false);
    return maps;
  }

  Arch arch_;
  Sm90Config config_;
  std::vector<TunedLaunch> pending_;
};

std::optional<std::string> why_not_sm90(const Call& call, const DeviceInfo& gpu) {
  if (gpu.arch.sm != 90) return concat("needs a Hopper card (sm_90), found sm_", gpu.arch.sm);
  return why_no_kernel_takes(make_problem(call), kWidestDim);
}

void plan_sm90_forward(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  Sm90Planner(call, gpu.arch, plan).add_forward();
}

void plan_sm90_backward(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  if (!clear_gradients_of_nothing(call, plan)) Sm90Planner(call, gpu.arch, plan).add_backward();
}

}  // namespace

GpuBackend sm90_forward() { return {.name = "tuned", .why_not = why_not_sm90, .plan = plan_sm90_forward}; }

GpuBackend sm90_backward() { return {.name = "tuned", .why_not = why_not_sm90, .plan = plan_sm90_backward}; }

}  // namespace cubind::attention
