#include "cubind/ops/attention/sparse/sm90/band.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cubind/base/error.h"
#include "cubind/ops/attention/sparse/function/planned.h"

namespace cubind::attention {
namespace {

constexpr int64_t kRowBytes = 128;
/// The widths of wgmma.cuh's products, in steps that bound the number of kernels.
constexpr std::array kStepKeys = {64, 96, 144, 192, 256};
constexpr int64_t kBandBarrierBytes = 1024;

/// Gives each warpgroup `rounds` steps of a task. False if that leaves no room to load its queries ahead.
bool fit_task(BandConfig& config, int rounds) {
  config.tokens = 64 * config.warpgroups * rounds / config.heads;
  const int64_t fixed_bytes = int64_t{2} * config.stages * config.held_keys() * kRowBytes + kBandBarrierBytes;
  const int64_t stage_bytes = 64 * kRowBytes * config.warpgroups;
  config.query_stages = static_cast<int>(std::min<int64_t>((kHopperSmemBytes - fixed_bytes) / stage_bytes, 3));
  config.smem_bytes = fixed_bytes + config.query_stages * stage_bytes;
  return config.query_stages >= 2;
}

std::optional<BandConfig> fitting_config(const Problem& problem) {
  const Call& call = problem.call;
  if (runs_function(call)) return std::nullopt;
  // Offsets of their own give each sequence's keys another diagonal.
  if (!problem.left || !problem.right || problem.has_mask() || call.has_input("kv_offsets")) return std::nullopt;
  if (!(max(problem.dim, problem.v_dim) <= 64).surely() || problem.kv_len.is(0)) return std::nullopt;
  const int64_t group = (problem.heads / problem.kv_heads).known().value_or(1);
  const int64_t others = *problem.left + *problem.right;
  BandConfig config;
  config.step_heads = static_cast<int>(std::gcd(group, 4));
  const auto* keys = std::ranges::lower_bound(kStepKeys, others + config.step_tokens());
  if (keys == kStepKeys.end()) return std::nullopt;
  config.step_keys = *keys;
  config.shared_end = static_cast<int>((others + 1) / 16 * 16);
  // As many as have registers for their scores.
  config.warpgroups = config.step_keys <= 144 ? 4 : (config.step_keys <= 192 ? 3 : 2);
  config.heads = static_cast<int>(std::gcd(group, config.warpgroups % 2 == 0 ? 8 : 4));
  config.stages = 2;
  config.loader_registers = 32;
  if (!fit_task(config, 2) && !fit_task(config, 1)) return std::nullopt;
  return config;
}

}  // namespace

Constants BandConfig::constants() const {
  return Constants("Config")
      .set("tokens", tokens)
      .set("heads", heads)
      .set("step_heads", step_heads)
      .set("step_keys", step_keys)
      .set("shared_end", shared_end)
      .set("box_keys", box_keys())
      .set("query_stages", query_stages);
}

std::optional<BandConfig> band_config(const Problem& problem) {
  std::optional<BandConfig> config = fitting_config(problem);
  if (problem.call.knob("forward_band", config ? 1 : 0) == 0) return std::nullopt;
  if (config) return config;
  throw InvalidArgument(problem.call.op,
                        ": config sets forward_band to 1, but that needs dims of at most 64, a window of about 200 "
                        "keys or fewer, and neither a mask nor kv_offsets, a function or max_logit");
}

}  // namespace cubind::attention
