// The Plans of the indexer. params.cuh declares the arguments.
#include <algorithm>
#include <bit>

#include "cubind/base/text.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/ops/attention/indexer/backends.h"
#include "cubind/ops/attention/indexer/params.cuh"

namespace cubind::attention::indexer {
namespace {

/// The queries whose scores are in memory together: two waves of Hopper's widest tiles.
constexpr int kChunkRows = 2 * 132 * 8;
/// Chunks grow beyond that only to stay this few.
constexpr int kMostChunks = 1024;
/// A Plan for any q_len has this many, of which those that are not needed launch nothing.
constexpr int kSymbolicChunks = 64;

Argument params_of(const Problem& p, Plan& plan) {
  plan.require(p.batch * p.q_len < int64_t{1} << 31, "batch x q_len must be below 2^31 on a GPU; split the batch",
               {{"batch", p.batch}, {"q_len", p.q_len}});
  for (const char* name : {"q", "k"}) plan.require_aligned(plan.buffer(name), 16);
  Fields<Params> params;
  return params.set(params->q, plan.buffer("q"))
      .set(params->k, plan.buffer("k"))
      .set(params->weights, plan.buffer("weights"))
      .set(params->starts, plan.find("starts"))
      .set(params->ends, plan.find("ends"))
      .set(params->q_len, p.q_len)
      .set(params->kv_len, p.kv_len)
      .set(params->heads, p.heads)
      .set(params->dim, p.dim)
      .set(params->top_k, p.top_k);
}

Kernel built_kernel(const std::string& name, const DeviceInfo& gpu) {
  return portable_binary("attention/indexer", name, gpu.arch).kernel();
}

/// Cuts the keys of each task until the card is full, but leaves each block a few tiles.
Dim3 filling_grid(const Expr& tasks, const Expr& keys, int blocks_per_sm) {
  return {tasks, max(min(Expr::sm_count() * blocks_per_sm / max(tasks, 1), keys / (4 * kTileKeys)), 1)};
}

/// The launch that writes the scores of a chunk with so many queries, but for its last argument.
using Scoring = std::function<Launch(const Expr& queries)>;

void plan_chunks(const Problem& p, const DeviceInfo& gpu, const Argument& params, const Scoring& scoring, Plan& plan) {
  Expr queries = max(kChunkRows / max(p.batch.known_or(1), 1) / 8, 1) * 8;
  int64_t chunks = kSymbolicChunks;
  if (p.q_len.is_known()) {
    queries = min(max(queries, round_up(ceil_div(p.q_len, kMostChunks), 64)), p.q_len);
    chunks = ceil_div(p.q_len, queries).evaluate({});
  } else {
    queries = queries + ceil_div(p.q_len, kSymbolicChunks);
  }
  const Expr pitch = round_up(p.kv_len, kTileKeys);
  const Buffer& scores = plan.add_scratch("scores", {{p.batch, queries, pitch}, DType::kFloat32});
  plan.require_aligned(scores, 16);
  const Kernel select = built_kernel("select_best", gpu);
  for (int64_t at = 0; at < chunks; ++at) {
    const Expr first = min(queries * at, p.q_len);
    const Expr count = min(queries, p.q_len - first);
    Fields<Chunk> chunk;
    chunk.set(chunk->scores, scores).set(chunk->first_query, first).set(chunk->queries, count).set(chunk->pitch, pitch);
    if (!(p.kv_len <= p.top_k).surely()) {
      Launch launch = scoring(count * (p.kv_len > p.top_k).value());
      launch.args.emplace_back(chunk);
      plan.launch(launch);
    }
    plan.launch({.kernel = select,
                 .grid = {p.batch * count},
                 .block = {kSelectThreads},
                 .args = {params, chunk, plan.buffer("indices")}});
  }
}

void plan_tuned_top_k(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem p = make_problem(call);
  const Argument params = params_of(p, plan);
  const auto heads = static_cast<int>(std::bit_ceil(static_cast<unsigned>(max(p.heads, 8).evaluate({}))));
  const int columns = (p.q_len * heads <= 128).surely() ? 64 : 256;
  const int group_queries = columns / heads;
  const auto map_of = [&](const char* name, Shape shape, std::vector<int64_t> box) {
    return TensorMap{
        .base = pointer_to(plan.buffer(name)), .shape = std::move(shape), .box = std::move(box), .swizzle_bytes = 128};
  };
  Fields<TensorMaps> maps;
  maps.set(maps->q, map_of("q", {p.batch, p.q_len, p.heads, p.dim}, {1, group_queries, heads, 64}))
      .set(maps->k, map_of("k", {p.batch, p.kv_len, p.dim}, {1, kTileKeys, 64}));
  const std::string name =
      concat("cubind::attention::indexer::score_tiles<cubind::device::", p.dtype == DType::kBfloat16 ? "Bf16" : "Fp16",
             ", ", heads, ", ", columns, ">");
  const Kernel kernel = tuned_binary("cubind/ops/attention/indexer/sm90.cuh", name, gpu.arch).kernel();
  const auto scoring = [&](const Expr& queries) {
    return Launch{.kernel = kernel,
                  .grid = filling_grid(p.batch * ceil_div(queries, 2 * group_queries), p.kv_len, 2),
                  .block = {384},
                  .smem_bytes = (2 * columns + kKeyStages * kTileKeys) * 2 * kDim + 1024,
                  .args = {maps, params}};
  };
  plan_chunks(p, gpu, params, scoring, plan);
}

void plan_portable_top_k(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem p = make_problem(call);
  const Argument params = params_of(p, plan);
  const Kernel kernel = built_kernel(concat("score_candidates_", p.dtype), gpu);
  const auto scoring = [&](const Expr& queries) {
    return Launch{.kernel = kernel,
                  .grid = filling_grid(p.batch * queries, p.kv_len, 4),
                  .block = {kListThreads},
                  .smem_bytes = kScoresSmemBytes,
                  .args = {params}};
  };
  plan_chunks(p, gpu, params, scoring, plan);
}

void plan_scores(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem p = make_problem(call);
  plan.launch({.kernel = built_kernel(concat("score_listed_", p.dtype), gpu),
               .grid = filling_grid(p.batch * p.q_len, p.top_k, 4),
               .block = {kListThreads},
               .smem_bytes = kScoresSmemBytes,
               .args = {params_of(p, plan), plan.buffer("indices"), plan.buffer("scores")}});
}

void plan_gradients(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem p = make_problem(call);
  const Buffer& sums = plan.add_scratch("dk_sums", {{p.batch, p.kv_len, kDim}, DType::kFloat32});
  const Buffer& dk = plan.buffer("dk");
  plan.require_aligned(sums, 16);
  for (const char* name : {"dq", "dk"}) plan.require_aligned(plan.buffer(name), 4);
  plan.fill(sums, 0.0);
  Fields<Gradients> gradients;
  gradients.set(gradients->d_scores, plan.buffer("d_scores"))
      .set(gradients->dq, plan.buffer("dq"))
      .set(gradients->dk_sums, sums)
      .set(gradients->d_weights, plan.buffer("d_weights"));
  plan.launch({.kernel = built_kernel(concat("score_gradients_", p.dtype), gpu),
               .grid = {p.batch * p.q_len},
               .block = {kListThreads},
               .smem_bytes = kGradientsSmemBytes,
               .args = {params_of(p, plan), plan.buffer("indices"), gradients}});
  plan.launch({.kernel = built_kernel(concat("round_dk_", p.dtype), gpu),
               .grid = {ceil_div(dk.size() / 2, kRoundThreads)},
               .block = {kRoundThreads},
               .args = {sums, dk, i64(dk.size() / 2), i32(p.dim)}});
}

std::optional<std::string> why_not(const Call& call, const DeviceInfo& gpu) {
  if (auto reason = why_too_old(gpu, 80)) return reason;
  const Problem p = make_problem(call);
  if (p.dtype == DType::kFloat32) return "needs bfloat16 or float16, found float32";
  if (!p.heads.is_known() || !((p.heads <= kMaxHeads) & (p.dim <= kDim) & (p.dim % 8 == 0)).surely()) {
    return concat("needs at most ", kMaxHeads, " heads, and a dim that is a multiple of 8 up to ", kDim, ", found ",
                  p.heads, " and ", p.dim);
  }
  if (call.op.ends_with(".backward") && call.flag("deterministic")) {
    return "adds up dk in no fixed order, and the framework is set to be deterministic";
  }
  return std::nullopt;
}

std::optional<std::string> why_not_hopper(const Call& call, const DeviceInfo& gpu) {
  if (gpu.arch.sm != 90) return concat("needs a Hopper card (sm_90), found sm_", gpu.arch.sm);
  return why_not(call, gpu);
}

/// Lists are bound by their gathering, so one set of kernels serves every card.
std::vector<GpuBackend> under_both_names(void (*plan)(const Call&, const DeviceInfo&, Plan&)) {
  return {{.name = "tuned", .why_not = why_not, .plan = plan}, {.name = "portable", .why_not = why_not, .plan = plan}};
}

}  // namespace

std::vector<GpuBackend> top_k_backends() {
  return {{.name = "tuned", .why_not = why_not_hopper, .plan = plan_tuned_top_k},
          {.name = "portable", .why_not = why_not, .plan = plan_portable_top_k}};
}

std::vector<GpuBackend> scores_backends() { return under_both_names(plan_scores); }
std::vector<GpuBackend> gradients_backends() { return under_both_names(plan_gradients); }

}  // namespace cubind::attention::indexer
