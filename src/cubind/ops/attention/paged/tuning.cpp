#include "cubind/ops/attention/paged/tuning.h"

#include <algorithm>

#include "cubind/base/error.h"

namespace cubind::attention::paged {
namespace {

constexpr int64_t kKib = 1024;
/// The driver's share of each block's shared memory, and a kernel's static variables.
constexpr int64_t kReservedBytes = 2 * kKib;
/// Two such blocks fit an SM of Hopper, and one alone keeps enough loads in flight.
constexpr int64_t kUsualRingBytes = 96 * kKib;
/// A block that has no more than this to read is done before a second launch would pay off.
constexpr int64_t kShortShareBytes = 256 * kKib;

/// Of k and v together.
int64_t tile_bytes(int dim) { return int64_t{4} * kTileKeys * dim; }

/// Whether the largest clusters would take more than half the card.
Condition crowds(const Expr& q_tiles, const DeviceInfo& gpu) { return 2 * kMaxSplits * q_tiles > gpu.sm_count; }

}  // namespace

std::vector<Knob> knobs() {
  return {{"splits", {0, 1, 2, 4, 8, 16}},
          {"warps", {2, 4, 8}},
          {"stages", {2, 3, 4, 6}},
          {"overlap", {0, 1, 2}},
          {"wide_fetch", {0, 1}}};
}

Expr q_tile_count(const Problem& problem, int rows) {
  return product(problem.batch) * problem.groups() * ceil_div(problem.group_rows(), rows);
}

Expr max_kv_tiles(const Problem& problem) {
  return problem.has_mask() ? problem.max_count * (problem.block_size / kTileKeys) : problem.kv_len / kTileKeys;
}

int64_t smem_bytes(const Tiling& tiling) {
  const int64_t sums_bytes = int64_t{4} * tiling.rows * (tiling.dim + 8);
  const int64_t warp_bytes = std::max(tiling.stages * tile_bytes(tiling.dim), sums_bytes) + int64_t{8} * tiling.rows;
  const int64_t inbox_bytes = tiling.splits != 1 ? int64_t{6} * tiling.rows * tiling.dim : 0;
  return tiling.warps * warp_bytes + inbox_bytes + 128;
}

int blocks_per_sm(const Tiling& tiling, const DeviceInfo& gpu) {
  // The registers hold eight warps of any of these kernels.
  return static_cast<int>(
      std::clamp<int64_t>((gpu.smem_bytes + kKib) / (smem_bytes(tiling) + kReservedBytes), 1, 8 / tiling.warps));
}

Tiling tuned_tiling(const Problem& problem, const DeviceInfo& gpu, int splits) {
  const auto dim = static_cast<int>(round_up(problem.dim, 64).evaluate({}));
  // The rows of a shard are not known, but few models have more than 16 heads to a KV head.
  const bool few_rows = (problem.group_rows().known_or(problem.q_len.is(1) ? 1 : 32) <= 16).surely();
  Tiling tiling{.dim = dim,
                .rows = few_rows || dim > 128 ? 16 : 32,
                .warps = static_cast<int>(problem.call.knob("warps", dim == 256 ? 2 : 4)),
                .splits = splits};
  tiling.stages = static_cast<int>(std::clamp<int64_t>(kUsualRingBytes / (tiling.warps * tile_bytes(dim)), 2, 6));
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
  if (const Tiling& tiling = wanted > 1 ? clustered : alone; !fits(tiling)) {
    throw InvalidArgument(problem.call.op, ": config gives ", tiling.warps, " warps ", tiling.stages,
                          " stages each, which need ", smem_bytes(tiling), " bytes of shared memory, but the card has ",
                          gpu.smem_bytes, "; lower warps or stages");
  }
  if (wanted >= 0) return wanted;

  // As many as leave each block an SM of its own, and each warp a tile.
  const Expr q_tiles = max(q_tile_count(problem, alone.rows), 1);
  const Expr tiles = max_kv_tiles(problem);
  const Expr room = min(gpu.sm_count / q_tiles, tiles / alone.warps);
  const auto is_short = [&](const Expr& blocks) { return tiles * tile_bytes(alone.dim) <= blocks * kShortShareBytes; };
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

int usual_overlap(const Expr& splits, const Expr& q_tiles, const DeviceInfo& gpu) {
  // Where the largest clusters take most of the card, a next kernel that starts at once costs 5%.
  return ((splits == kMaxSplits) & crowds(q_tiles, gpu)).surely() ? 1 : 2;
}

}  // namespace cubind::attention::paged
