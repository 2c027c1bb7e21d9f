#include "cubind/ops/attention/sparse/planner.h"

#include <cmath>

namespace cubind::attention {

Planner::Planner(const Call& call, Plan& plan, int dense_block)
    : plan_(plan), problem_(make_problem(call)), dense_block_(dense_block), function_(problem_, plan) {
  // The kernels count tiles, and the steps of one column, in 30 bits.
  const Expr tiles = batch() * problem_.heads * ceil_div(max(problem_.q_len, problem_.kv_len), 64);
  plan.require(tiles < 1 << 29, "batch x heads x length must stay below 2^35; split the batch",
               {{"tiles of 64", tiles}});
  for (const char* name : {"out", "d_out", "dq", "dk", "dv"}) {
    if (const Buffer* buffer = plan.find(name)) plan.require_aligned(*buffer, 16);
  }
  geometry().set_base_of(params_);
  features().set_base_of(params_);
  params_.set(params_->rule, function_.rule().fields);
  set_sizes();
  set_tensors();
  set_segments();
}

KernelOptions<Geometry> Planner::geometry() const {
  return KernelOptions<Geometry>("Geometry")
      .set<&Geometry::block>(block())
      .set<&Geometry::batch_rank>(problem_.batch.size())
      .set<&Geometry::dim>(problem_.dim.evaluate({}))
      .set<&Geometry::v_dim>(problem_.v_dim.evaluate({}));
}

KernelOptions<Features> Planner::features() const {
  const Call& call = problem_.call;
  return KernelOptions<Features>("Features")
      .set<&Features::has_mask>(problem_.has_mask())
      .set<&Features::has_block_sizes>(call.has_input("kv_block_sizes"))
      .set<&Features::has_lengths>(call.has_input("kv_lengths") || problem_.has_offsets())
      .set<&Features::has_segments>(problem_.has_segments())
      .set<&Features::has_segment_ids>(call.has_input("q_segment_ids"))
      .set<&Features::has_sinks>(call.has_input("sinks"))
      .set<&Features::bottom_right>(problem_.bottom_right);
}

std::vector<Constants> Planner::constants(int tile_dim, bool reads_options) const {
  std::vector all = {geometry().constants()};
  all.front().set("is_bf16", problem_.dtype == DType::kBfloat16).set("tile_dim", tile_dim);
  if (reads_options) all.insert(all.end(), {features().constants(), function_.rule().constants});
  return all;
}

void Planner::set_sizes() {
  const Problem& p = problem_;
  for (size_t axis = 0; axis < kMaxBatchRank; ++axis) {
    params_.set(params_->batch_sizes[axis], axis < p.batch.size() ? p.batch[axis] : 1);
  }
  const Expr mask_heads = p.has_mask() ? p.mask_heads : 1;
  params_.set(params_->batch, batch())
      .set(params_->heads, p.heads)
      .set(params_->kv_heads, p.kv_heads)
      .set(params_->group, p.heads / p.kv_heads)
      .set(params_->q_len, p.q_len)
      .set(params_->kv_len, p.kv_len)
      .set(params_->kv_blocks, kv_blocks())
      .set(params_->mask_heads, mask_heads)
      .set(params_->heads_per_mask, p.heads / mask_heads)
      .set(params_->max_count, p.max_count);
  const auto set_strides = [&](const RowStrides& strides, std::string_view name) {
    const auto [batch, head, token] = plan_.find(name) != nullptr ? row_strides(name) : std::array<Expr, 3>();
    params_.set(strides.batch, batch).set(strides.head, head).set(strides.token, token);
  };
  set_strides(params_->q_strides, "dq");
  set_strides(params_->kv_strides, "dk");
  set_strides(params_->out_strides, "out");
  set_strides(params_->v_strides, "dv");
  set_strides(params_->q.strides, "q");
  set_strides(params_->k.strides, "k");
  set_strides(params_->v.strides, "v");
  set_strides(params_->out.strides, "out");
  set_strides(params_->d_out.strides, "d_out");
}

const Shape& Planner::shape_of(std::string_view name) const {
  return problem_.call.has_input(name) ? problem_.call.input(name).shape : plan_.buffer(name).shape;
}

std::array<Expr, 3> Planner::row_strides(std::string_view name) const {
  const Shape& shape = shape_of(name);
  const Shape strides = problem_.call.strides_of(name, shape);
  const auto from_end = strides.rbegin();
  return {strides.size() > 3 ? from_end[3] : product(shape), from_end[problem_.heads_first ? 2 : 1],
          from_end[problem_.heads_first ? 1 : 2]};
}

void Planner::set_tensors() {
  const Call& call = problem_.call;
  const auto set_input = [&](const auto& input, std::string_view name) {
    const Shape shape = call.has_input(name) ? batch_shape_of(call, name) : Shape();
    params_.set(input.data, call.has_input(name) ? &plan_.buffer(name) : nullptr);
    set_batch_strides(params_, input, shape);
  };
  set_input(params_->q, "q");
  set_input(params_->k, "k");
  set_input(params_->v, "v");
  set_input(params_->out, "out");
  set_input(params_->d_out, "d_out");
  set_input(params_->lse, "lse");
  set_input(params_->d_lse, "d_lse");
  set_input(params_->sinks, "sinks");
  set_input(params_->indices, "indices");
  set_input(params_->counts, "counts");
  set_input(params_->kv_block_sizes, "kv_block_sizes");
  if (!problem_.has_offsets()) set_input(params_->kv_lengths, "kv_lengths");
  set_input(params_->q_segment_ids, "q_segment_ids");
  set_input(params_->kv_segment_ids, "kv_segment_ids");
}

Expr Planner::heads_together(const Expr& heads, const Expr& sharing, const Expr& head_bytes) const {
  const int64_t l2_bytes = problem_.call.knob("l2_mib", 16) << 20;
  return min(max(1, l2_bytes / max(1, head_bytes) * sharing), batch() * heads);
}

const Buffer& Planner::add_vector_scratch(std::string name, Shape shape, DType dtype) {
  const Buffer& buffer = plan_.add_scratch(std::move(name), {std::move(shape), dtype});
  plan_.require_aligned(buffer, 16);
  return buffer;
}

Argument Planner::add_statistics() {
  const Shape shape = {batch() * problem_.heads, padded_len()};
  Fields<RowStatistics> statistics;
  return statistics.set(statistics->lse, add_vector_scratch("row_lse", shape, DType::kFloat32))
      .set(statistics->minus_delta, add_vector_scratch("row_minus_delta", shape, DType::kFloat32))
      .set(statistics->padded_len, padded_len());
}

Argument Planner::add_dq_sums(int tile_dim) {
  return add_vector_scratch("dq_sums", {batch() * problem_.heads, padded_len(), tile_dim}, DType::kFloat32);
}

void Planner::sum_d_sinks(const Argument& statistics) {
  if (const Buffer* d_sinks = plan_.find("d_sinks")) {
    launch("rowwise", "sum_d_sinks", batch() * problem_.heads, 1024, {params_, statistics, *d_sinks});
  }
}

Argument Planner::transpose_mask() {
  const Problem& p = problem_;
  const Expr group = p.heads / p.kv_heads;
  Fields<Columns> columns;
  if (!p.has_mask()) {
    columns.clear(columns->ends).clear(columns->rows).set(columns->table_batch, 1).set(columns->table_heads, 1);
    return columns.set(columns->table_rows, 0).set(columns->repeats, group);
  }
  const Expr mask_batch = max(product(batch_shape_of(p.call, "indices")), product(batch_shape_of(p.call, "counts")));
  const Expr table_batch = select(mask_batch == 1, 1, batch());
  const Expr table_heads = min(p.mask_heads, p.kv_heads);
  const Expr heads_in_table = p.mask_heads / table_heads;
  const Expr table_rows = heads_in_table * ceil_div(p.q_len, p.block_size);
  const Expr tables = table_batch * table_heads;
  const Expr entries = group * ceil_div(p.q_len, p.block_size) * p.max_count;
  plan_.require(entries < 1 << 29, "the lists of one KV head must have fewer than 2^29 entries; lower max_count",
                {{"entries", entries}});
  const Buffer& ends = add_vector_scratch("column_ends", {tables, kv_blocks(), kRuns}, DType::kInt32);
  columns.set(columns->ends, ends)
      .set(columns->rows, plan_.add_scratch("column_rows", {{tables, table_rows, p.max_count}, DType::kInt32}))
      .set(columns->table_batch, table_batch)
      .set(columns->table_heads, table_heads)
      .set(columns->table_rows, table_rows)
      .set(columns->repeats, group / heads_in_table);
  plan_.fill(ends, Expr(0));
  launch("transpose", "sort_entries<false>", tables * kRuns, 256, {params_, columns});
  launch("transpose", "scan_counts", tables, 1024, {params_, columns});
  launch("transpose", "sort_entries<true>", tables * kRuns, 256, {params_, columns});
  return columns;
}

bool fill_if_no_queries(const Call& call, Plan& plan) {
  if (!call.input("q").size().is(0)) return false;
  for (const Buffer& buffer : plan.buffers()) {
    if (buffer.role != Buffer::Role::kOutput) continue;
    plan.fill(buffer, buffer.name == "max_logit" ? -INFINITY : 0.0);
  }
  return true;
}

}  // namespace cubind::attention
