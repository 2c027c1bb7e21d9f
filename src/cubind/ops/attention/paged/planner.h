// What the Plans of the tuned and portable backends share: the kernels' parameters, and the order of their launches.
#pragma once

#include "cubind/ops/attention/paged/tuning.h"
#include "cubind/ops/attention/shared/rule_planner.h"

namespace cubind::attention::paged {

KernelOptions<Features> features_of(const Problem& problem);

/// In elements, from one page to the next, one key, and one KV head.
std::array<Expr, 3> pool_strides(const Problem& problem, std::string_view name);

/// `rows` are those of a tile of queries for split-KV or stream-K. It makes the schedule's scratch if `is_scheduled`.
Argument params_of(const Problem& problem, int rows, bool is_scheduled, Plan& plan);

struct StreamK {
  Tiling tiling;
  Kernel kernel;
  Condition wanted{1};  ///< Otherwise its grid is empty.
};

struct Prompts {
  PromptTiling tiling;
  Launch launch;  ///< It lacks its grid, and its first two arguments, which are Params and Partials.
};

/// The schedule if there are offsets or prompts, the main kernels, and the merge.
struct Chain {
  Argument params;
  bool programmatic = false;
  Kernel schedule;
  std::optional<StreamK> stream_k;
  std::optional<Prompts> prompts;
  Kernel merge;
};

void launch_chain(const Problem& problem, const DeviceInfo& gpu, const Chain& chain, Plan& plan);

}  // namespace cubind::attention::paged
