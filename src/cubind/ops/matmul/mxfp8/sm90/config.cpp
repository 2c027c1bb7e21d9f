#include "cubind/ops/matmul/mxfp8/sm90/config.h"

#include <algorithm>
#include <limits>

#include "cubind/ops/matmul/mxfp8/backends.h"

namespace cubind::mxfp8 {
namespace sm90 {
namespace {

/// Beyond this many rows, a widened copy of b costs less than widening it again for each 128 of them.
constexpr int kMostSkinnyRows = 512;

constexpr std::array<int64_t, 8> kSplitChoices = {1, 2, 3, 4, 6, 8, 12, 16};

/// Wide tiles load less for each product, and narrow ones leave fewer SMs idle in the last wave.
int best_columns(const Product& problem, int cluster, const DeviceInfo& gpu) {
  const auto cost = [&](int columns) {
    const Expr tiles = problem.batch * ceil_div(problem.m, kTileRows * cluster) * ceil_div(problem.n, columns);
    return (ceil_div(tiles * cluster, gpu.sm_count) * (columns + 48)).known_or(0);
  };
  return std::ranges::min(
      {256, 192, 128}, [](const Expr& one, const Expr& other) { return (one < other).surely(); }, cost);
}

}  // namespace

bool wants_skinny(const Call& call, const Product& problem) {
  const bool is_skinny = (problem.m <= kMostSkinnyRows).surely() && !(problem.n < problem.m).surely();
  // The kernel that serves a colwise b without a copy is slower than the copy, but for few rows.
  return knob(call, "skinny", is_skinny && (!problem.b.colwise || (problem.m <= kTileRows).surely()) ? 1 : 0) == 1;
}

LargeConfig matmul_config(const Call& call, const Product& problem, const DeviceInfo& gpu) {
  const int columns = knob(call, "tile_columns", best_columns(problem, cluster_size(call, problem), gpu));
  const bool aligned = (problem.n * item_bytes(problem.dtype) % 16 == 0).surely();
  const int pieces = aligned ? knob(call, "pieces", 2) : 0;
  return {mainloop_config(call, problem, columns, std::max(pieces, 1) * kTileRows * kPieceRowBytes, 16), pieces};
}

SkinnyConfig skinny_config(const Call& call, const Product& problem, const DeviceInfo& gpu) {
  int rows = 128;
  while (rows > 8 && (problem.m <= rows / 2).surely()) rows /= 2;
  const Expr steps = ceil_div(problem.k, kSkinnyDepth);
  // In the time that an SM takes to load one line of b for a step.
  const auto cost = [&](int64_t warpgroups, int64_t splits) {
    const int64_t lines = 64 * warpgroups;
    const Expr blocks = problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, lines) * splits;
    const Expr merging = splits == 1 ? 0 : 400 + splits * problem.batch * problem.m * problem.n / (16 * gpu.sm_count);
    const Expr block_cost = (ceil_div(steps, splits) + 3) * (std::max<int64_t>(lines, 96) + rows / 2);
    return (ceil_div(blocks, gpu.sm_count) * block_cost + merging).known_or(splits - (warpgroups == 3 ? 1 : 0));
  };
  std::pair<int64_t, int64_t> best;
  Expr least = std::numeric_limits<int64_t>::max();
  // A fourth warpgroup leaves too few registers for the sums of 64 rows.
  for (int64_t usual = rows < 64 ? 4 : 3; usual > 0; --usual) {
    for (const int64_t usual_splits : kSplitChoices) {
      const std::pair tried(call.knob("warpgroups", usual), steps.is_known() ? call.knob("splits", usual_splits) : 1);
      if ((cost(tried.first, tried.second) >= least).surely()) continue;
      least = cost(tried.first, tried.second);
      best = tried;
    }
  }
  const int warpgroups = static_cast<int>(best.first);
  const Expr split_steps = ceil_div(steps, best.second);
  const int stage_bytes = (64 * warpgroups + 2 * rows) * kSkinnyDepth;
  const int fixed_bytes = kBarrierBytes + 64 * warpgroups * kSkinnyCodeBytes;
  // About 96 KiB of b in flight keeps memory busy, and more is slower.
  const int stages = stage_count(call, std::min(kMostStages, 12 / warpgroups), fixed_bytes, stage_bytes);
  // A cluster starts later. Fewer rows are little to load, and with more the tensor cores set the pace.
  const bool shares_a = rows == 64 && ((split_steps >= 32) & (ceil_div(problem.n, 64 * warpgroups) % 2 == 0)).surely();
  return {.rows = rows,
          .warpgroups = warpgroups,
          .cluster = knob(call, "cluster", shares_a ? 2 : 1),
          .stages = stages,
          .splits = ceil_div(steps, split_steps).known().value_or(1),
          .split_steps = split_steps,
          .smem_bytes = fixed_bytes + stages * stage_bytes};
}

}  // namespace sm90

std::vector<Knob> matmul_knobs() {
  std::vector<Knob> knobs = sm90::mainloop_knobs();
  knobs.insert(knobs.end(), {{"tile_columns", {128, 192, 256}},
                             {"pieces", {1, 2, 4}},
                             {"skinny", {0, 1}},
                             {"warpgroups", {1, 2, 3, 4}},
                             {"splits", {sm90::kSplitChoices.begin(), sm90::kSplitChoices.end()}}});
  return knobs;
}

}  // namespace cubind::mxfp8
