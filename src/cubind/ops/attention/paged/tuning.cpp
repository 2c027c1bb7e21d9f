#include "cubind/ops/attention/paged/tuning.h"

#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/ops/attention/shared/latent.cuh"

namespace cubind::attention::paged {
namespace {

constexpr int64_t kKib = 1024;
/// The driver's share of each block's shared memory, and a kernel's static variables.
constexpr int64_t kReservedBytes = 2 * kKib;
/// Two such blocks fit an SM of Hopper.
constexpr int64_t kLongRingBytes = 96 * kKib;
/// This keeps memory busy. More only pays in short calls, and where a block waits for its warps in each step.
constexpr int64_t kShortRingBytes = 48 * kKib;
/// A block that has no more than this to read is done before a second launch would pay off.
constexpr int64_t kShortShareBytes = 256 * kKib;

/// Of a warp's k and v together.
int64_t tile_bytes(const Tiling& tiling) {
  const auto row_bytes = [&](int64_t dim) { return (dim * tiling.element_bytes + 127) / 128 * 128; };
  return kTileKeys * (row_bytes(tiling.dim) + tiling.has_values * row_bytes(tiling.v_dim));
}

int padded(const Expr& dim) { return static_cast<int>(round_up(dim, 64).evaluate({})); }

/// Of a head group. Those of a shard are not known, but few models have more than 16 heads to a KV head.
Expr likely_rows(const Problem& problem) {
  return problem.has_offsets() ? problem.group_heads().known_or(1)
                               : problem.group_rows().known_or(problem.q_len.is(1) ? 1 : 32);
}

/// The largest box of TMA that lies in one page and in one step, if it covers the eight rows of a swizzle.
int box_keys_of(const Problem& problem, int step_keys) {
  if (problem.is_fp8() || !(problem.pages > 0).surely()) return 0;
  for (int keys = step_keys; keys >= 8; keys /= 2) {
    if ((problem.page_size % keys == 0).surely()) return keys;
  }
  return 0;
}

/// Fills what only the kernel for dims up to 256 has.
void fit_whole_tiles(const Problem& problem, const DeviceInfo& gpu, PromptTiling& tiling) {
  const int dim = padded(max(problem.dim, problem.v_dim));
  tiling.step_keys = dim <= 128 ? 128 : 64;
  // At dim 64 the softmax is the bound, and a third warpgroup hides more of it.
  tiling.rows = dim == 64 ? 192 : 128;
  tiling.threads = 2 * tiling.rows + 128;
  tiling.box_keys = box_keys_of(problem, tiling.step_keys);
  // As in attention. It leaves room for one more tile of keys, but the loader needs those registers to widen fp8.
  tiling.queries_in_registers = dim == 128 && problem.call.knob("q_in_registers", problem.is_fp8() ? 0 : 1) != 0;
  const bool is_tight = tiling.queries_in_registers || padded(problem.v_dim) > 128;
  tiling.loader_registers = dim == 64 ? 32 : (is_tight ? 40 : 56);
  tiling.chains_tasks = dim <= 128;
  tiling.query_stages = tiling.chains_tasks && !tiling.queries_in_registers ? 2 : 1;
  const int64_t fixed_bytes = int64_t{2} * tiling.query_stages * tiling.rows * dim + 2 * kKib;
  const int64_t stage_bytes = int64_t{2} * tiling.step_keys * dim;
  tiling.stages = static_cast<int>(std::min<int64_t>((gpu.smem_bytes - fixed_bytes) / stage_bytes, 8));
  tiling.smem_bytes = fixed_bytes + tiling.stages * stage_bytes;
}

/// Whether the largest clusters would take more than half the card.
Condition crowds(const Expr& q_tiles, const DeviceInfo& gpu) { return 2 * kMaxSplits * q_tiles > gpu.sm_count; }

}  // namespace

std::vector<Knob> knobs() {
  return {{"splits", {0, 1, 2, 4, 8, 16}}, {"warps", {2, 4, 8}},
          {"stages", {2, 3, 4, 6}},        {"overlap", {0, 1, 2}},
          {"wide_fetch", {0, 1}},          {"evict_first", {0, 1}},
          {"prompts", {0, 1, 2}},          {"decoding_weight", {0, 8, 12, 16, 24}},
          {"q_in_registers", {0, 1}}};
}

Expr q_tile_count(const Problem& problem, int rows) {
  if (problem.has_offsets()) {
    return problem.mapped() * problem.groups() * (problem.batch.back() + problem.group_rows() / rows);
  }
  return product(problem.batch) * problem.groups() * ceil_div(problem.group_rows(), rows);
}

Expr max_kv_tiles(const Problem& problem) {
  return problem.has_mask() ? problem.max_count * (problem.block_size / kTileKeys)
                            : ceil_div(problem.kv_len, kTileKeys);
}

int64_t smem_bytes(const Tiling& tiling) {
  const int64_t sums_bytes = int64_t{4} * tiling.rows * (tiling.v_dim + 8);
  const int64_t warp_bytes = std::max(tiling.stages * tile_bytes(tiling), sums_bytes) + int64_t{8} * tiling.rows;
  const int64_t inbox_bytes = tiling.splits != 1 ? int64_t{6} * tiling.rows * tiling.v_dim : 0;
  const int64_t exchange_bytes = tiling.slices > 1 ? 2 * kKib * tiling.slices : 0;
  return tiling.warps * warp_bytes + inbox_bytes + exchange_bytes + 128;
}

int blocks_per_sm(const Tiling& tiling, const DeviceInfo& gpu) {
  // The registers hold eight warps of any of these kernels.
  return static_cast<int>(
      std::clamp<int64_t>((gpu.smem_bytes + kKib) / (smem_bytes(tiling) + kReservedBytes), 1, 8 / tiling.warps));
}

int64_t reserved_smem_bytes(const Tiling& tiling, const DeviceInfo& gpu) {
  const int64_t share_of_one_more = (gpu.smem_bytes + kKib) / (blocks_per_sm(tiling, gpu) + 1);
  return std::max(smem_bytes(tiling), tiling.splits == 1 ? share_of_one_more : 0);
}

Tiling tuned_tiling(const Problem& problem, const DeviceInfo& gpu, int splits, bool beside_prompts) {
  const int widest = padded(max(problem.dim, problem.v_dim));
  const int slices = widest > 256 ? (widest + kSliceDim - 1) / kSliceDim : 1;
  const Expr rows = likely_rows(problem);
  const int usual_warps = (widest == 256 ? 2 : 4) * (beside_prompts ? 2 : 1);
  Tiling tiling{.dim = slices > 1 ? kSliceDim : padded(problem.dim),
                .v_dim = slices > 1 ? kSliceDim : padded(problem.shares_values() ? problem.dim : problem.v_dim),
                .rows = (rows <= 16).surely() || widest > 128 ? 16 : 32,
                .warps = slices > 1 ? slices : static_cast<int>(problem.call.knob("warps", usual_warps)),
                .splits = splits,
                .slices = slices,
                .element_bytes = problem.element_bytes(),
                .has_values = problem.shares_values() ? 0 : 1};
  const bool is_short = slices == 1 && !beside_prompts && (splits == 1 || splits == kMaxSplits);
  const int64_t ring_bytes =
      std::min(is_short ? kShortRingBytes : kLongRingBytes, gpu.smem_bytes - 8 * kKib * (slices > 1 ? 1 : 0)) *
      (beside_prompts && slices == 1 ? 2 : 1);
  const int most_stages = problem.is_fp8() || slices > 1 ? 4 : 6;
  tiling.stages =
      static_cast<int>(std::clamp<int64_t>(ring_bytes / (tiling.warps * tile_bytes(tiling)), 2, most_stages));
  // The largest clusters all run at once only if an SM holds two blocks.
  while (splits != 1 && tiling.stages > 2 && blocks_per_sm(tiling, gpu) == 1) --tiling.stages;
  tiling.stages = static_cast<int>(problem.call.knob("stages", tiling.stages));
  return tiling;
}

Expr tuned_splits(const Problem& problem, const DeviceInfo& gpu) {
  const Tiling alone = tuned_tiling(problem, gpu, 1);
  const Tiling clustered = tuned_tiling(problem, gpu, kAnySplits);
  const auto fits = [&](const Tiling& tiling) { return smem_bytes(tiling) + kKib <= gpu.smem_bytes; };
  const int64_t wanted = problem.call.knob("splits", -1);
  if (wanted > gpu.largest_cluster()) {
    throw InvalidArgument(problem.call.op, ": config sets splits to ", wanted, ", but the clusters of sm_", gpu.arch.sm,
                          " allow at most ", gpu.largest_cluster());
  }
  const bool may_split = !problem.has_offsets() && alone.slices == 1;
  if (wanted > 0 && !may_split) {
    throw InvalidArgument(problem.call.op, ": config sets splits to ", wanted,
                          ", but only stream-K serves q_offsets and dims past 256; set it to 0");
  }
  if (const Tiling& tiling = wanted > 1 ? clustered : alone; !fits(tiling)) {
    throw InvalidArgument(problem.call.op, ": config gives ", tiling.warps, " warps ", tiling.stages,
                          " stages each, which need ", smem_bytes(tiling), " bytes of shared memory, but the card has ",
                          gpu.smem_bytes, "; lower warps or stages");
  }
  if (wanted >= 0) return wanted;
  if (!may_split) return 0;

  // As many as leave each block an SM of its own, and each warp a tile.
  const Expr q_tiles = max(q_tile_count(problem, alone.rows), 1);
  const Expr tiles = max_kv_tiles(problem);
  const Expr room = min(gpu.sm_count / q_tiles, tiles / alone.warps);
  const auto is_short = [&](const Expr& blocks) { return tiles * tile_bytes(alone) <= blocks * kShortShareBytes; };
  Expr splits = 1;
  for (int half = 1; fits(clustered) && half < gpu.largest_cluster(); half *= 2) {
    Condition doubles = room >= 2 * half;
    // A short call is slower with the largest clusters on most of the card than with clusters half their size.
    if (2 * half == kMaxSplits) doubles = doubles & !(is_short(half) & crowds(q_tiles, gpu));
    splits = splits + half * doubles.value();
  }
  // Fixed shares suit a call that is short, or that fills the card once with query tiles that are likely to be alike.
  // Selections mostly have one length; whole sequences do not.
  const Condition alike = Condition(problem.has_mask()) | (product(problem.batch) == 1);
  const Condition fills =
      (4 * q_tiles * splits >= 3 * gpu.sm_count) & (q_tiles <= blocks_per_sm(alone, gpu) * gpu.sm_count);
  return splits * (is_short(splits) | (alike & fills)).value();
}

Fetching tuned_fetching(const Problem& problem, const Tiling& tiling, const DeviceInfo& gpu) {
  const bool is_hopper = gpu.arch.sm == 90;
  const bool has_long_keys = (problem.dim * tiling.element_bytes > 128).surely();
  const bool is_wide = problem.call.knob("wide_fetch", !is_hopper && has_long_keys ? 1 : 0) != 0;
  const bool is_read_again = ((likely_rows(problem) > tiling.rows) | (problem.groups() > problem.kv_heads)).surely();
  return {is_wide, !is_wide && problem.call.knob("evict_first", is_hopper && !is_read_again ? 1 : 0) != 0};
}

std::optional<PromptTiling> prompt_tiling(const Problem& problem, const DeviceInfo& gpu) {
  const int64_t mode = problem.call.knob("prompts", problem.call.knob("splits", -1) < 0 ? 1 : 0);
  if (gpu.arch.sm != 90 || mode == 0 || problem.has_mask() || problem.call.mapped_rank > 0) return std::nullopt;
  PromptTiling tiling;
  tiling.is_latent = problem.shares_values() && !problem.is_fp8() && problem.v_dim.is(kLatentValues) &&
                     (problem.dim.is(kLatentValues) || problem.dim.is(kLatentValues + 64));
  if (tiling.is_latent) {
    tiling.fewest_queries = 1;
    tiling.fewest_rows = 17;
    tiling.rows = tiling.step_keys = 64;
    tiling.threads = kLatentThreads;
    tiling.smem_bytes = kLatentSmemBytes;
  } else if (padded(max(problem.dim, problem.v_dim)) <= 256) {
    // In a mix, stream-K has tiles of 16 rows, and reads the keys once for each.
    tiling.fewest_queries = problem.has_offsets() ? 2 : 9;
    tiling.fewest_rows = problem.has_offsets() ? 33 : 65;
    tiling.decoding_weight = static_cast<int>(problem.call.knob("decoding_weight", 12));
    fit_whole_tiles(problem, gpu, tiling);
  } else {
    return std::nullopt;
  }
  if (mode == 2) tiling.fewest_queries = tiling.fewest_rows = 1;
  const Expr queries = problem.has_offsets() ? 1 : problem.q_len;
  const Expr rows = queries * problem.group_heads().known_or(1);
  tiling.takes_all = ((queries >= tiling.fewest_queries) & (rows >= tiling.fewest_rows)).surely();
  const Condition may_take = (problem.q_len >= tiling.fewest_queries) & (problem.group_rows() >= tiling.fewest_rows);
  if (!tiling.takes_all && (!problem.has_offsets() || may_take.surely_not())) return std::nullopt;
  return tiling;
}

int usual_overlap(const Expr& splits, const Expr& q_tiles, const DeviceInfo& gpu) {
  // Where the largest clusters take most of the card, a next kernel that starts at once costs 5%.
  return ((splits == kMaxSplits) & crowds(q_tiles, gpu)).surely() ? 1 : 2;
}

}  // namespace cubind::attention::paged
