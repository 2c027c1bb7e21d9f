#include "cubind/ops/mxfp8/tuning.h"

#include <algorithm>

namespace cubind::mxfp8 {
namespace {

/// Leaves room for the scales within the 48 KB of static shared memory.
constexpr int kMaxStagedBytes = 32 * 1024;

bool needs_whole_columns(Cast cast, const Problem& problem) {
  return cast == Cast::kQuantize && (problem.options.colwise || problem.options.block_2d);
}

/// The choices for a wide matrix.
Tiling default_tiling(Cast cast, const Problem& problem) {
  const bool whole_sectors = (problem.n % 32 == 0).surely();
  if (!needs_whole_columns(cast, problem)) {
    return {
        .lanes_across = 32, .thread_rows = 2, .warps_across = 4, .warps_down = whole_sectors ? 2 : 1, .staged = false};
  }
  // A tile should fill whole sectors of the scales: swizzled ones lie in squares, and plain ones in rows.
  const bool square = problem.options.swizzled;
  return {.lanes_across = 8,
          .warps_across = square ? 4 : (whole_sectors ? 16 : 8),
          .warps_down = square ? 2 : 1,
          .staged = !whole_sectors};
}

}  // namespace

std::vector<Knob> cast_knobs() {
  return {{"lanes_across", {8, 16, 32}},
          {"thread_rows", {1, 2, 4, 8}},
          {"warps_across", {1, 2, 4, 8, 16}},
          {"warps_down", {1, 2, 4, 8}},
          {"staged", {0, 1}},
          {"load_hint", {0, 1, 2, 3}},
          {"store_hint", {0, 1}}};
}

Tiling tuned_tiling(Cast cast, const Call& call, const Problem& problem) {
  const auto knob = [&](std::string_view name, int otherwise) { return static_cast<int>(call.knob(name, otherwise)); };
  const Tiling usual = default_tiling(cast, problem);
  const bool aligned = (problem.n % vector_length(problem) == 0).surely();
  Tiling tiling{.lanes_across = knob("lanes_across", usual.lanes_across),
                .thread_rows = knob("thread_rows", usual.thread_rows),
                .warps_across = knob("warps_across", usual.warps_across),
                .warps_down = knob("warps_down", usual.warps_down),
                .aligned = aligned,
                .staged = !aligned || knob("staged", usual.staged ? 1 : 0) == 1,
                .load_hint = aligned ? knob("load_hint", usual.load_hint) : 0,
                .store_hint = knob("store_hint", usual.store_hint)};

  // Threads that a narrow matrix would leave idle take more rows instead.
  const auto half_is_idle = [&] { return (problem.n <= tile_columns(tiling, problem) / 2).surely(); };
  for (; tiling.warps_across > 1 && half_is_idle(); tiling.warps_across /= 2) tiling.warps_down *= 2;
  while (tiling.lanes_across > 8 && half_is_idle()) tiling.lanes_across /= 2;

  if (needs_whole_columns(cast, problem)) {
    // A warp holds 32 rows in its registers.
    tiling.lanes_across = std::min(tiling.lanes_across, aligned ? 16 : 8);
    tiling.thread_rows = tiling.lanes_across;
  }
  while (threads(tiling) > 512 || (tiling.staged && threads(tiling) * tiling.thread_rows * 16 > kMaxStagedBytes)) {
    (tiling.warps_down > 1 ? tiling.warps_down : tiling.warps_across) /= 2;
  }
  return tiling;
}

}  // namespace cubind::mxfp8
