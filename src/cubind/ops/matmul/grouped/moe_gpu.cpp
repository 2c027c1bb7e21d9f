// The Plans of moe and moe.backward. docs/internals/experts.md explains them.
#include "cubind/ops/matmul/grouped/sm90/products.h"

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

class LayerPlanner {
 public:
  LayerPlanner(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned, const Layer& layer)
      : call_(call),
        layer_(layer),
        steps_(call, gpu, plan, tuned, layer.pairs(), layer.groups),
        fuses_(tuned && call.knob("fuse", 1) == 1 &&
               ((layer.d % (layer.is_fp8 ? 16 : 8) == 0) & (layer.h % (layer.is_fp8 ? kSide : 8) == 0)).surely()) {}

  void forward() {
    TileJob job{.source = Source::kGate, .activation = layer_.activation, .width = layer_.h};
    job.result = steps_.stored("a", layer_.h, layer_.is_fp8, true, false);
    if (call_.flag("return_hidden")) job.kept = steps_.operand("hidden");
    steps_.route(layer_, job.kept);
    const bool gathers = fuses_ && loader_gathers();
    const Factor x = gathers ? token_rows("x") : gathered("x", true, false).along_rows();
    Product up = steps_.product(Kind::kRows, x, steps_.weights("w_in"), std::nullopt, 2 * layer_.h, layer_.d);
    if (fuses_) {
      add_gate_product(steps_, up, job, gathers);
    } else {
      job.x = up.c = sorted("sorted_hidden", 2 * layer_.h);
      steps_.multiply(up);
      steps_.make_tiles(job);
    }
    sum_of_products(Kind::kRows, job.result, "w_out", layer_.h, "y");
    steps_.finish();
  }

  void backward() {
    const bool wants_in = call_.choice("d_w_in") != 0;
    const bool wants_out = call_.choice("d_w_out") != 0;
    // A short loop could not hide the loads of H.
    fuses_ = fuses_ && call_.knob("fuse", (layer_.d < 1024).surely() ? 0 : 1) == 1;
    const bool gathers = fuses_ && loader_gathers();
    steps_.route(layer_, std::nullopt);
    // fp8 is transposed for a gradient of weights, which no loader can do.
    const bool gathers_outer = gathers && !layer_.is_fp8;
    const Stored g = gathered("d_y", !gathers, wants_out && !gathers_outer);
    const Stored d_hidden = steps_.stored("d_hidden", 2 * layer_.h, layer_.is_fp8, true, wants_in);
    const Stored weighted = steps_.stored("weighted", layer_.h, layer_.is_fp8, false, wants_out).sharing_scales();
    differentiate_gate(gathers ? token_rows("d_y") : g.along_rows(), gathers, d_hidden, weighted);
    if (wants_out) {
      const Product outer = steps_.product(Kind::kOuter, gathers_outer ? token_rows("d_y") : g.down_columns(),
                                           weighted.down_columns(), steps_.operand("d_w_out"), layer_.d, layer_.h);
      gathers_outer ? add_gathering_product(steps_, outer) : steps_.multiply(outer);
    }
    if (wants_in) {
      // x is the wider side of these tiles, and the loader's gather of that costs more than a copy.
      const Factor x = gathered("x", false, true, true).down_columns();
      steps_.multiply(
          steps_.product(Kind::kOuter, d_hidden.down_columns(), x, steps_.operand("d_w_in"), 2 * layer_.h, layer_.d));
    }
    sum_of_products(backward_kind(), d_hidden, "w_in", 2 * layer_.h, "d_x");
    steps_.finish();
  }

 private:
  /// That slows a product by about a tenth, and a sorted copy costs the same for any h. With few rows, launches count.
  [[nodiscard]] bool loader_gathers() const {
    const int widest_h = layer_.is_fp8 ? 1280 : 1536;
    const Condition copy_pays = (layer_.h > widest_h) & (layer_.pairs() > kSide * layer_.groups);
    return call_.knob("gather", copy_pays.surely() ? 0 : 1) == 1;
  }
  [[nodiscard]] Kind backward_kind() const { return layer_.is_fp8 ? Kind::kRows : Kind::kRowsTransposed; }

  Pointer sorted(const std::string& name, const Expr& width) {
    return steps_.scratch(name, {{layer_.pairs(), width}, layer_.dtype});
  }

  /// The input `name` with a row for each pair. All matrices of that shape share their scratch.
  Stored gathered(const char* name, bool along_rows, bool down_columns, bool shares_scales = false) {
    if (!along_rows && !down_columns) return {};
    const Stored rows =
        steps_.stored("sorted", layer_.d, layer_.is_fp8, along_rows, down_columns).sharing_scales(shares_scales);
    steps_.make_tiles({.width = layer_.d, .x = steps_.operand(name), .x_rows = steps_.tokens(), .result = rows});
    return rows;
  }

  /// The same with a row for each token, for a product that gathers them itself.
  Factor token_rows(const char* name) {
    if (!layer_.is_fp8) return {steps_.operand(name)};
    const Factor cast{steps_.scratch("cast", {{layer_.tokens, layer_.d}, DType::kFloat8E4m3}),
                      steps_.scratch("cast_scales", {{layer_.tokens, ceil_div(layer_.d, kSide)}, DType::kFloat32})};
    steps_.make_tiles(
        {.width = layer_.d, .x = steps_.operand(name), .result = {.rows = cast}, .ungrouped_rows = layer_.tokens});
    return cast;
  }

  void differentiate_gate(const Factor& g, bool gathers, const Stored& d_hidden, const Stored& weighted) {
    const Expr parts = ceil_div(layer_.h, kSide);
    TileJob job{.source = Source::kGateGradient,
                .activation = layer_.activation,
                .width = layer_.h,
                .x = steps_.operand("hidden"),
                .x_rows = steps_.pairs(),
                .dp_parts = steps_.scratch("dp_parts", {{layer_.pairs(), parts}, DType::kFloat32}),
                .result = d_hidden,
                .weighted = weighted};
    Product down = steps_.product(backward_kind(), g, steps_.weights("w_out"), std::nullopt, layer_.h, layer_.d);
    // In fp8 only the tile kernel has the shared memory to transpose.
    if (fuses_ && !layer_.is_fp8) {
      add_gate_product(steps_, down, job, gathers);
    } else {
      job.d = down.c = sorted("d", layer_.h);
      gathers ? add_gathering_product(steps_, down) : steps_.multiply(down);
      // A block of dH that straddles its halves is cast by a second pass.
      const bool straddles = layer_.is_fp8 && !(layer_.h % kSide == 0).surely();
      if (straddles) job.result = {.wide = sorted("d_hidden", 2 * layer_.h)};
      steps_.make_tiles(job);
      if (straddles) steps_.make_tiles({.width = 2 * layer_.h, .x = job.result.wide, .result = d_hidden});
    }
    steps_.sum_dp(*job.dp_parts, parts);
  }

  /// Multiplies sorted rows of `width` by the weights `matrix`, and adds up each token's in the output `name`.
  void sum_of_products(Kind kind, const Stored& rows, const char* matrix, const Expr& width, std::string_view name) {
    const Pointer terms = sorted("sorted", layer_.d);
    steps_.multiply(steps_.product(kind, rows.along_rows(), steps_.weights(matrix), terms, layer_.d, width));
    steps_.sum_pairs(layer_, terms, name == "y", steps_.operand(name));
  }

  const Call& call_;
  const Layer& layer_;
  Steps steps_;
  bool fuses_;
};

void plan_moe(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned) {
  const Layer layer = layer_of(call);
  if (!clear_if_empty(layer, plan)) LayerPlanner(call, gpu, plan, tuned, layer).forward();
}

void plan_moe_backward(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned) {
  const Layer layer = layer_of(call);
  if (!clear_if_empty(layer, plan)) LayerPlanner(call, gpu, plan, tuned, layer).backward();
}

}  // namespace

std::vector<GpuBackend> moe_backends() { return backends_of(plan_moe); }
std::vector<GpuBackend> moe_backward_backends() { return backends_of(plan_moe_backward); }

std::vector<Knob> moe_knobs() {
  std::vector<Knob> knobs = product_knobs();
  knobs.insert(knobs.end(), {{"fuse", {0, 1}}, {"gather", {0, 1}}});
  return knobs;
}

}  // namespace cubind::grouped
