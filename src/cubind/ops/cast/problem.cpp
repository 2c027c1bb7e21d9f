#include "cubind/ops/cast/problem.h"

#include "cubind/ops/cast/rules.h"

namespace cubind::mxfp8 {

Spec Problem::scales_spec(const Side& side) const {
  Shape dims = shape;
  if (blockwise) {
    auto [lines, blocks] = scales(side);
    if (!side.colwise && !options.block_2d && !is_vector) lines = shape[shape.size() - 2];
    dims.back() = blocks;
    if (!is_vector) dims[dims.size() - 2] = lines;
    return {dims, DType::kFloat32};
  }
  if (padded && is_vector) dims.emplace_back();
  return scales(side).spec(dims, side.colwise, padded);
}

Problem problem_of(Cast cast, const Call& call) {
  const Normalization norm = call.text("kind") == "layer" ? Normalization::kLayer : Normalization::kRms;
  Problem problem{.form = {.activation = static_cast<Activation>(call.choice("activation")),
                           .norm = cast == Cast::kNorm ? norm : Normalization::kNone},
                  .epsilon = call.real("epsilon", cast == Cast::kNorm ? 1e-6 : 0)};
  Form& form = problem.form;
  form.gated = call.flag("gated");
  form.backward = cast == Cast::kGradient;
  form.dbias = call.flag("return_dbias");
  form.beta = call.has_input("beta");

  const Spec& spec = call.input(cast == Cast::kDequantize ? "data" : problem.source());
  const int direction = call.choice("direction");
  Options& options = problem.options;
  options = {.rowwise = direction != 1 && call.op != kWideGradient,
             .colwise = direction != 0,
             .block_2d = call.flag("block_2d"),
             .format = cast == Cast::kDequantize ? format_of(spec.dtype) : static_cast<Format>(call.choice("format")),
             .rounding = static_cast<Rounding>(call.choice("rounding"))};
  const bool joins_rows = options.colwise || options.block_2d || form.dbias;
  options.swizzled = call.text("scale_layout") == "swizzled";
  options.grouped = call.has_input("group_sizes") && joins_rows;
  if (is_blockwise(call)) {
    options.rounding = Rounding::kRceil;
    problem.blockwise = {.rounding = static_cast<cubind::fp8::Rounding>(call.choice("rounding")),
                         .shows_infinity = call.flag("shows_infinity"),
                         .pads = call.flag("pads"),
                         .shares_scales = call.flag("shares_scales")};
  }
  problem.padded = call.choice("scale_layout") != 0;
  problem.wide = cast == Cast::kDequantize ? wide_dtypes().at(call.choice("dtype")) : spec.dtype;
  if (options.grouped) problem.groups = call.input("group_sizes").dim(-1);

  const std::span<const Expr> dims = spec.shape;
  problem.is_vector = spec.rank() - call.mapped_rank == 1;
  problem.n = form.gated && !form.backward ? dims.back() / 2 : dims.back();
  problem.shape = spec.shape;
  problem.shape.back() = problem.n;
  const int gamma_rank = problem.is_norm() ? call.mapped_rank : 0;
  problem.gammas = product(dims.first(gamma_rank));
  const bool has_matrices = joins_rows || problem.padded;
  const int batch_rank = has_matrices ? spec.rank() - (problem.is_vector ? 1 : 2) : gamma_rank;
  problem.batch = product(dims.first(batch_rank));
  problem.m = product(dims.subspan(batch_rank, spec.rank() - batch_rank - 1));
  return problem;
}

}  // namespace cubind::mxfp8
