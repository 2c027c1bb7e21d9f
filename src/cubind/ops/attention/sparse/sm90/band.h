// When band.cuh serves the forward pass, and with which tiles.
#pragma once

#include "cubind/jit/library_kernels.h"
#include "cubind/ops/attention/sparse/sm90/config.h"

namespace cubind::attention {

struct BandConfig : BlockConfig {
  int tokens = 0;  ///< The queries of a task, in each of its heads.
  int heads = 0;
  int step_heads = 0;
  int step_keys = 0;
  int shared_end = 0;
  int query_stages = 0;

  [[nodiscard]] int step_tokens() const { return 64 / step_heads; }
  [[nodiscard]] int held_keys() const { return tokens - step_tokens() + step_keys; }
  /// One TMA load takes at most 256 rows.
  [[nodiscard]] int box_keys() const { return held_keys() > 256 ? held_keys() / 2 : held_keys(); }
  [[nodiscard]] Constants constants() const;
};

/// Nothing if the general kernel serves it.
std::optional<BandConfig> band_config(const Problem& problem);

}  // namespace cubind::attention
