// The knobs of the skinny kernel, and the rules for their defaults.
#include <algorithm>
#include <limits>

#include "cubind/ops/matmul/shared/sm90/skinny_planner.h"

namespace cubind::mxfp8::sm90 {
namespace {

constexpr std::array kRowChoices = {8, 16, 32, 48, 64, 80, 96, 112, 128};
constexpr std::array kSplitChoices = {1, 2, 3, 4, 6, 8};
/// Beyond this, every block casting its rows costs more than a kernel that casts them once.
constexpr int kMostCastRows = 16;

/// Two blocks of this size fit on an SM.
constexpr int kHalfSmemBytes = 113 * 1024;

bool is_mx(const Product& problem) { return problem.b.scaling == Scaling::kMx; }

/// The least that covers m with this many tiles.
int rows_for(const Expr& m, const Expr& tiles) {
  const Expr each = ceil_div(m, tiles);
  return *std::find_if(kRowChoices.begin(), kRowChoices.end() - 1, [&](int rows) { return (each <= rows).surely(); });
}

Expr block_count(const Product& p, const SkinnyConfig& config) {
  return p.batch * ceil_div(p.m, config.rows) * ceil_div(p.n, 64 * config.warpgroups) * config.splits;
}

/// A cluster of more than two lies within a GPC, which has up to 18 SMs. About 16 of them can be counted on.
Expr usable_sms(const SkinnyConfig& config, const DeviceInfo& gpu) {
  if (config.splits <= 2) return gpu.sm_count;
  return max(Expr(gpu.sm_count) / 18 * (16 / config.splits * config.splits), 1);
}

/// Of registers and shared memory.
bool takes_half_an_sm(const SkinnyConfig& config) {
  return config.warpgroups <= 2 && config.rows * config.warpgroups <= 64 && !config.copies_b;
}

/// In nanoseconds, had memory no limit. A step loads and multiplies, and for MXFP8 widens each line.
Expr skinny_cost(const Product& p, const SkinnyConfig& config, const DeviceInfo& gpu) {
  const int lines = 64 * config.warpgroups;
  const int area = lines * config.rows;
  const int step = is_mx(p) ? lines * 12 / 5 + config.rows / 2 + area / 36 : (lines + config.rows) * 3 / 2 + area / 80;
  const int ends = (takes_half_an_sm(config) ? 1500 : 2000) + area / 12 + (config.splits == 1 ? 0 : 500 + area / 5);
  const Expr block_cost = ceil_div(ceil_div(p.k, kSkinnyDepth), config.splits) * step + ends;
  return (ceil_div(block_count(p, config), usable_sms(config, gpu)) * block_cost)
      .known_or(config.splits - (config.warpgroups == 2 ? 1 : 0));
}

/// The rows, warpgroups and splits, which are the same whether or not a is wide, so that the result is too.
SkinnyConfig cheapest_tiles(const Call& call, const Product& p, const DeviceInfo& gpu) {
  SkinnyConfig tried{.copies_b = !can_read_in_place(p.b, p)};
  SkinnyConfig best;
  Expr least = std::numeric_limits<int64_t>::max();
  const Expr fewest = ceil_div(max(p.m, 1), kRowChoices.back());
  for (const Expr& tiles : {fewest, fewest + 1, fewest * 3}) {
    if (tried.rows > 0 && (p.m <= tiles * 16).surely()) break;
    tried.rows = knob(call, "rows", rows_for(p.m, tiles));
    // Helpers need their registers, and a fourth warpgroup leaves too few for the sums of more than 32 rows.
    const int most_warpgroups = !is_mx(p) || tried.copies_b ? 2 : tried.rows <= 32 ? 4 : 3;
    for (int warpgroups = most_warpgroups; warpgroups > 0; --warpgroups) {
      for (const int splits : kSplitChoices) {
        tried.warpgroups = std::min(knob(call, "warpgroups", warpgroups), most_warpgroups);
        tried.splits = std::min({knob(call, "splits", splits), kMostSplits, gpu.largest_cluster()});
        while (tried.splits > 1 && !(ceil_div(p.k, kSkinnyDepth) >= tried.splits).surely()) --tried.splits;
        const Expr cost = skinny_cost(p, tried, gpu);
        if ((cost >= least).surely()) continue;
        least = cost;
        best = tried;
      }
    }
  }
  return best;
}

/// Sets the teams, the stages and the shared memory.
void choose_pipeline(const Call& call, const Product& p, SkinnyConfig& config) {
  const int lines = 64 * config.warpgroups;
  const int stage_bytes = (lines + config.rows * (is_mx(p) ? 2 : 1)) * kSkinnyDepth;
  const bool has_registers =
      config.warpgroups == 1 || (is_mx(p) && config.warpgroups == 2 && config.rows <= 32 && !config.copies_b);
  // Stages that the knob asks for come first.
  const int asked = knob(call, "stages", 2);
  const bool has_stages =
      asked % 2 == 0 &&
      kBarrierBytes + asked * stage_bytes + (is_mx(p) ? 2 * lines * kSkinnyCodeBytes : 0) <= kHopperSmemBytes;
  config.teams = has_registers && has_stages && !config.shares_sm ? 2 : 1;
  const int scale_bytes = is_mx(p) ? config.teams * lines * kSkinnyCodeBytes
                                   : (config.rows + (p.b.scaling == Scaling::kTiles ? 1 : lines) + 4) * kHeldScales * 4;
  // 64 KiB of b in flight keeps memory busy, and more is slower. Helpers, and many rows, hold a stage longer.
  int wanted = config.warpgroups == 1 ? 8 : config.rows > 32 ? 6 : 4;
  if (config.copies_b) wanted = config.rows > 64 ? 6 : 8;
  const int room = (config.shares_sm ? kHalfSmemBytes : kHopperSmemBytes) - kBarrierBytes - scale_bytes;
  wanted = std::min(wanted, room / stage_bytes) / config.teams * config.teams;
  config.stages = stage_count(call, wanted, kBarrierBytes + scale_bytes, stage_bytes);
  const int result_bytes = config.rows * (config.teams * (lines + 4) + lines) * 4 + kMostSplits * 16;
  // Or the next kernel, which starts early, would put two blocks on some SMs and none on others.
  const int least_bytes = config.shares_sm ? 0 : kHalfSmemBytes;
  const int most_bytes = std::max({result_bytes, config.stages * stage_bytes + scale_bytes, least_bytes});
  config.smem_bytes = round_up(most_bytes, kBarrierBytes).evaluate({}) + kBarrierBytes;
}

}  // namespace

std::vector<Knob> with_skinny_knobs(std::vector<Knob> others) {
  others.insert(others.end(), {{"skinny", {0, 1}},
                               {"rows", {kRowChoices.begin(), kRowChoices.end()}},
                               {"warpgroups", {1, 2, 3, 4}},
                               {"splits", {1, 2, 3, 4, 6, 8, 12, 16}}});
  return others;
}

bool wants_skinny(const Call& call, const Product& p, const DeviceInfo& gpu) {
  // MXFP8's large kernel first widens b in memory, which only many rows repay. The kernel that serves a colwise b
  // without that is slower.
  int most_rows = !is_mx(p) ? 512 : p.b.colwise ? 128 : 1024;
  // Helpers copy b again for each tile of rows, and the large kernels copy it once.
  if (!p.b.colwise && !can_read_in_place(p.b, p)) most_rows = is_mx(p) ? 384 : 64;
  bool is_skinny = (p.m <= most_rows).surely() && !(p.n < p.m).surely();
  if (is_skinny && !is_mx(p) && (p.m > 64).surely()) {
    const Expr waves = ceil_div(p.batch * ceil_div(p.m, 128) * ceil_div(p.n, 128), gpu.sm_count);
    // TMA is slow to fill the rows that a tile lacks.
    const Expr large_cost = waves * ceil_div(p.k, kSkinnyDepth) * (480 + 3 * max(128 - p.m, 0)) + 2500;
    is_skinny = (skinny_cost(p, cheapest_tiles(call, p, gpu), gpu) < large_cost).surely();
  }
  return knob(call, "skinny", is_skinny ? 1 : 0) == 1;
}

SkinnyConfig skinny_config(const Call& call, const Product& p, const DeviceInfo& gpu) {
  SkinnyConfig config = cheapest_tiles(call, p, gpu);
  config.shares_sm = takes_half_an_sm(config) && (block_count(p, config) > usable_sms(config, gpu)).surely();
  choose_pipeline(call, p, config);
  if (!is_mx(p) && config.copies_b) config.a_source = RowSource::kCopy;
  const bool has_aligned_rows = (p.k % 8 == 0).surely();
  if (!is_mx(p) && p.a.is_wide() && (p.m <= kMostCastRows).surely() && has_aligned_rows) {
    config.a_source = RowSource::kCast;
  }
  if (config.copies_b || config.a_source == RowSource::kCast) {
    config.helpers = config.copies_b ? (config.rows > 64 ? 3 : 8) : 4;
    while (config.stages % config.helpers != 0) --config.helpers;
  }
  // More would hold up the loads of the kernel that prepares a.
  if (is_mx(p) || (p.a.is_wide() && config.a_source != RowSource::kCast)) config.early_steps = 2;
  return config;
}

}  // namespace cubind::mxfp8::sm90
