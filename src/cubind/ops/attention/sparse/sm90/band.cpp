#include "cubind/ops/attention/sparse/sm90/band.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "cubind/base/error.h"

namespace cubind::attention {
namespace {

constexpr int64_t kRowBytes = 128;
/// The widths of wgmma.cuh's products, in steps that bound the number of kernels.
constexpr std::array kStepKeys = {64, 96, 144, 192, 256};
/// The most rows that one TMA load takes.
constexpr int kMostHeld = 256;

std::optional<BandConfig> fitting_config(const Problem& problem) {
  const Call& call = problem.call;
  // Offsets of their own give each sequence's keys another diagonal.
  if (!problem.left || !problem.right || problem.has_mask() || call.has_input("kv_offsets")) return std::nullopt;
  if (!(max(problem.dim, problem.v_dim) <= 64).surely() || problem.kv_len.known() == 0) return std::nullopt;
  BandConfig config;
  config.heads =
      static_cast<int>(std::gcd((problem.heads / problem.kv_heads).known().value_or(1), call.knob("x_heads", 8)));
  config.step_heads = std::min(config.heads, 4);
  const auto* keys = std::ranges::lower_bound(kStepKeys, *problem.left + *problem.right + config.step_tokens());
  if (keys == kStepKeys.end()) return std::nullopt;
  config.step_keys = *keys;
  config.tokens = static_cast<int>(call.knob("x_tokens", 64));
  while (config.held_keys() > kMostHeld) config.tokens -= config.step_tokens();
  config.stages = std::min<int>(call.knob("x_stages", 3), config.tokens * config.heads / 64);
  return config;
}

}  // namespace

int64_t BandConfig::smem_bytes() const { return (2 * held_keys() + 64 * stages) * kRowBytes + 1024; }

Constants BandConfig::constants() const {
  // An SM has 228 KiB, of which each block reserves one more. A thread needs its scores, and about 56 registers.
  const int64_t by_smem = int64_t{228} * 1024 / (smem_bytes() + 1024);
  const int64_t by_registers = 512 / (step_keys / 2 + 56);
  return Constants("Config")
      .set("tokens", tokens)
      .set("heads", heads)
      .set("step_heads", step_heads)
      .set("step_keys", step_keys)
      .set("stages", stages)
      .set("blocks_per_sm", std::min(by_smem, by_registers))
      .set("smem_bytes", smem_bytes());
}

std::optional<BandConfig> band_config(const Problem& problem) {
  const std::optional<BandConfig> config = fitting_config(problem);
  if (problem.call.knob("forward_band", config ? 1 : 0) == 0) return std::nullopt;
  if (config) return config;
  throw InvalidArgument(problem.call.op,
                        ": config sets forward_band to 1, but that needs dims of at most 64, a window of about 200 "
                        "keys or fewer, and neither a mask nor kv_offsets");
}

}  // namespace cubind::attention
