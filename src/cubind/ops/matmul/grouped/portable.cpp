// The grouped products on any card.
#include "cubind/ops/matmul/grouped/portable_params.cuh"
#include "cubind/ops/matmul/grouped/products.h"
#include "cubind/ops/matmul/shared/gpu.h"

namespace cubind::grouped {
namespace {

using mxfp8::Scaling;

struct PortableFactor {
  Pointer data;
  std::optional<Pointer> scales;
  Expr lines;
  bool colwise = false;
  Scaling scaling = Scaling::kRows;
  Expr matrices = 1;
};

Fields<mxfp8::FactorParams> portable_fields(const PortableFactor& factor, const Expr& k) {
  const auto batch = mxfp8::batch_fields({.matrices = factor.matrices, .inner = {.count = max(factor.matrices, 1)}});
  Fields<mxfp8::FactorParams> to;
  to.set(to->data, factor.data).set(to->data_batch, batch).set(to->scales_batch, batch).set(to->lines, factor.lines);
  factor.scales ? to.set(to->scales, *factor.scales) : to.clear(to->scales);
  to.set(to->grid.lines, ceil_div(factor.lines, factor.scaling == Scaling::kTiles ? mxfp8::kWideBlock : 1));
  to.set(to->grid.blocks, ceil_div(k, mxfp8::kWideBlock)).set(to->scaling, factor.scaling);
  return to.set(to->colwise, factor.colwise).set(to->format, mxfp8::Format::kE4m3).set(to->swizzled, false);
}

}  // namespace

Launch portable_product(const Product& p, const DeviceInfo& gpu) {
  using mxfp8::portable::kTileSide;
  const bool is_outer = p.kind == Product::Kind::kOuter;
  const bool is_fp8 = p.a_scales.has_value();
  PortableFactor a{p.a, p.a_scales, p.m};
  PortableFactor b{p.b, p.b_scales, p.n, p.kind == Product::Kind::kRowsTransposed, Scaling::kTiles, p.groups};
  Expr terms = p.k;
  if (is_outer) {
    a = {p.a, p.a_scales, p.n, !is_fp8, Scaling::kRowsByBlock};
    b = {p.b, p.b_scales, p.k, !is_fp8, Scaling::kRowsByBlock};
    terms = is_fp8 ? p.blocks * mxfp8::kWideBlock : p.m;
  }
  const Expr tiles_down = is_outer ? 0 : p.blocks + 1;
  Fields<PortableParams> to;
  to.set(to->matmul.product.a, portable_fields(a, terms)).set(to->matmul.product.b, portable_fields(b, terms));
  to.set(to->matmul.product.k, terms).set(to->matmul.c, p.c).set(to->matmul.type, mxfp8::packed_type(p.c.dtype));
  to.set(to->starts, p.starts).set(to->block_starts, p.block_starts).set(to->groups, p.groups);
  to.set(to->tiles_down, tiles_down).set(to->zero_leftover, p.zero_leftover);
  return {.kernel = portable_binary("matmul/grouped", concat("grouped_", name_of(p.a.dtype)), gpu.arch).kernel(),
          .grid = {(is_outer ? p.groups * ceil_div(a.lines, kTileSide) : tiles_down) * ceil_div(b.lines, kTileSide)},
          .block = {mxfp8::portable::kThreads},
          .smem_bytes = mxfp8::portable::kSmemBytes,
          .args = {to}};
}

}  // namespace cubind::grouped
