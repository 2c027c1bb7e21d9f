// The Plans of the conversions.
#include "cubind/ops/cast/conversions.h"

#include "cubind/base/text.h"
#include "cubind/ops/cast/gpu/grid.h"

namespace cubind::mxfp8 {

void plan_conversion(Conversion kind, bool is_tuned, const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Converted arrays(kind, call);
  Problem tiled = arrays.from;
  tiled.wide = DType::kBfloat16;  // Its tiles have vectors of 8.
  tiled.padded = arrays.to.padded;
  const bool aligned = is_tuned && kind != Conversion::kToMxfp8 && (tiled.n % 8 == 0).surely() &&
                       (kind != Conversion::kTranspose || (tiled.m % 16 == 0).surely());
  if (aligned) {
    plan.require_aligned(plan.buffer("data"), 8);
    plan.require_aligned(plan.buffer("new_data"), 16);
  }
  const Grid grid(Cast::kQuantize, tiled, conversion_tiling(aligned, kind != Conversion::kFromMxfp8));
  Fields<ConversionParams> to;
  to.set(to->from.data, plan.buffer("data")).set(to->from.scales, plan.buffer("scales"));
  to.set(to->from.grid.lines, arrays.from_scales.lines).set(to->from.grid.blocks, arrays.from_scales.blocks);
  to.set(to->to.data, plan.find("new_data")).set(to->to.scales, plan.buffer("new_scales"));
  to.set(to->to.grid.lines, arrays.to_scales.lines).set(to->to.grid.blocks, arrays.to_scales.blocks);
  to.set(to->matrices, grid.matrices(tiled)).set(to->block_2d, tiled.options.block_2d);
  to.set(to->swizzled, arrays.from.options.swizzled || arrays.to.options.swizzled);
  const std::string name = conversion_name(kind);
  const Binary binary = is_tuned
                            ? tuned_binary("cubind/ops/cast/gpu/blockwise/conversions.cuh",
                                           concat("cubind::mxfp8::", name, aligned ? "<true>" : "<false>"), gpu.arch)
                            : portable_binary("cast/gpu/blockwise", name + "_any", gpu.arch);
  plan.launch(grid.launch(tiled, binary, {to}));
}

}  // namespace cubind::mxfp8
