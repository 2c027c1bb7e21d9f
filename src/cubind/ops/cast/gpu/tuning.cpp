#include "cubind/ops/cast/gpu/tuning.h"

#include <algorithm>

namespace cubind::mxfp8 {
namespace {

/// Leaves room for the scales within the 48 KB of static shared memory.
constexpr int kMaxStagedBytes = 32 * 1024;
/// Any card has this much shared memory for the tile of a norm.
constexpr int kMaxTileBytes = 64 * 1024;

/// Every card with clusters can run those of this size.
constexpr int kUsualMaxCluster = 8;
/// The most shared memory that a norm needs beside its tile, if it stages no stores.
constexpr int kNormStaticBytes = 24 * 1024;
constexpr int kRegistersPerSm = 65536;
/// The offsets of a thread's rows then fit in its instructions.
constexpr int kMaxFixedWidth = 65536;

/// Elements, from which a second launch takes less time than writing scales one by one.
constexpr int kFewestToTurn = 1 << 25;

bool needs_whole_columns(Cast cast, const Problem& problem) {
  const Options& options = problem.options;
  return options.grouped || problem.form.dbias || (cast != Cast::kDequantize && (options.colwise || options.block_2d));
}

/// The vectors that a thread loads for each place in its tile.
int operand_count(const Form& form) {
  return (form.backward && form.activation != Activation::kNone ? 2 : 1) + (form.gated ? 1 : 0);
}

int tile_bytes(const Tiling& tiling) { return tiling.tiles * threads(tiling) * tiling.thread_rows * 16; }

/// A prologue leaves fewer instructions for finding the tile, so a thread takes more rows. It also computes for longer
/// between loads, so thread blocks are smaller, and more of them are resident on an SM.
Tiling with_prologue(Tiling tiling, Cast cast, const Problem& problem) {
  const int operands = operand_count(problem.form);
  if (!needs_whole_columns(cast, problem)) {
    const Form& form = problem.form;
    const bool is_long = form.activation == Activation::kGelu && !form.gated;
    tiling.thread_rows = problem.is_norm() ? 8 : (operands == 1 ? 4 : 2) * (is_long ? 2 : 1);
  } else if (problem.form.dbias || problem.options.swizzled) {
    // A taller tile leaves fewer sums to add up.
    const bool is_wide = operands == 1 && problem.form.dbias && problem.options.colwise;
    tiling.warps_across = operands > 2 ? 2 : (is_wide ? 8 : 4);
    tiling.warps_down = operands == 1 && problem.form.dbias && !is_wide ? 4 : 2;
  } else {
    tiling.warps_across = operands == 1 ? 8 : 4;
  }
  return tiling;
}

/// Widens the tiles of a norm until a cluster of them holds a row, and gives its size. 0 means that none does.
int span_rows(Tiling& tiling, const Call& call, const Problem& problem, const DeviceInfo& gpu, int limit) {
  const std::optional<int64_t> n = problem.covered(problem.n).known();
  const auto wanted = limit > 0 ? limit : static_cast<int>(call.knob("cluster", -1));
  if (!n || *n == 0 || wanted == 0) return 0;
  const int warp_columns = vector_length(problem) * tiling.lanes_across;
  const int step = std::max(1, kPaddedSide / warp_columns);
  const auto warps_in = [&](int cluster) {
    const Expr warps = ceil_div(*n, cluster * tiling.tiles * warp_columns);
    // Such tiles write whole words of scales, and their corners are those of the squares of swizzled ones.
    return (cluster * tiling.tiles > 1 || problem.options.swizzled ? round_up(warps, step) : warps).evaluate({});
  };
  const int largest = limit > 0 ? limit : std::min(std::max(wanted, kUsualMaxCluster), gpu.largest_cluster());
  const bool holds_columns = needs_whole_columns(Cast::kNorm, problem);
  // With few warps to a thread block, an SM has others to run while one waits for its cluster.
  const int64_t enough_warps = holds_columns ? 8 : 4;
  if (holds_columns && !tiling.staged && warps_in(kUsualMaxCluster) > enough_warps) tiling.tiles = 2;
  const int64_t room_bytes = tiling.staged ? kMaxStagedBytes : gpu.smem_bytes - kNormStaticBytes;
  const int64_t warps_limit = std::min<int64_t>(32, room_bytes / 32 / 16 / tiling.thread_rows) / tiling.tiles;
  // Whole tiles take far fewer instructions.
  const auto cost = [&](int cluster) -> int64_t {
    if (wanted > 0) return cluster;
    const bool is_whole = *n == cluster * tiling.tiles * warps_in(cluster) * warp_columns;
    return std::max(warps_in(cluster), enough_warps) * (is_whole ? 1 : 2);
  };
  int cluster = 0;
  for (int size = std::clamp(wanted, 1, largest); size <= largest; ++size) {
    if (warps_in(size) <= warps_limit && (cluster == 0 || cost(size) < cost(cluster))) cluster = size;
  }
  if (cluster == 0) {
    tiling.tiles = 1;
    return 0;
  }
  tiling.warps_across = static_cast<int>(warps_in(cluster));
  const bool may_stack = cluster == 1 && !problem.options.grouped;
  tiling.warps_down = may_stack && tiling.warps_across <= 2 ? 4 / tiling.warps_across : 1;
  return static_cast<int>(ceil_div(*n, tiling.tiles * tile_columns(tiling, problem)).evaluate({}));
}

/// The choices for a wide matrix.
Tiling default_tiling(Cast cast, const Problem& problem) {
  const bool whole_sectors = (problem.n % 32 == 0).surely();
  if (!needs_whole_columns(cast, problem)) {
    return {
        .lanes_across = 32, .thread_rows = 2, .warps_across = 4, .warps_down = whole_sectors ? 2 : 1, .staged = false};
  }
  // A tile should fill whole sectors of the scales: swizzled ones lie in squares, and plain ones in rows. With rows
  // that end inside a sector, it matters more that a tile is wide.
  const bool square = problem.options.swizzled && whole_sectors;
  return {.lanes_across = 8,
          .warps_across = square ? 4 : (whole_sectors ? 16 : 8),
          .warps_down = square ? 2 : 1,
          .staged = !whole_sectors,
          .store_hint = !whole_sectors && problem.options.rowwise && problem.options.colwise ? 1 : 0};
}

/// A thread block takes a 2D block of blockwise fp8, whatever the knobs say.
void make_square(Tiling& tiling, const Call& call, const Problem& problem) {
  constexpr int kSide = cubind::fp8::kBlock;
  tiling.square = true;
  tiling.lanes_across = kSide / vector_length(problem);
  const bool may_be_short = tiling.lanes_across < 32;
  tiling.thread_rows = may_be_short && call.knob("thread_rows", operand_count(problem.form) > 2 ? 4 : 8) <= 4 ? 4 : 8;
  tiling.warps_across = 1;
  tiling.warps_down = kSide * tiling.lanes_across / 32 / tiling.thread_rows;
  tiling.transposed_aligned = problem.options.colwise && (problem.transposed_length() % 16 == 0).surely();
  // Its rows are short, so stores that end inside a sector gain nothing from a stage.
  tiling.staged = !tiling.aligned || call.knob("staged", 0) == 1;
}

Tiling tuned_tiling(Cast cast, const Call& call, const Problem& problem, int halves) {
  const auto knob = [&](std::string_view name, int otherwise) { return static_cast<int>(call.knob(name, otherwise)); };
  Tiling usual = default_tiling(cast, problem);
  if (problem.has_prologue()) usual = with_prologue(usual, cast, problem);
  const bool holds_both_halves = problem.form.gated && problem.form.backward && halves == 1;
  // It computes twice as much for each result, and so has still fewer instructions for finding the tile.
  if (holds_both_halves && !needs_whole_columns(cast, problem)) {
    usual = {.lanes_across = 16, .thread_rows = 8, .warps_across = 2, .warps_down = 2, .staged = false};
  }
  const bool aligned = (problem.n % (vector_length(problem) * (holds_both_halves ? 2 : 1)) == 0).surely();
  Tiling tiling{.lanes_across = knob("lanes_across", usual.lanes_across),
                .thread_rows = knob("thread_rows", usual.thread_rows),
                .warps_across = knob("warps_across", usual.warps_across),
                .warps_down = knob("warps_down", usual.warps_down),
                .aligned = aligned,
                .staged = !aligned || knob("staged", usual.staged ? 1 : 0) == 1,
                .load_hint = aligned ? knob("load_hint", usual.load_hint) : 0,
                .store_hint = knob("store_hint", usual.store_hint)};

  if (problem.blockwise && needs_whole_columns(cast, problem)) {
    make_square(tiling, call, problem);
    return tiling;
  }
  const int fewest_lanes = std::max(8, problem.block() / vector_length(problem));
  tiling.lanes_across = std::max(tiling.lanes_across, fewest_lanes);

  // Threads that a narrow matrix would leave idle take more rows instead.
  const auto half_is_idle = [&] { return (problem.n <= tile_columns(tiling, problem) / 2).surely(); };
  for (; tiling.warps_across > 1 && half_is_idle(); tiling.warps_across /= 2) tiling.warps_down *= 2;
  while (tiling.lanes_across > fewest_lanes && half_is_idle()) tiling.lanes_across /= 2;

  if (needs_whole_columns(cast, problem)) {
    // A warp holds 32 rows in its registers.
    tiling.lanes_across = std::min(tiling.lanes_across, aligned && !problem.has_prologue() ? 16 : 8);
    tiling.thread_rows = tiling.lanes_across;
  }
  tiling.thread_rows = std::min(tiling.thread_rows, tiling.lanes_across);
  if (problem.options.grouped) tiling.warps_down = 1;
  while (threads(tiling) > 512 || tile_bytes(tiling) > (tiling.staged ? kMaxStagedBytes : kMaxTileBytes)) {
    (tiling.warps_down > 1 ? tiling.warps_down : tiling.warps_across) /= 2;
  }
  return tiling;
}

/// It helps the casts that compute for long between their loads, or that have few loads in flight.
int default_prefetch_mb(Cast cast, const Problem& problem) {
  if (problem.is_norm() || (problem.blockwise && problem.options.colwise && !problem.options.block_2d)) return 4;
  if (problem.form.gated && !problem.form.backward) return 0;
  const bool is_slow = problem.has_prologue() || has_many_groups(problem) || (problem.n % 32 != 0).surely();
  return needs_whole_columns(cast, problem) && is_slow ? 4 : 0;
}

/// Sets Tiling::width and Tiling::full. `cluster` is the number of thread blocks across, or 0 for as many as it takes.
void fix_width(Tiling& tiling, const Problem& problem, int cluster) {
  const int64_t n = problem.n.known().value_or(0);
  const int64_t columns = tile_columns(tiling, problem);
  const bool is_whole =
      columns % kPaddedSide == 0 && (cluster > 0 ? n == cluster * tiling.tiles * columns : n % columns == 0);
  tiling.width = is_whole && n <= kMaxFixedWidth ? static_cast<int>(n) : 0;
  const int rows = std::max(tile_rows(tiling), problem.padded ? kPaddedSide : 1);
  tiling.full = tiling.width > 0 && !problem.options.grouped && (problem.m % rows == 0).surely();
}

/// For a thread of a fused cast. With fewer it spills.
int registers_needed(const CastTiling& chosen, Cast cast, const Problem& problem) {
  if (problem.is_norm()) {
    if (vector_length(problem) == 4) return 64;
    // One that looks down the columns keeps half of its results in registers.
    if (needs_whole_columns(cast, problem)) return 80;
    return problem.form.norm == Normalization::kLayer ? 72 : 64;
  }
  const int operands = operand_count(problem.form);
  const int rows = chosen.tiling.thread_rows;
  // With only two square tiles on an SM, their barriers would leave memory idle.
  if (chosen.tiling.square && problem.form.gated && !problem.form.backward && rows == 8) return 80;
  // Given more, the compiler puts off the second half of a gated gradient, and spills what that is made from.
  const int spare = chosen.halves == 2 && !problem.form.dbias && rows == 8 ? 32 : 16 * operands + 16;
  return std::max(48, 4 * rows * operands + spare);
}

}  // namespace

std::vector<Knob> cast_knobs(Cast cast, bool is_blockwise) {
  std::vector<Knob> knobs = {{"lanes_across", {8, 16, 32}},
                             {"thread_rows", {1, 2, 4, 8}},
                             {"warps_across", {1, 2, 4, 8, 16}},
                             {"warps_down", {1, 2, 4, 8}},
                             {"staged", {0, 1}},
                             {"load_hint", {0, 1, 2, 3}},
                             {"store_hint", {0, 1}}};
  if (cast != Cast::kDequantize) knobs.push_back({"prefetch_mb", {0, 2, 4, 8}});
  if (cast != Cast::kDequantize && is_blockwise) knobs.push_back({"turns_scales", {0, 1}});
  if (cast == Cast::kNorm) {
    knobs.push_back({"cluster", {0, 1, 2, 4, 8, 16}});
    // Its tile is in shared memory, which has room for more.
    std::ranges::find(knobs, "thread_rows", &Knob::name)->choices.push_back(16);
  }
  return knobs;
}

bool turns_scales(const Call& call, const Problem& problem) {
  if (!problem.options.colwise || problem.options.block_2d) return false;
  return call.knob("turns_scales", (problem.batch * problem.m * problem.n >= kFewestToTurn).surely() ? 1 : 0) == 1;
}

CastTiling cast_tiling(Cast cast, const Call& call, const Problem& problem, const DeviceInfo& gpu, int cluster_limit) {
  const Form& form = problem.form;
  const bool paired = form.gated && form.backward && (problem.n % (2 * problem.block()) == 0).surely();
  Problem tiled = problem;
  if (paired) tiled.n = problem.n / 2;
  CastTiling chosen = {.tiling = tuned_tiling(cast, call, tiled, paired ? 2 : 1), .halves = paired ? 2 : 1};
  Tiling& tiling = chosen.tiling;
  // Two stages would not fit, and rows of whole blocks gain nothing from them.
  if (paired) tiling.staged = false;
  if (problem.is_norm()) {
    // Without clusters, one thread block must have room for its rows.
    if (gpu.arch.sm < 90 && !needs_whole_columns(cast, problem)) tiling.thread_rows = std::min(tiling.thread_rows, 4);
    if (!tiling.square) chosen.cluster = span_rows(tiling, call, problem, gpu, cluster_limit);
    chosen.smem_bytes = tile_bytes(tiling);
  }

  if (problem.has_prologue() && !tiling.staged) {
    // Each quarter of an SM has registers of its own.
    const int warps = 4 * (kRegistersPerSm / 4 / 32 / registers_needed(chosen, cast, problem));
    chosen.resident_blocks = std::clamp(warps * 32 / threads(tiling), 1, 16);
  }
  if (cast == Cast::kDequantize) return chosen;

  // A plain cast without groups has instructions to spare, and one kernel serves more widths.
  if (problem.has_prologue() || problem.options.grouped) fix_width(tiling, tiled, chosen.cluster);
  const int64_t ahead_bytes = call.knob("prefetch_mb", default_prefetch_mb(cast, tiled)) << 20;
  tiling.prefetches = ahead_bytes > 0;
  chosen.prefetch_rows = ceil_div(ahead_bytes, max(tiled.n * (operand_count(form) * item_bytes(problem.wide)), 1));
  return chosen;
}

}  // namespace cubind::mxfp8
