// The knobs of the skinny kernel, and the rules for their defaults.
#include <algorithm>
#include <limits>

#include "cubind/ops/matmul/shared/sm90/skinny_planner.h"

namespace cubind::mxfp8::sm90 {
namespace {

constexpr std::array<int64_t, 6> kRowChoices = {8, 16, 32, 64, 96, 128};
constexpr std::array<int64_t, 6> kSplitChoices = {1, 2, 3, 4, 6, 8};
/// Beyond this, every block casting its rows costs more than a kernel that casts them once.
constexpr int kMostCastRows = 16;

bool is_mx(const Product& problem) { return problem.b.scaling == Scaling::kMx; }

/// The tiles are equally full, and as few as can be.
int usual_rows(const Expr& m) {
  const Expr each = ceil_div(m, ceil_div(max(m, 1), kRowChoices.back()));
  for (const int64_t rows : kRowChoices) {
    if ((each <= rows).surely()) return static_cast<int>(rows);
  }
  return kRowChoices.back();
}

/// In the time that an SM takes to load one line of b for a step.
Expr skinny_cost(const Product& p, const SkinnyConfig& config, const DeviceInfo& gpu) {
  const int64_t lines = 64 * config.warpgroups;
  const Expr blocks = p.batch * ceil_div(p.m, config.rows) * ceil_div(p.n, lines) * config.splits;
  const int merging = config.splits == 1 ? 0 : 100 + config.rows * config.warpgroups * 2;
  const Expr steps = ceil_div(ceil_div(p.k, kSkinnyDepth), config.splits);
  const Expr block_cost = (steps + 3) * (std::max<int64_t>(lines, 96) + config.rows / 2) + merging;
  return (ceil_div(blocks, gpu.sm_count) * block_cost).known_or(config.splits - (config.warpgroups == 2 ? 1 : 0));
}

/// Sets the warpgroups and the splits.
void choose_tiles(const Call& call, const Product& p, const DeviceInfo& gpu, SkinnyConfig& config) {
  // Helpers need their registers, and a fourth warpgroup leaves too few for the sums of 64 rows.
  const int most_warpgroups = !is_mx(p) || config.copies_b ? 2 : config.rows < 64 ? 4 : 3;
  const int most_splits = std::min(kMostSplits, gpu.largest_cluster());
  SkinnyConfig tried = config;
  Expr least = std::numeric_limits<int64_t>::max();
  for (int warpgroups = most_warpgroups; warpgroups > 0; --warpgroups) {
    for (const int64_t splits : kSplitChoices) {
      tried.warpgroups = std::min(knob(call, "warpgroups", warpgroups), most_warpgroups);
      tried.splits = std::min(knob(call, "splits", static_cast<int>(splits)), most_splits);
      while (tried.splits > 1 && !(ceil_div(p.k, kSkinnyDepth) >= tried.splits).surely()) --tried.splits;
      const Expr cost = skinny_cost(p, tried, gpu);
      if ((cost >= least).surely()) continue;
      least = cost;
      config = tried;
    }
  }
}

}  // namespace

std::vector<Knob> with_skinny_knobs(std::vector<Knob> others) {
  others.insert(others.end(), {{"skinny", {0, 1}},
                               {"rows", {kRowChoices.begin(), kRowChoices.end()}},
                               {"warpgroups", {1, 2, 3, 4}},
                               {"splits", {1, 2, 3, 4, 6, 8, 12, 16}},
                               {"prefetch_mb", {0, 4, 8, 16, 24}},
                               {"helpers", {3, 4, 5, 7, 8}},
                               {"boxes", {0, 1}}, {"casts_first", {0, 1}}});
  return others;
}

bool wants_skinny(const Call& call, const Product& problem, const DeviceInfo& /*gpu*/) {
  // MXFP8's large kernel first widens b in memory, which only many rows repay.
  const int most_rows = is_mx(problem) ? 1024 : 256;
  const bool is_skinny = (problem.m <= most_rows).surely() && !(problem.n < problem.m).surely();
  // The kernel that serves a colwise b without a copy is slower than the copy, but for few rows.
  return knob(call, "skinny", is_skinny && (!problem.b.colwise || (problem.m <= gemm::kTileRows).surely()) ? 1 : 0) == 1;
}

SkinnyConfig skinny_config(const Call& call, const Product& p, const DeviceInfo& gpu) {
  SkinnyConfig config{.rows = knob(call, "rows", usual_rows(p.m)),
                      .copies_b = !can_read_in_place(p.b, p),
                      .prefetch_bytes = call.knob("prefetch_mb", 16) << 20};
  if (!is_mx(p) && config.copies_b) config.a_source = RowSource::kCopy;
  if (!is_mx(p) && p.a.is_wide() && knob(call, "casts_first", (p.m <= kMostCastRows).surely() ? 0 : 1) == 0) {
    config.a_source = RowSource::kCast;
  }
  config.boxes = knob(call, "boxes", 1);
  choose_tiles(call, p, gpu, config);
  const int lines = 64 * config.warpgroups;
  const int stage_bytes =
      is_mx(p) ? (lines + 2 * config.rows) * kSkinnyDepth : (lines + config.rows) * (kSkinnyDepth + 4);
  const int code_bytes = is_mx(p) ? lines * kSkinnyCodeBytes : 0;
  // About 96 KiB of b in flight keeps memory busy, and more is slower.
  const int wanted = std::min(kMostStages, (config.copies_b ? 16 : 12) / config.warpgroups);
  config.stages = stage_count(call, wanted, kBarrierBytes + code_bytes, stage_bytes);
  const int usual_helpers = config.copies_b && config.rows <= 64 ? 7 : config.a_source == RowSource::kCast ? 4 : 3;
  if (!is_mx(p) || config.copies_b) config.helpers = std::min(config.stages, knob(call, "helpers", usual_helpers));
  // The results take the place of the stages, twice over.
  const int result_bytes = config.rows * (2 * lines + 4) * 4 + kMostSplits * 16;
  const int shared_bytes = std::max(result_bytes, config.stages * stage_bytes + code_bytes);
  config.smem_bytes = round_up(shared_bytes, kBarrierBytes).evaluate({}) + kBarrierBytes;
  return config;
}

}  // namespace cubind::mxfp8::sm90
