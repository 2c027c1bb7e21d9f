// Plans a product with few rows, in either format.
#pragma once

#include "cubind/ops/matmul/shared/sm90/planner.h"

namespace cubind::mxfp8::sm90 {

struct SkinnyConfig {
  int rows = 0;
  int warpgroups = 0;
  int teams = 0;
  int splits = 0;
  int stages = 0;
  int helpers = 0;
  RowSource a_source = RowSource::kTma;
  bool copies_b = false;
  int early_steps = 0;
  int64_t smem_bytes = 0;
  bool shares_sm = false;  ///< Two blocks run on each.
};

/// What a format adds to the skinny kernel's Plan.
struct SkinnyKernel {
  std::string_view header;  ///< As for Planner::add.
  std::string_view name;
  /// Adds the launches that come first, and gives where the kernel finds a. It may point the problem's a to scratch.
  std::function<Source(const SkinnyConfig&, Product&, Planner&, Plan&)> prepare_rows;
};

/// `others`, and the knobs that only the skinny kernel has.
std::vector<Knob> with_skinny_knobs(std::vector<Knob> others);
bool wants_skinny(const Call& call, const Product& problem, const DeviceInfo& gpu);
SkinnyConfig skinny_config(const Call& call, const Product& problem, const DeviceInfo& gpu);
void plan_skinny(const Call& call, const Product& problem, const SkinnyKernel& kernel, const DeviceInfo& gpu,
                 Plan& plan);

}  // namespace cubind::mxfp8::sm90
