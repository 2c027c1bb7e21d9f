// The Plans of grouped.matmul and grouped.outer.
#include "cubind/base/error.h"
#include "cubind/ops/matmul/grouped/steps.h"

namespace cubind::grouped {
namespace {

/// Each entry of vmap has its own leftover rows, and so its own launches.
int64_t entry_count(const Call& call, const Sizes& sizes) {
  constexpr int64_t kMaxEntries = 512;
  const std::optional<int64_t> count = product(sizes.leading()).known();
  if (count && *count <= kMaxEntries) return *count;
  throw Unsupported(call.op, ": under vmap it takes up to 512 entries, whose number is known and not sharded; ",
                    "use shard_map, or make one call with the groups of all entries");
}

void plan_grouped_matmul(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned) {
  const Sizes sizes = sizes_of(call);
  const Expr& k = sizes["k"];
  if (k.is(0)) {
    plan.fill(plan.buffer("y"), 0.0);
    return;
  }
  const auto kind = call.flag("transposed") ? Product::Kind::kRowsTransposed : Product::Kind::kRows;
  Steps steps(call, gpu, plan, tuned, sizes["m"], sizes["e"]);
  for (int64_t entry = 0; entry < entry_count(call, sizes); ++entry) {
    steps.lay_out(steps.operand("group_sizes", entry));
    Factor x{steps.operand("x", entry)};
    if (call.has_input("w_scales")) {
      const Stored cast = steps.stored("x", k, true, true, false);
      steps.make_tiles({.width = k, .x = x.data, .result = cast});
      x = cast.along_rows();
    }
    steps.multiply(steps.product(kind, x, steps.weights("w", entry), steps.operand("y", entry), sizes["n"], k));
  }
  steps.finish();
}

void plan_outer(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned) {
  const Sizes sizes = sizes_of(call);
  if (sizes["m"].is(0)) {
    plan.fill(plan.buffer("d_w"), 0.0);
    return;
  }
  Steps steps(call, gpu, plan, tuned, sizes["m"], sizes["e"]);
  for (int64_t entry = 0; entry < entry_count(call, sizes); ++entry) {
    const auto factor = [&](const std::string& name, const Expr& width, bool shares_scales) {
      if (!call.flag("fp8")) return Factor{steps.operand(name, entry)};
      const Stored cast = steps.stored(name, width, true, false, true).sharing_scales(shares_scales);
      steps.make_tiles({.width = width, .x = steps.operand(name, entry), .result = cast});
      return cast.down_columns();
    };
    steps.lay_out(steps.operand("group_sizes", entry));
    const Factor d_y = factor("d_y", sizes["n"], false);
    const Factor x = factor("x", sizes["k"], true);
    steps.multiply(steps.product(Product::Kind::kOuter, d_y, x, steps.operand("d_w", entry), sizes["n"], sizes["k"]));
  }
  steps.finish();
}

}  // namespace

std::vector<GpuBackend> matmul_backends() { return backends_of(plan_grouped_matmul); }
std::vector<GpuBackend> outer_backends() { return backends_of(plan_outer); }
std::vector<Knob> grouped_knobs() { return product_knobs(); }

}  // namespace cubind::grouped
