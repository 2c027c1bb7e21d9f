// When band.cuh serves the forward pass, and with which tiles.
#pragma once

#include "cubind/jit/library_kernels.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {

struct BandConfig {
  int tokens = 0;  ///< The queries of a block, in each of its heads.
  int heads = 0;
  int step_heads = 0;
  int step_keys = 0;
  int stages = 0;

  [[nodiscard]] int step_tokens() const { return 64 / step_heads; }
  [[nodiscard]] int held_keys() const { return tokens - step_tokens() + step_keys; }
  [[nodiscard]] int64_t smem_bytes() const;
  [[nodiscard]] Constants constants() const;
};

/// Nothing if the general kernel serves it.
std::optional<BandConfig> band_config(const Problem& problem);

}  // namespace cubind::attention
