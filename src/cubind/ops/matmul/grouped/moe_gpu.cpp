// The Plans of moe and moe.backward. docs/internals/experts.md explains them.
#include "cubind/ops/matmul/grouped/steps.h"

namespace cubind::grouped {
namespace {

using Kind = Product::Kind;

/// Without pairs, every output is zero.
bool clear_if_empty(const Layer& layer, Plan& plan) {
  if (!layer.pairs().is(0)) return false;
  for (const Buffer& buffer : plan.buffers()) {
    if (buffer.role == Buffer::Role::kOutput) plan.fill(buffer, 0.0);
  }
  return true;
}

/// The rows of the input `name`, one for each pair. They share their scratch with all else of their width.
Stored gathered(Steps& steps, const Layer& layer, const char* name, bool along_rows, bool down_columns) {
  const Stored rows = steps.stored("sorted", layer.d, layer.is_fp8, along_rows, down_columns);
  steps.make_tiles({.width = layer.d, .x = steps.operand(name), .x_rows = steps.tokens(), .result = rows});
  return rows;
}

Pointer sorted_rows(Steps& steps, const Layer& layer) {
  return steps.scratch("sorted", {{layer.pairs(), layer.d}, layer.dtype});
}

void plan_moe(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned) {
  const Layer layer = layer_of(call);
  if (clear_if_empty(layer, plan)) return;
  Steps steps(call, gpu, plan, tuned, layer.pairs(), layer.groups);
  steps.route(layer);
  const auto kept = call.flag("return_hidden") ? std::optional(steps.operand("hidden")) : std::nullopt;
  if (kept) steps.clear_unrouted(*kept, 2 * layer.h);

  const Stored a = steps.stored("a", layer.h, layer.is_fp8, true, false);
  const Factor x = gathered(steps, layer, "x", true, false).along_rows();
  const Pointer hidden = steps.scratch("sorted_hidden", {{layer.pairs(), 2 * layer.h}, layer.dtype});
  steps.multiply(steps.product(Kind::kRows, x, steps.weights("w_in"), hidden, 2 * layer.h, layer.d));
  steps.make_tiles(
      {.source = Source::kGate, .activation = layer.activation, .width = layer.h, .x = hidden, .kept = kept, .result = a});

  const Pointer y = sorted_rows(steps, layer);
  steps.multiply(steps.product(Kind::kRows, a.along_rows(), steps.weights("w_out"), y, layer.d, layer.h));
  steps.sum_pairs(layer, y, true, steps.operand("y"));
  steps.finish();
}

void plan_moe_backward(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned) {
  const Layer layer = layer_of(call);
  if (clear_if_empty(layer, plan)) return;
  const bool wants_in = plan.find("d_w_in") != nullptr;
  const bool wants_out = plan.find("d_w_out") != nullptr;
  const Kind backwards = layer.is_fp8 ? Kind::kRows : Kind::kRowsTransposed;
  const Expr two_h = 2 * layer.h;
  Steps steps(call, gpu, plan, tuned, layer.pairs(), layer.groups);
  steps.route(layer);

  const Stored d_hidden = steps.stored("d_hidden", two_h, layer.is_fp8, true, wants_in);
  const Stored weighted = steps.stored("weighted", layer.h, layer.is_fp8, false, wants_out);
  const Stored g = gathered(steps, layer, "d_y", true, wants_out);
  const Pointer d = steps.scratch("d", {{layer.pairs(), layer.h}, layer.dtype});
  steps.multiply(steps.product(backwards, g.along_rows(), steps.weights("w_out"), d, layer.h, layer.d));
  // A block of dH that straddles its halves is cast by a second pass.
  const bool straddles = layer.is_fp8 && !(layer.h % kSide == 0).surely();
  const Stored halves = straddles ? steps.stored("d_hidden", two_h, false, true, false) : d_hidden;
  const Expr parts = ceil_div(layer.h, kSide);
  const Pointer dp_parts = steps.scratch("dp_parts", {{layer.pairs(), parts}, DType::kFloat32});
  steps.make_tiles({.source = Source::kGateGradient,
                    .activation = layer.activation,
                    .width = layer.h,
                    .x = steps.operand("hidden"),
                    .x_rows = steps.pairs(),
                    .d = d,
                    .dp_parts = dp_parts,
                    .result = halves,
                    .weighted = weighted});
  if (straddles) steps.make_tiles({.width = two_h, .x = halves.wide.value(), .result = d_hidden});
  steps.sum_dp(dp_parts, parts);

  if (wants_out) {
    steps.multiply(
        steps.product(Kind::kOuter, g.down_columns(), weighted.down_columns(), steps.operand("d_w_out"), layer.d, layer.h));
  }
  if (wants_in) {
    const Factor x = gathered(steps, layer, "x", false, true).down_columns();
    steps.multiply(steps.product(Kind::kOuter, d_hidden.down_columns(), x, steps.operand("d_w_in"), two_h, layer.d));
  }
  const Pointer d_x = sorted_rows(steps, layer);
  steps.multiply(steps.product(backwards, d_hidden.along_rows(), steps.weights("w_in"), d_x, layer.d, two_h));
  steps.sum_pairs(layer, d_x, false, steps.operand("d_x"));
  steps.finish();
}

}  // namespace

std::vector<GpuBackend> moe_backends() { return backends_of(plan_moe); }
std::vector<GpuBackend> moe_backward_backends() { return backends_of(plan_moe_backward); }

std::vector<Knob> moe_knobs() {
  std::vector<Knob> knobs = product_knobs();
  knobs.push_back({"tile_loads", {2, 4, 8}});
  return knobs;
}

}  // namespace cubind::grouped
