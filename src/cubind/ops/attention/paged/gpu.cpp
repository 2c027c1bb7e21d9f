// The Plans of the tuned and portable backends.
#include "cubind/base/parallel.h"
#include "cubind/base/text.h"
#include "cubind/dispatch/smaller_clusters.h"
#include "cubind/ops/attention/paged/backends.h"
#include "cubind/ops/attention/paged/planner.h"

namespace cubind::attention::paged {
namespace {

/// The tuned kernels of one call.
struct Compiler {
  const Problem& problem;
  const DeviceInfo& gpu;
  int64_t overlap;

  [[nodiscard]] Binary compile(std::string_view file, const std::string& kernel, std::vector<Constants> own) const {
    own.insert(own.end(), {features_of(problem).constants(), plan_rule(problem, true).constants});
    return tuned_binary(concat("cubind/ops/attention/paged/", file, ".cuh"), kernel, gpu.arch, own);
  }

  [[nodiscard]] Binary of_warps(const char* kernel, const Tiling& tiling) const {
    const auto [wide_fetch, evicts_first] = tuned_fetching(problem, tiling, gpu);
    return compile("tuned", concat("cubind::attention::paged::", kernel, "<>"),
                   {Constants("Tiling")
                        .set("dim", tiling.dim)
                        .set("v_dim", tiling.v_dim)
                        .set("rows", tiling.rows)
                        .set("warps", tiling.warps)
                        .set("stages", tiling.stages)
                        .set("splits", tiling.splits)
                        .set("slices", tiling.slices)
                        .set("element_bytes", tiling.element_bytes)
                        .set("has_values", tiling.has_values),
                    Constants("Config")
                        .set("smem_bytes", smem_bytes(tiling))
                        .set("overlap", overlap)
                        .set("wide_fetch", wide_fetch)
                        .set("evicts_first", evicts_first)});
  }

  [[nodiscard]] Binary of_prompts(const PromptTiling& tiling) const {
    Constants config("Config");
    config.set("tile_rows", tiling.rows)
        .set("step_keys", tiling.step_keys)
        .set("element_bytes", problem.element_bytes())
        .set("follows_stream_k", !tiling.takes_all);
    if (tiling.is_latent) {
      return compile("sm90/latent", "cubind::attention::paged::attend_latent", {config});
    }
    config.set("box_keys", tiling.box_keys)
        .set("warpgroups", tiling.rows / 64)
        .set("pipelines", 1)
        .set("stages", tiling.stages)
        .set("query_stages", tiling.query_stages)
        .set("queries_in_registers", tiling.queries_in_registers)
        .set("loader_registers", tiling.loader_registers)
        .set("chains_tasks", tiling.chains_tasks)
        .set("ping_pong", true)
        .set("skips_idle_rows", false)
        .set("smem_bytes", tiling.smem_bytes);
    return compile("sm90/prompts", "cubind::attention::paged::attend_prompts", {config});
  }
};

/// The schedule and the merge read their options at run time, so the build's serve every backend.
Chain chain_of(const Argument& params, const DeviceInfo& gpu) {
  const auto find = [&](const char* kernel) {
    return portable_binary(concat("attention/paged_", kernel), kernel, gpu.arch).kernel();
  };
  return {.params = params, .schedule = find("schedule"), .merge = find("merge_cuts")};
}

Argument pool_maps(const Problem& p, int box_keys, const Plan& plan) {
  Fields<PoolMaps> maps;
  if (box_keys == 0) return maps.clear(maps->of);
  for (const bool of_values : {false, true}) {
    const char* name = of_values ? p.v_pages() : "k_pages";
    const auto [page, token, head] = pool_strides(p, name);
    maps.set(maps->of[of_values ? 1 : 0],
             TensorMap{.base = pointer_to(plan.buffer(name)),
                       .shape = {p.pages, p.kv_heads, p.page_size, of_values ? p.v_dim : p.dim},
                       .strides_bytes = {2 * page, 2 * head, 2 * token},
                       .box = {1, 1, box_keys, 64},
                       .swizzle_bytes = 128});
  }
  return maps;
}

void launch_split_kv(const Compiler& compiler, const Expr& splits, const Argument& params, Plan& plan) {
  const Problem& problem = compiler.problem;
  const DeviceInfo& gpu = compiler.gpu;
  const Plan without_steps = plan;
  std::vector<std::pair<Tiling, Launch>> launches;
  const auto add_split = [&](const Tiling& tiling, const Expr& cluster, const Condition& wanted) {
    if (smem_bytes(tiling) > gpu.smem_bytes) return;
    launches.emplace_back(tiling, Launch{.grid = {q_tile_count(problem, tiling.rows) * cluster * wanted.value()},
                                         .block = {32 * tiling.warps},
                                         .cluster = {cluster},
                                         .smem_bytes = reserved_smem_bytes(tiling, gpu),
                                         .programmatic = compiler.overlap != 0,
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
  parallel_for(std::ssize(launches), [&](int64_t at) {
    launches[at].second.kernel = compiler.of_warps("attend_split", launches[at].first).kernel();
  });
  for (const auto& [tiling, launch] : std::span(launches).first(own_count)) plan.launch(launch);
  for (const auto& [tiling, launch] : std::span(launches).subspan(own_count)) {
    Plan alternative = without_steps;
    alternative.launch(launch);
    plan.add_alternative(std::move(alternative));
  }
}

void plan_tuned(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem = make_problem(call);
  const std::optional<PromptTiling> prompts = prompt_tiling(problem, gpu);
  const Expr splits = prompts ? 0 : tuned_splits(problem, gpu);
  const Tiling alone = tuned_tiling(problem, gpu, 1, prompts.has_value());
  const Expr q_tiles = q_tile_count(problem, alone.rows);
  const Compiler compiler{problem, gpu,
                          gpu.arch.sm < 90 ? 0 : call.knob("overlap", usual_overlap(splits, q_tiles, gpu))};
  const Argument params = params_of(problem, alone.rows, problem.has_offsets() || prompts, plan);
  if (!splits.is(0)) launch_split_kv(compiler, splits, params, plan);
  if ((splits == 0).surely_not()) return;

  Chain chain = chain_of(params, gpu);
  chain.programmatic = compiler.overlap != 0;
  if (!prompts || !prompts->takes_all) chain.stream_k = {.tiling = alone, .wanted = splits == 0};
  if (prompts) {
    chain.prompts = {*prompts, {.block = {prompts->threads}, .smem_bytes = prompts->smem_bytes}};
    if (!prompts->is_latent) chain.prompts->launch.args = {pool_maps(problem, prompts->box_keys, plan)};
  }
  parallel_for(2, [&](int64_t at) {
    if (at == 0 && chain.stream_k) chain.stream_k->kernel = compiler.of_warps("attend_stream_k", alone).kernel();
    if (at == 1 && chain.prompts) chain.prompts->launch.kernel = compiler.of_prompts(chain.prompts->tiling).kernel();
  });
  launch_chain(problem, gpu, chain, plan);
}

void plan_portable(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem = make_problem(call);
  const int64_t widest = max(problem.dim, problem.v_dim).evaluate({});
  const int dim = widest <= 64 ? 64 : (widest <= 128 ? 128 : (widest <= 256 ? 256 : kMaxSlices * kSliceDim));
  const Tiling tiling = portable_tiling(dim, problem.element_bytes());
  const char* type = problem.is_fp8() ? "E4m3" : (problem.dtype == DType::kBfloat16 ? "Bf16" : "Fp16");
  Chain chain = chain_of(params_of(problem, tiling.rows, problem.has_offsets(), plan), gpu);
  chain.stream_k = {
      tiling, portable_binary(concat("attention/paged_", type, "_", dim), "portable_stream_k", gpu.arch).kernel()};
  launch_chain(problem, gpu, chain, plan);
}

std::optional<std::string> why_not(const Call& call, const DeviceInfo& gpu) {
  if (auto reason = why_too_old(gpu, 80)) return reason;
  const Problem problem = make_problem(call);
  if (auto reason = why_no_kernel_takes(problem, int64_t{kMaxSlices} * kSliceDim)) return reason;
  if (problem.is_fp8() && !((problem.dim % 16 == 0) & (problem.v_dim % 16 == 0)).surely()) {
    return concat("needs the dims of fp8 pages to be multiples of 16, found ", problem.dim, " and ", problem.v_dim);
  }
  return std::nullopt;
}

}  // namespace

std::vector<GpuBackend> gpu_backends() {
  return {{.name = "tuned", .why_not = why_not, .plan = plan_tuned},
          {.name = "portable", .why_not = why_not, .plan = plan_portable}};
}

}  // namespace cubind::attention::paged
