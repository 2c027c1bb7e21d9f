#include "cubind/ops/matmul/mxfp8/sm90/config.h"

#include <algorithm>

#include "cubind/ops/matmul/mxfp8/backends.h"
#include "cubind/ops/matmul/shared/sm90/skinny_planner.h"

namespace cubind::mxfp8 {
namespace sm90 {
namespace {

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

LargeConfig matmul_config(const Call& call, const Product& problem, const DeviceInfo& gpu) {
  const int columns = knob(call, "tile_columns", best_columns(problem, cluster_size(call, problem), gpu));
  const bool aligned = (problem.n * item_bytes(problem.dtype) % 16 == 0).surely();
  const int pieces = aligned ? knob(call, "pieces", 2) : 0;
  return {mainloop_config(call, problem, columns, std::max(pieces, 1) * kTileRows * kPieceRowBytes, 16), pieces};
}

}  // namespace sm90

std::vector<Knob> matmul_knobs() {
  std::vector<Knob> knobs = sm90::mainloop_knobs();
  knobs.insert(knobs.end(), {{"tile_columns", {128, 192, 256}}, {"pieces", {1, 2, 4}}});
  return sm90::with_skinny_knobs(knobs);
}

}  // namespace cubind::mxfp8
