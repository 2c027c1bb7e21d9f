// The steps of the forward and backward Plans.
#include "cubind/ops/attention/sm90.h"

#include "cubind/base/text.h"
#include "cubind/ops/attention/sm90_planner.h"

namespace cubind::attention {
namespace {

constexpr int kRuns = 32;

void plan_forward(const Call& call, const DeviceInfo& /*gpu*/, Plan& plan) {
  Planner planner(call, plan);
  planner.launch_on_rows("forward", "forward", planner.config().forward, {plan.buffer("out"), plan.buffer("lse")});
  planner.finish();
}

const Buffer& add_vector_scratch(Plan& plan, std::string name, Shape shape, DType dtype) {
  const Buffer& buffer = plan.add_scratch(std::move(name), {std::move(shape), dtype});
  plan.require_aligned(buffer, 16);
  return buffer;
}

/// Builds the transposed index, and gives the kernels' `Columns`.
Struct transpose_mask(const Call& call, Planner& planner, Plan& plan) {
  const Problem& p = planner.problem();
  const Expr group = p.heads / p.kv_heads;
  if (!planner.has_mask()) return {{nullptr, nullptr, i32(1), i32(1), i32(0), i32(group)}};
  const Expr mask_batch = max(product(batch_shape_of(call, "indices")), product(batch_shape_of(call, "counts")));
  const Expr table_batch = select(mask_batch == 1, 1, planner.batch());
  const Expr table_heads = min(p.mask_heads, p.kv_heads);
  const Expr heads_in_table = p.mask_heads / table_heads;
  const Expr table_rows = heads_in_table * ceil_div(p.q_len, p.block_size);
  const Expr tables = table_batch * table_heads;
  const Expr entries = group * ceil_div(p.q_len, p.block_size) * p.max_count;
  plan.require(entries < 1 << 29, "the lists of one KV head must have fewer than 2^29 entries; lower max_count",
               {{"entries", entries}});
  const Buffer& ends = add_vector_scratch(plan, "column_ends", {tables, planner.kv_blocks(), kRuns}, DType::kInt32);
  const Buffer& rows = plan.add_scratch("column_rows", {{tables, table_rows, p.max_count}, DType::kInt32});
  Struct columns{{ends, rows, i32(table_batch), i32(table_heads), i32(table_rows), i32(group / heads_in_table)}};
  plan.fill(ends, Expr(0));
  planner.launch("transpose", "sort_entries<false>", tables * kRuns, 256, {planner.params(), columns});
  planner.launch("transpose", "scan_counts", tables, 1024, {planner.params(), columns});
  planner.launch("transpose", "sort_entries<true>", tables * kRuns, 256, {planner.params(), columns});
  return columns;
}

void add_key_gradients(const Call& call, Planner& planner, Plan& plan, const Struct& statistics,
                       const Argument& dq_sums) {
  const Problem& p = planner.problem();
  const Sm90Config& config = planner.config();
  const ColumnConfig& keys = config.keys;
  const Struct columns = transpose_mask(call, planner, plan);

  // Four slots for each team let a piece be half of a team's fair share. The other bound keeps the
  // scratch of a small problem in proportion to it.
  const Expr column_count = planner.batch() * p.kv_heads * planner.kv_blocks();
  const Expr slots = keys.split_columns ? 4 * min(Expr::sm_count() * keys.teams(), column_count) : 0;
  const Buffer& partial_sums =
      add_vector_scratch(plan, "partial_sums", {slots, 2, config.block, config.dim}, DType::kFloat32);
  const Buffer& arrivals = plan.add_scratch("arrivals", {{slots, 4 * keys.warpgroups}, DType::kInt32});
  // A KV head streams q and d_out of all its group, and perhaps the fp32 sums of dq.
  const Expr head_bytes = p.heads / p.kv_heads * p.q_len * config.dim * (keys.dq_path == DqPath::kSeparatePass ? 4 : 8);
  const Planner::Queue queue = planner.add_queue("columns", p.kv_heads, planner.kv_blocks(), 1, head_bytes, slots);
  planner.launch("schedule", "schedule_columns", 1, 1024,
                 {planner.params(), queue.argument, columns, i32(slots), arrivals});
  planner.launch_persistent(
      "dkv", "backward_keys", keys,
      {{"TILE_Q", concat(keys.tile_q)}, {"DQ_PATH", concat(static_cast<int>(keys.dq_path))}}, keys.tile_q, queue,
      {columns, statistics, Struct{{plan.buffer("dk"), plan.buffer("dv"), dq_sums, partial_sums, arrivals}}});
}

void plan_backward(const Call& call, const DeviceInfo& /*gpu*/, Plan& plan) {
  if (call.input("q").size().known() == 0) {
    for (const Buffer& buffer : plan.buffers()) {
      if (buffer.role == Buffer::Role::kOutput) plan.fill(buffer, Expr(0));
    }
    return;
  }
  Planner planner(call, plan);
  const Problem& p = planner.problem();
  const Sm90Config& config = planner.config();
  const bool separate_dq = config.keys.dq_path == DqPath::kSeparatePass;
  const Expr all_heads = planner.batch() * p.heads;
  const Expr padded_len = round_up(p.q_len, config.block);
  const Expr row_tiles = all_heads * (padded_len / 64);
  const Struct statistics{{add_vector_scratch(plan, "row_lse", {all_heads, padded_len}, DType::kFloat32),
                           add_vector_scratch(plan, "row_minus_delta", {all_heads, padded_len}, DType::kFloat32),
                           i32(padded_len)}};
  Argument dq_sums = nullptr;
  if (!separate_dq) dq_sums = add_vector_scratch(plan, "dq_sums", {all_heads, padded_len, config.dim}, DType::kFloat32);

  planner.launch("rowwise", "prepare_rows", row_tiles, 256, {planner.params(), statistics, dq_sums});
  if (const Buffer* d_sinks = plan.find("d_sinks")) {
    planner.launch("rowwise", "sum_d_sinks", all_heads, 1024, {planner.params(), statistics, *d_sinks});
  }
  if (p.kv_len.known() != 0) add_key_gradients(call, planner, plan, statistics, dq_sums);
  if (separate_dq) {
    planner.launch_on_rows("dq", "backward_queries", config.dq, {statistics, plan.buffer("dq")});
  } else {
    planner.launch("rowwise", "round_dq", row_tiles, 2 * config.dim,
                   {planner.params(), statistics, dq_sums, plan.buffer("dq")});
  }
  planner.finish();
}

}  // namespace

GpuBackend sm90_forward() { return {.name = "tuned", .why_not = why_not_sm90, .plan = plan_forward}; }

GpuBackend sm90_backward() { return {.name = "tuned", .why_not = why_not_sm90, .plan = plan_backward}; }

}  // namespace cubind::attention
