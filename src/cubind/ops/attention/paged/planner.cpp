#include "cubind/ops/attention/paged/planner.h"

#include <algorithm>
#include <bit>

namespace cubind::attention::paged {
namespace {

/// More blocks than this on one query tile would make its merge longer than they save.
constexpr int kMaxBlocksPerTile = 128;
/// Of the merge, that share one query tile.
constexpr int kMostMergeBlocks = 8;
/// The splits of prompts fill the card up to so many times.
constexpr int kMostSplitWaves = 3;

bool has_small_pages(const Problem& problem) { return !(problem.page_size % kTileKeys == 0).surely(); }

void set_tensors(const Problem& problem, const Plan& plan, Fields<Params>& params) {
  params.set(params->out, plan.buffer("out")).set(params->lse, plan.find("lse"));
  const size_t rank = problem.batch.size();
  for (size_t at = 0; at < kMaxBatchRank; ++at) {
    params.set(params->batch_sizes[at], divisor_fields(at < rank ? problem.batch[rank - 1 - at] : 1));
  }
  const auto set_input = [&](const auto& input, std::string_view name, int unit = 1) {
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
    for (int at = 0; at < kMaxBatchRank; ++at) params.set(input.batch_strides[at], strides[at] * unit);
  };
  set_input(params->q, "q");
  set_input(params->k.bytes, "k_pages", problem.element_bytes());
  set_input(params->v.bytes, problem.v_pages(), problem.element_bytes());
  set_input(params->page_table, "page_table");
  set_input(params->kv_lengths, "kv_lengths");
  set_input(params->indices, "indices");
  set_input(params->counts, "counts");
  set_input(params->kv_block_sizes, "kv_block_sizes");
  set_input(params->sinks, "sinks");
  set_input(params->k_scales, "k_scales");
  set_input(params->v_scales, problem.v_scales());
  set_input(params->q_offsets, "q_offsets");
}

/// The loader counts tiles of keys, or the keys of small pages, from the start of either pool. Dense pools pass, and so
/// do halves of one pool and pools with their heads first.
void set_strides(const Problem& p, Plan& plan, Fields<Params>& params) {
  const int unit = has_small_pages(p) ? 1 : kTileKeys;
  const auto [k_page, k_token, k_head] = pool_strides(p, "k_pages");
  const bool is_dense = !p.call.strides.contains("k_pages") && !p.call.strides.contains("v_pages");
  const Expr page_stride = is_dense ? p.page_size / unit : k_page / max(k_token * unit, 1);
  for (const auto& [pool, name] : {std::pair(&params->k, "k_pages"), {&params->v, p.v_pages()}}) {
    const auto [page, token, head] = pool_strides(p, name);
    if (!is_dense) {
      plan.require((page == page_stride * token * unit) & (token < 1 << 26) &
                       (p.pages * page_stride + p.page_size < int64_t{1} << 31),
                   "the kernels cannot follow the strides of the pages");
    }
    params.set(pool->token_bytes, p.element_bytes() * token).set(pool->head_bytes, p.element_bytes() * head);
  }
  const Shape of_q = p.call.strides_of("q", p.call.input("q").shape);
  params.set(params->page_stride, page_stride)
      .set(params->q_token_stride, of_q.rbegin()[2])
      .set(params->q_head_stride, of_q.rbegin()[1]);
}

const Buffer& add_records(Plan& plan, const std::string& name, const Expr& count, int64_t record_bytes) {
  const Buffer& records = plan.add_scratch(name, {{count, record_bytes / 4}, DType::kInt32});
  plan.require_aligned(records, 16);
  return records;
}

Fields<Partials> add_partials(Plan& plan, const std::string& name, const Expr& slots, const Expr& cuts,
                              const Expr& rows, const Expr& row_items) {
  const Buffer& sums = plan.add_scratch(name + "_sums", {{slots, rows, 4 * row_items}, DType::kFloat32});
  const Buffer& weights = plan.add_scratch(name + "_weights", {{slots, rows, 2}, DType::kFloat32});
  plan.require_aligned(sums, 16);
  plan.require_aligned(weights, 8);
  Fields<Partials> partials;
  return partials.set(partials->sums, sums)
      .set(partials->weights, weights)
      .set(partials->cuts, add_records(plan, name + "_cuts", cuts, sizeof(Cut)))
      .set(partials->cut_count, cuts)
      .set(partials->rows, rows)
      .set(partials->row_items, row_items);
}

Expr stream_k_blocks(const Problem& problem, const DeviceInfo& gpu, const StreamK& stream_k) {
  const Tiling& tiling = stream_k.tiling;
  const Expr q_tiles = q_tile_count(problem, tiling.rows) * stream_k.wanted.value();
  const Expr per_tile = min(max(max_kv_tiles(problem) / (tiling.warps / tiling.slices), 1), kMaxBlocksPerTile);
  return min(Expr::sm_count() * blocks_per_sm(tiling, gpu), q_tiles * per_tile);
}

}  // namespace

KernelOptions<Features> features_of(const Problem& problem) {
  return KernelOptions<Features>("Features")
      .set<&Features::is_bf16>(problem.dtype == DType::kBfloat16)
      .set<&Features::dim>(problem.dim.evaluate({}))
      .set<&Features::v_dim>(problem.v_dim.evaluate({}))
      .set<&Features::is_vmapped>(problem.call.mapped_rank > 0)
      .set<&Features::has_mask>(problem.has_mask())
      .set<&Features::has_offsets>(problem.has_offsets())
      .set<&Features::has_small_pages>(has_small_pages(problem))
      .set<&Features::shares_values>(problem.shares_values());
}

std::array<Expr, 3> pool_strides(const Problem& problem, std::string_view name) {
  const Shape all = problem.call.strides_of(name, problem.call.input(name).shape);
  return {all.rbegin()[3], all.rbegin()[2], all.rbegin()[1]};
}

Argument params_of(const Problem& p, int rows, bool is_scheduled, Plan& plan) {
  const Expr q_tiles = q_tile_count(p, rows);
  plan.require(q_tiles < 1 << 26, "batch x heads x q_len is too large for the GPU kernels; split the batch",
               {{"tiles of queries, of which there may be 2^26", q_tiles}});
  plan.require(max_kv_tiles(p) < 1 << 28, "lists must be shorter than 2^25 on a GPU", {{"max_count", p.max_count}});
  plan.require(p.pages * p.page_size / (has_small_pages(p) ? 1 : kTileKeys) < int64_t{1} << 31,
               "the pages must hold fewer than 2^35 tokens, or 2^31 unless page_size is a multiple of 16",
               {{"pages", p.pages}, {"page_size", p.page_size}});
  plan.require(p.kv_heads < 1 << 16, "kv_heads must be below 2^16 on a GPU", {{"kv_heads", p.kv_heads}});
  for (const char* name : {"q", "k_pages", p.v_pages(), "out"}) plan.require_aligned(plan.buffer(name), 16);

  const int block_size = p.has_mask() ? p.block_size : kTileKeys;
  Fields<Params> params;
  features_of(p).set_base_of(params);
  set_tensors(p, plan, params);
  set_strides(p, plan, params);
  if (is_scheduled) {
    const Expr tiles = p.has_offsets() ? q_tiles / max(p.groups(), 1) : 0;
    params.set(params->schedule.counts, add_records(plan, "schedule", 1, sizeof(Counts)))
        .set(params->schedule.tiles, add_records(plan, "short_tiles", tiles, sizeof(Rows)))
        .set(params->schedule.prompts, add_records(plan, "prompts", product(p.batch), sizeof(Prompt)));
  } else {
    params.clear(params->schedule);
  }
  return params.set(params->groups, divisor_fields(p.groups()))
      .set(params->group_heads, divisor_fields(p.group_heads()))
      .set(params->groups_per_kv_head, divisor_fields(p.groups() / p.kv_heads))
      .set(params->q_tiles_per_group, divisor_fields(ceil_div(p.group_rows(), rows)))
      .set(params->page_size, divisor_fields(p.page_size))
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
      .set(params->rule, plan_rule(p, true).fields);
}

void launch_chain(const Problem& p, const DeviceInfo& gpu, const Chain& chain, Plan& plan) {
  std::vector<Launch> launches;
  Fields<AllPartials> all;
  Expr cuts = 0;
  Expr most_rows = 0;
  const auto add_main = [&](int kind, Launch launch, const Expr& slots, const Expr& rows, const Expr& row_items) {
    const Fields<Partials> partials =
        add_partials(plan, kind == 0 ? "stream_k" : "prompt", slots, slots / 2, rows, row_items);
    all.set(all->of[kind], partials);
    cuts = cuts + slots / 2;
    most_rows = max(most_rows, rows);
    launch.args.insert(launch.args.begin(), {chain.params, partials});
    launches.push_back(std::move(launch));
  };

  Fields<Dealing> dealing;
  dealing.set(dealing->entries, p.mapped());
  if (chain.stream_k) {
    const Tiling& tiling = chain.stream_k->tiling;
    const Expr blocks = stream_k_blocks(p, gpu, *chain.stream_k);
    add_main(0,
             {.kernel = chain.stream_k->kernel,
              .grid = {blocks},
              .block = {32 * tiling.warps},
              .smem_bytes = reserved_smem_bytes(tiling, gpu)},
             2 * blocks, min(p.group_rows(), tiling.rows), tiling.slices * tiling.v_dim / 4);
    dealing.set(dealing->tile_rows, tiling.rows).set(dealing->blocks, blocks);
  } else {
    all.clear(all->of[0]);
    dealing.set(dealing->tile_rows, 1).set(dealing->blocks, 0);
  }
  const PromptTiling prompts = chain.prompts ? chain.prompts->tiling : PromptTiling{};
  const Expr most_items = q_tile_count(p, prompts.rows) * (p.kv_len / (prompts.step_keys * kFewestSplitSteps) + 1);
  const Expr slots = chain.prompts ? min(kMostSplitWaves * Expr::sm_count(), most_items) : 0;
  if (chain.prompts) {
    Launch launch = chain.prompts->launch;
    launch.grid = {min(Expr::sm_count(), most_items)};
    add_main(1, launch, slots, min(p.group_rows(), prompts.rows), p.v_dim / 4);
  } else {
    all.clear(all->of[1]);
  }
  dealing.set(dealing->prompt_queries, prompts.fewest_queries)
      .set(dealing->prompt_rows, prompts.fewest_rows)
      .set(dealing->prompt_tile_rows, prompts.rows)
      .set(dealing->step_keys, prompts.step_keys)
      .set(dealing->prompt_blocks, Expr::sm_count())
      .set(dealing->slots, slots)
      .set(dealing->decoding_weight, prompts.decoding_weight);

  if (p.has_offsets() || chain.prompts) {
    const Expr chunks = p.q_len * p.heads * (p.v_dim / 8);
    const Expr clearing = p.has_offsets() ? min(ceil_div(chunks, 16 * kScheduleThreads), Expr::sm_count()) : 0;
    const Argument prompt_cuts = chain.prompts ? Argument(plan.buffer("prompt_cuts")) : Argument(nullptr);
    launches.insert(launches.begin(), {.kernel = chain.schedule,
                                       .grid = {1 + clearing},
                                       .block = {kScheduleThreads},
                                       .args = {chain.params, dealing, prompt_cuts}});
  }
  // All the blocks of the merge run at once. Where many tiles may be cut, a thread takes several items. With one block
  // less than a round number, Cuts that are evenly spaced go to different blocks.
  const Expr resident = kMergeBlocksPerSm * Expr::sm_count();
  const Expr widest = ceil_div(most_rows * (p.v_dim / 4), kMergeThreads);
  const Condition is_crowded = q_tile_count(p, 16) * widest > resident;
  const Expr sharing = min(ceil_div(widest, select(is_crowded, kMergedItems, 1)), kMostMergeBlocks);
  const Expr at_once = resident / max(sharing, 1) - 1;
  launches.push_back({.kernel = chain.merge,
                      .grid = {min(cuts, max(at_once, ceil_div(cuts, 32))), sharing},
                      .block = {kMergeThreads},
                      .args = {chain.params, all}});
  for (Launch& launch : launches) {
    launch.programmatic = chain.programmatic;
    plan.launch(launch);
  }
}

}  // namespace cubind::attention::paged
