// Declares fp8.transpose, fp8.to_mxfp8 and fp8.from_mxfp8, and their typed entries.
#include "cubind/ops/cast/conversions.h"

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/cast/api.h"

namespace cubind::mxfp8 {
namespace {

OperandRules conversion_operands(Conversion kind, const Call& call) {
  const std::string rows = kind == Conversion::kTranspose || call.flag("block_2d") ? "... m " : "... m? ";
  const DType fp8 = DType::kFloat8E4m3;
  const auto scales_type = [&](Conversion of_mx) { return kind == of_mx ? DType::kFloat8E8m0 : DType::kFloat32; };
  OperandRules operands{.inputs = {{"data", rows + "n", {fp8}},
                                   {"scales", "... scales_m? scales_n", {scales_type(Conversion::kFromMxfp8)}}}};
  const bool turns = kind == Conversion::kTranspose;
  if (kind != Conversion::kToMxfp8) {
    operands.outputs.push_back(
        {.name = "new_data", .axes = turns ? "... n m" : rows + "n", .dtypes = {fp8}, .is_exact = true});
  }
  operands.outputs.push_back({.name = "new_scales",
                              .axes = turns ? "... scales_n scales_m" : "... new_scales_m? new_scales_n",
                              .dtypes = {scales_type(Conversion::kToMxfp8)},
                              .is_exact = true});
  return operands;
}

void check_conversion(Conversion kind, const Call& call, Sizes& sizes, Guards& guards) {
  const Converted arrays(kind, call);
  const Spec expected = arrays.from.scales_spec(kRows);
  require_shape(guards, call.input("scales"), expected.shape, 0,
                concat("scales is ", call.input("scales"), ", but data ", call.input("data"), " needs ", expected,
                       kind == Conversion::kFromMxfp8 ? "; check the scale_layout of the Mxfp8"
                                                      : "; check the block_2d of the Fp8"));
  const Spec scales = arrays.to.scales_spec(kRows);
  if (arrays.to.padded || !arrays.to.is_vector) sizes.set("new_scales_m", scales.dim(-2));
  sizes.set("new_scales_n", scales.dim(-1));
}

std::vector<Independent> conversion_factors(Conversion kind, const Call& call) {
  const Converted arrays(kind, call);
  if (arrays.from.is_vector) return {};
  const bool is_padded = arrays.from.padded || arrays.to.padded;
  std::vector<Independent> factors = {{.axes = {"m", "scales_m", "new_scales_m"},
                                       .unit = is_padded || arrays.from.options.block_2d ? cubind::fp8::kBlock : 1}};
  if (!is_padded) factors.push_back({.axes = {"n", "scales_n", "new_scales_n"}, .unit = cubind::fp8::kBlock});
  return factors;
}

bool register_conversion(Conversion kind) {
  std::vector<AttributeRule> attributes;
  if (kind != Conversion::kTranspose) {
    attributes.push_back(AttributeRule::choice("scale_layout", {"plain", "padded", "swizzled"}));
  }
  if (kind == Conversion::kToMxfp8) attributes.push_back(AttributeRule::flag("block_2d"));
  const auto backend = [kind](std::string name, int lowest_sm) {
    const bool is_tuned = name == "tuned";
    return GpuBackend{.name = std::move(name),
                      .why_not = [=](const Call&, const DeviceInfo& gpu) { return why_too_old(gpu, lowest_sm); },
                      .plan = std::bind_front(plan_conversion, kind, is_tuned)};
  };
  return register_op({.name = "fp8." + conversion_name(kind),
                      .attributes = std::move(attributes),
                      .operands = std::bind_front(conversion_operands, kind),
                      .check = std::bind_front(check_conversion, kind),
                      .independent = [kind](const Call& call, const Sizes&) { return conversion_factors(kind, call); },
                      .factors = std::bind_front(conversion_factors, kind),
                      .run_cpu = std::bind_front(convert_on_cpu, kind),
                      .gpu_backends = {backend("tuned", 89), backend("portable", 80)}});
}

const bool kConversionsAreRegistered = register_conversion(Conversion::kTranspose) &&
                                       register_conversion(Conversion::kToMxfp8) &&
                                       register_conversion(Conversion::kFromMxfp8);

}  // namespace
}  // namespace cubind::mxfp8

namespace cubind::fp8 {
namespace {

Operation converting(Call call, const ConversionOptions& options) {
  call.attributes["scale_layout"] = spelling(options.scale_layout);
  if (options.block_2d) call.attributes["block_2d"] = true;
  return {std::move(call), options.backend};
}

}  // namespace

Operation transpose(Spec data, Spec scales, const BackendOptions& backend) {
  return {make_call("fp8.transpose", {{"data", std::move(data)}, {"scales", std::move(scales)}}), backend};
}

Operation to_mxfp8(Spec data, Spec scales, const ConversionOptions& options) {
  return converting(make_call("fp8.to_mxfp8", {{"data", std::move(data)}, {"scales", std::move(scales)}}), options);
}

Operation from_mxfp8(Spec data, Spec scales, const ConversionOptions& options) {
  return converting(make_call("fp8.from_mxfp8", {{"data", std::move(data)}, {"scales", std::move(scales)}}), options);
}

}  // namespace cubind::fp8
