// The Plans of the tuned and portable backends. params.cuh declares the arguments.
#include <algorithm>
#include <bit>

#include "cubind/base/parallel.h"
#include "cubind/base/text.h"
#include "cubind/dispatch/smaller_clusters.h"
#include "cubind/ops/attention/paged/backends.h"
#include "cubind/ops/attention/paged/tuning.h"
#include "cubind/ops/attention/shared/rule_planner.h"

namespace cubind::attention::paged {
namespace {

/// More blocks than this on one query tile would make its merge longer than they save.
constexpr int kMaxBlocksPerTile = 128;

KernelOptions<Features> features_of(const Problem& problem) {
  return KernelOptions<Features>("Features")
      .set<&Features::dim>(problem.dim.evaluate({}))
      .set<&Features::is_vmapped>(problem.call.mapped_rank > 0)
      .set<&Features::has_mask>(problem.has_mask());
}

void set_tensors(const Problem& problem, const Plan& plan, Fields<Params>& params) {
  params.set(params->out, plan.buffer("out")).set(params->lse, plan.find("lse"));
  const size_t rank = problem.batch.size();
  for (size_t at = 0; at < kMaxBatchRank; ++at) {
    params.set(params->batch_sizes[at], divisor_fields(at < rank ? problem.batch[rank - 1 - at] : 1));
  }
  const auto set_input = [&](const auto& input, std::string_view name) {
    const Buffer* buffer = plan.find(name);
    params.set(input.data, buffer);
    Shape strides;
    if (buffer != nullptr) {
      const Shape batch = batch_shape_of(problem.call, name);
      const Shape all = problem.call.strides_of(name, problem.call.input(name).shape);
      for (size_t axis = 0; axis < batch.size(); ++axis) strides.push_back(select(batch[axis] == 1, 0, all[axis]));
    }
    std::ranges::reverse(strides);
    strides.resize(kMaxBatchRank);
    for (int at = 0; at < kMaxBatchRank; ++at) params.set(input.batch_strides[at], strides[at]);
  };
  set_input(params->q, "q");
  set_input(params->k_pages, "k_pages");
  set_input(params->v_pages, "v_pages");
  set_input(params->page_table, "page_table");
  set_input(params->kv_lengths, "kv_lengths");
  set_input(params->indices, "indices");
  set_input(params->counts, "counts");
  set_input(params->kv_block_sizes, "kv_block_sizes");
  set_input(params->sinks, "sinks");
}

/// The loader counts tiles of keys from the start of either pool. Dense pools pass, and so do halves of one pool and
/// pools with their heads first.
void set_strides(const Problem& p, Plan& plan, Fields<Params>& params) {
  const auto strides_of = [&](std::string_view name) {
    const Shape all = p.call.strides_of(name, p.call.input(name).shape);
    return std::array{all.rbegin()[3], all.rbegin()[2], all.rbegin()[1]};
  };
  const auto [page, token, head] = strides_of("k_pages");
  const bool is_dense = !p.call.strides.contains("k_pages") && !p.call.strides.contains("v_pages");
  const Expr page_stride = is_dense ? p.page_size / kTileKeys : page / max(token * kTileKeys, 1);
  if (!is_dense) {
    const auto [v_page, v_token, v_head] = strides_of("v_pages");
    plan.require((page == v_page) & (token == v_token) & (head == v_head) & (page == page_stride * token * kTileKeys) &
                     (token < 1 << 26) & (p.pages * page_stride + p.page_size < int64_t{1} << 31),
                 "the kernels cannot follow the strides of the pages");
  }
  const auto [q_batch, q_token, q_head] = strides_of("q");
  params.set(params->token_bytes, 2 * token)
      .set(params->page_stride, page_stride)
      .set(params->kv_head_bytes, 2 * head)
      .set(params->q_token_stride, q_token)
      .set(params->q_head_stride, q_head);
}

Argument params_of(const Problem& p, int rows, Plan& plan) {
  const Expr q_tiles = q_tile_count(p, rows);
  plan.require(q_tiles < 1 << 26, "batch x heads x q_len is too large for the GPU kernels; split the batch",
               {{"tiles of queries, of which there may be 2^26", q_tiles}});
  plan.require(max_kv_tiles(p) < 1 << 28, "lists must be shorter than 2^25 on a GPU", {{"max_count", p.max_count}});
  plan.require(p.pages * p.page_size / kTileKeys < int64_t{1} << 31, "the pages must hold fewer than 2^35 tokens",
               {{"pages", p.pages}, {"page_size", p.page_size}});
  plan.require(p.kv_heads < 1 << 16, "kv_heads must be below 2^16 on a GPU", {{"kv_heads", p.kv_heads}});
  for (const char* name : {"q", "k_pages", "v_pages", "out"}) plan.require_aligned(plan.buffer(name), 16);

  const int block_size = p.has_mask() ? p.block_size : kTileKeys;
  Fields<Params> params;
  features_of(p).set_base_of(params);
  set_tensors(p, plan, params);
  set_strides(p, plan, params);
  return params.set(params->groups, divisor_fields(p.groups()))
      .set(params->group_heads, divisor_fields(p.group_heads()))
      .set(params->groups_per_kv_head, divisor_fields(p.groups() / p.kv_heads))
      .set(params->q_tiles_per_group, divisor_fields(ceil_div(p.group_rows(), rows)))
      .set(params->page_tiles, divisor_fields(p.page_size / kTileKeys))
      .set(params->q_tiles, q_tiles)
      .set(params->heads, p.heads)
      .set(params->q_len, p.q_len)
      .set(params->pages, p.pages)
      .set(params->max_pages, p.max_pages)
      .set(params->kv_len, p.kv_len)
      .set(params->max_kv_tiles, max_kv_tiles(p))
      .set(params->block_shift, std::countr_zero(static_cast<unsigned>(block_size / kTileKeys)))
      .set(params->kv_blocks, ceil_div(p.kv_len, block_size))
      .set(params->max_count, p.max_count)
      .set(params->list_stride, (p.mask_heads > 1).value())
      .set(params->rule, plan_rule(p).fields);
}

/// The stream-K kernel, and the merge after it. `start` has their first argument. Neither runs unless `wanted`.
void launch_stream_k(const Problem& problem, const DeviceInfo& gpu, const Tiling& tiling, const Condition& wanted,
                     const Binary& attend, const Binary& merge, Launch start, Plan& plan) {
  const Expr q_tiles = q_tile_count(problem, tiling.rows) * wanted.value();
  const Expr most_useful = q_tiles * min(max(max_kv_tiles(problem) / tiling.warps, 1), kMaxBlocksPerTile);
  const Expr blocks = min(Expr::sm_count() * blocks_per_sm(tiling, gpu), most_useful);
  const Expr rows = min(problem.group_rows(), tiling.rows);
  const Buffer& values = plan.add_scratch("partial_values", {{q_tiles + blocks, rows, tiling.dim}, DType::kFloat32});
  const Buffer& weights = plan.add_scratch("partial_weights", {{q_tiles + blocks, rows, 2}, DType::kFloat32});
  const Buffer& spans = plan.add_scratch("spans", {{q_tiles, 2}, DType::kInt32});
  plan.require_aligned(values, 16);
  plan.require_aligned(weights, 8);
  plan.require_aligned(spans, 8);
  Fields<Partials> partials;
  partials.set(partials->sums, values).set(partials->weights, weights).set(partials->blocks, spans);
  start.args.emplace_back(partials.set(partials->rows, rows));

  Launch first = start;
  first.kernel = attend.kernel();
  first.grid = {blocks};
  first.block = {32 * tiling.warps};
  first.smem_bytes = smem_bytes(tiling);
  plan.launch(first);
  start.kernel = merge.kernel();
  start.grid = {ceil_div(q_tiles * rows * (tiling.dim / 4), kMergeThreads)};
  start.block = {kMergeThreads};
  plan.launch(start);
}

void plan_tuned(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem = make_problem(call);
  const Expr splits = tuned_splits(problem, gpu);
  const Tiling alone = tuned_tiling(problem, gpu, 1);
  const Expr q_tiles = q_tile_count(problem, alone.rows);
  const int64_t overlap = gpu.arch.sm < 90 ? 0 : call.knob("overlap", usual_overlap(splits, q_tiles, gpu));
  const auto compile = [&](const char* kernel, const Tiling& tiling) {
    return tuned_binary("cubind/ops/attention/paged/tuned.cuh", concat("cubind::attention::paged::", kernel, "<>"),
                        gpu.arch,
                        {features_of(problem).constants(), plan_rule(problem).constants,
                         Constants("Tiling")
                             .set("dim", tiling.dim)
                             .set("rows", tiling.rows)
                             .set("warps", tiling.warps)
                             .set("stages", tiling.stages)
                             .set("splits", tiling.splits),
                         Constants("Config")
                             .set("is_bf16", problem.dtype == DType::kBfloat16)
                             .set("smem_bytes", smem_bytes(tiling))
                             .set("overlap", overlap)
                             .set("wide_fetch", call.knob("wide_fetch", problem.dim.is(64) ? 0 : 1) != 0)});
  };
  const Argument params = params_of(problem, alone.rows, plan);

  const Plan without_steps = plan;
  std::vector<std::pair<Tiling, Launch>> launches;
  const auto add_split = [&](const Tiling& tiling, const Expr& cluster, const Condition& wanted) {
    if (smem_bytes(tiling) > gpu.smem_bytes) return;
    launches.emplace_back(tiling, Launch{.grid = {q_tile_count(problem, tiling.rows) * cluster * wanted.value()},
                                         .block = {32 * tiling.warps},
                                         .cluster = {cluster},
                                         .smem_bytes = smem_bytes(tiling),
                                         .programmatic = overlap != 0,
                                         .args = {params, i32(cluster)}});
  };
  // Where the sizes are not known yet, the Plan has every schedule, and all but one get an empty grid.
  for (const bool clustered : {false, true}) {
    const Condition wanted = clustered ? splits > 1 : splits == 1;
    if (wanted.surely_not() || (clustered && gpu.arch.sm < 90)) continue;
    const Expr cluster = clustered ? max(splits, 1) : 1;
    add_split(tuned_tiling(problem, gpu, static_cast<int>(cluster.known().value_or(kAnySplits))), cluster, wanted);
  }
  const size_t own_count = launches.size();
  // These share one kernel, and need no scratch.
  for (const int size : kSmallerClusters) {
    if (size >= gpu.largest_cluster() || (splits <= size).surely()) continue;
    add_split(tuned_tiling(problem, gpu, kAnySplits), size, Condition(1));
  }
  parallel_for(std::ssize(launches),
               [&](int64_t at) { launches[at].second.kernel = compile("attend_split", launches[at].first).kernel(); });
  for (const auto& [tiling, launch] : std::span(launches).first(own_count)) plan.launch(launch);
  for (const auto& [tiling, launch] : std::span(launches).subspan(own_count)) {
    Plan alternative = without_steps;
    alternative.launch(launch);
    plan.add_alternative(std::move(alternative));
  }
  if ((splits == 0).surely_not()) return;
  launch_stream_k(problem, gpu, alone, splits == 0, compile("attend_stream_k", alone), compile("merge_stream_k", alone),
                  {.programmatic = overlap != 0, .args = {params}}, plan);
}

void plan_portable(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem = make_problem(call);
  const int64_t dim = problem.dim.evaluate({});
  const Tiling tiling = dim <= 64 ? kPortableTiling<64> : (dim <= 128 ? kPortableTiling<128> : kPortableTiling<256>);
  const auto find = [&](std::string_view kernel) {
    return portable_binary("attention/paged", concat(kernel, "_", problem.dtype, "_", tiling.dim), gpu.arch);
  };
  launch_stream_k(problem, gpu, tiling, Condition(1), find("attend"), find("merge"),
                  {.args = {params_of(problem, tiling.rows, plan)}}, plan);
}

std::optional<std::string> why_not(const Call& call, const DeviceInfo& gpu) {
  if (auto reason = why_too_old(gpu, 80)) return reason;
  const Problem problem = make_problem(call);
  if (auto reason = why_no_kernel_takes(problem)) return reason;
  if (!(problem.page_size % kTileKeys == 0).surely()) {
    return concat("needs a page_size that is a multiple of ", kTileKeys, ", found ", problem.page_size);
  }
  return std::nullopt;
}

}  // namespace

std::vector<GpuBackend> gpu_backends() {
  return {{.name = "tuned", .why_not = why_not, .plan = plan_tuned},
          {.name = "portable", .why_not = why_not, .plan = plan_portable}};
}

}  // namespace cubind::attention::paged
