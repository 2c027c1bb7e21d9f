// The knobs of the main loop, and the rules for their defaults.
#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/ops/matmul/shared/gemm/plan.h"

namespace cubind::gemm {
namespace {

constexpr int kMostStages = 8;

bool has_column_scales(const Problem& problem) { return problem.b.scales && !problem.b.scales->block_2d; }

/// How many tiles of a matrix lie one below the other. Each group of rows ends in a tile that is half full, on average.
Expr tiles_down(const Problem& problem) {
  const Expr whole = ceil_div(problem.a.lines, kTileRows);
  return problem.grouping == Grouping::kRows ? min(whole + problem.entries / 2, problem.a.lines) : whole;
}

/// Wide tiles load less for each product, and narrow ones leave fewer SMs idle in the last wave.
int best_columns(const Problem& problem, const std::vector<int>& choices, const DeviceInfo& gpu) {
  const Expr down = tiles_down(problem) * (problem.grouping == Grouping::kRows ? 1 : problem.entries);
  const auto cost = [&](int columns) {
    return (ceil_div(down * ceil_div(problem.b.lines, columns), gpu.sm_count) * (columns + 48)).known_or(0);
  };
  return std::ranges::min(choices, [](const Expr& one, const Expr& other) { return (one < other).surely(); }, cost);
}

Constants constants_of(const Problem& problem, const Config& config) {
  Constants constants("Config");
  constants.set("columns", config.columns).set("cluster", config.cluster);
  constants.set("stages", config.stages).set("pieces", config.pieces).set("smem_bytes", config.smem_bytes);
  constants.set("grouping", problem.grouping).set("gated", problem.gated).set("defers", config.defers);
  constants.set("colwise_a", problem.a.colwise).set("colwise_b", problem.b.colwise);
  constants.set("gathers_a", problem.a.gathered).set("gathers_b", problem.b.gathered);
  constants.set("fp16", problem.a.data.dtype == DType::kFloat16).set("scaled", problem.a.scales.has_value());
  return constants.set("column_scales", has_column_scales(problem));
}

}  // namespace

std::vector<Knob> pipeline_knobs() {
  return {{"cluster", {1, 2}}, {"stages", {2, 3, 4, 5, 6, 7, 8}}, {"band", {2, 4, 8, 16}}};
}

std::vector<Knob> knobs() {
  std::vector<Knob> all = pipeline_knobs();
  all.insert(all.end(), {{"tile_columns", {64, 128, 192, 256}}, {"pieces", {1, 2, 3, 4}}});
  return all;
}

Config choose_config(const Call& call, const Problem& problem, const DeviceInfo& gpu, const Needs& needs) {
  const auto knob = [&](std::string_view name, int otherwise) { return static_cast<int>(call.knob(name, otherwise)); };
  Config config;
  std::vector<int> widths = needs.columns;
  if (problem.gated && problem.a.scales) widths = {256};
  // One knob serves all the products of an op, and each takes it only if it can.
  const int wanted_columns = knob("tile_columns", 0);
  if (std::ranges::count(widths, wanted_columns) > 0) widths = {wanted_columns};
  config.columns = best_columns(problem, widths, gpu);
  config.defers = needs.can_defer && !problem.a.scales;
  config.cluster = knob("cluster", 2);
  config.band = knob("band", needs.band);

  const auto bytes = [&](int stages, int pieces) {
    const int scale_bytes = has_column_scales(problem) ? (stages * config.columns * 4 + 1023) / 1024 * 1024 : 0;
    return stages * (kTileRows + config.columns) * kStepBytes + scale_bytes + kControlBytes +
           pieces * kTileRows * kPieceRowBytes + needs.smem_bytes;
  };
  const auto fitting_pieces = [&](int stages) {
    int pieces = config.columns / 64;
    while (pieces > 1 && bytes(stages, pieces) > kHopperSmemBytes) --pieces;
    return !needs.stages_results ? 0 : config.defers ? 1 : knob("pieces", pieces);
  };
  const auto fitting_stages = [&](int pieces) {
    int stages = kMostStages;
    while (bytes(stages, pieces) > kHopperSmemBytes) --stages;
    return stages;
  };
  // A tile of fp8 takes half as long, so it gains more from leaving all at once than from a fourth stage.
  const int usual = fitting_stages(fitting_pieces(problem.a.scales ? 3 : 4));
  config.stages = knob("stages", usual);
  config.pieces = fitting_pieces(config.stages);
  if (const int most = fitting_stages(config.pieces); config.stages > most) {
    throw InvalidArgument(call.op, ": config sets stages to ", config.stages, ", but shared memory holds only ", most);
  }
  config.smem_bytes = bytes(config.stages, config.pieces);
  config.constants = constants_of(problem, config).set("whole_tiles", needs.whole_tiles);
  return config;
}

}  // namespace cubind::gemm
