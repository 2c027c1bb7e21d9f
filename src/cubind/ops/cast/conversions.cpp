// The ops that take quantized arrays and give others: fp8.transpose, fp8.to_mxfp8 and fp8.from_mxfp8.
#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/cast/api.h"
#include "cubind/ops/cast/cpu/tiles.h"
#include "cubind/ops/cast/gpu/grid.h"

namespace cubind::mxfp8 {
namespace {

enum class Conversion : uint8_t { kTranspose, kToMxfp8, kFromMxfp8 };

std::string conversion_name(Conversion kind) { return spell(kind, {"transpose", "to_mxfp8", "from_mxfp8"}); }

/// The input and the output, each as the problem of dequantizing it. Both divide the rows into matrices alike.
struct Converted {
  Problem from;
  Problem to;
  ScaleShape from_scales;
  ScaleShape to_scales;

  Converted(Conversion kind, const Call& call) {
    Call blockwise = call;
    blockwise.op = "fp8.dequantize";
    if (kind == Conversion::kTranspose) blockwise.attributes["block_2d"] = true;
    Call mx = blockwise;
    mx.op = "mxfp8.dequantize";
    blockwise.attributes.erase("scale_layout");
    const Problem of_mx = problem_of(Cast::kDequantize, mx);
    Problem of_blockwise = problem_of(Cast::kDequantize, blockwise);
    of_blockwise.batch = of_mx.batch;
    of_blockwise.m = of_mx.m;
    from = kind == Conversion::kFromMxfp8 ? of_mx : of_blockwise;
    to = kind == Conversion::kToMxfp8 ? of_mx : of_blockwise;
    if (kind == Conversion::kTranspose) std::swap(to.m, to.n);
    from_scales = from.scales(kRows);
    to_scales = to.scales(kRows);
  }
};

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

/// One side's scales on the host.
template <class Element>
struct HostScales {
  Element* data;
  ScaleGrid grid;
  bool swizzled;

  HostScales(void* scales, const Problem& problem)
      : data(static_cast<Element*>(scales)),
        grid{value_of(problem.scales(kRows).lines), value_of(problem.scales(kRows).blocks)},
        swizzled(problem.options.swizzled) {}

  Element& operator()(Index matrix, Index line, Index block) const {
    return data[matrix * grid.lines * grid.blocks + scale_offset(grid, line, block, false, swizzled)];
  }
};

void transpose_on_cpu(const Converted& arrays, const HostTensors& tensors) {
  const HostScales<float> from(tensors.get("scales"), arrays.from);
  const HostScales<float> to(tensors.get("new_scales"), arrays.to);
  const auto* data = tensors.get<uint8_t>("data");
  auto* new_data = tensors.get<uint8_t>("new_data");
  const Index m = value_of(arrays.from.m);
  cpu::for_each_tile(arrays.from, {}, [&](const cpu::Tile& tile) {
    for (int column = 0; column < tile.columns; ++column) {
      const Index across = (tile.column + column) / cubind::fp8::kBlock;
      to(tile.matrix, across, tile.strip) = from(tile.matrix, tile.strip, across);
      uint8_t* line = new_data + (tile.matrix * tile.stride + tile.column + column) * m + tile.row;
      for (int row = 0; row < tile.rows; ++row) line[row] = data[tile.start + row * tile.stride + column];
    }
  });
}

void to_mxfp8_on_cpu(const Converted& arrays, const HostTensors& tensors) {
  const HostScales<float> from(tensors.get("scales"), arrays.from);
  const HostScales<uint8_t> to(tensors.get("new_scales"), arrays.to);
  std::fill_n(to.data, value_of(arrays.to.scales_spec(kRows).size()), 0);
  cpu::for_each_tile(arrays.from, {}, [&](const cpu::Tile& tile) {
    for (Index row = tile.row; row < tile.row + tile.rows; ++row) {
      const Index line = arrays.from.options.block_2d ? tile.strip : row;
      for (Index column = tile.column; column < tile.column + tile.columns; column += kBlock) {
        const int code = cubind::fp8::code_of_scale(from(tile.matrix, line, column / cubind::fp8::kBlock));
        to(tile.matrix, row, column / kBlock) = static_cast<uint8_t>(code);
      }
    }
  });
}

void from_mxfp8_on_cpu(const Converted& arrays, const HostTensors& tensors) {
  constexpr int kRun = cubind::fp8::kBlock / kBlock;
  const HostScales<uint8_t> from(tensors.get("scales"), arrays.from);
  const HostScales<float> to(tensors.get("new_scales"), arrays.to);
  cpu::for_each_tile(arrays.to, {}, [&](const cpu::Tile& tile) {
    cpu::Row<float> values;
    std::array<float, cpu::kTileBlocks> factors;
    for (int row = 0; row < tile.rows; ++row) {
      const auto code = [&](int block) { return from(tile.matrix, tile.row + row, tile.column / kBlock + block); };
      for (int first = 0; first < tile.blocks(); first += kRun) {
        const int end = std::min(first + kRun, tile.blocks());
        int joint = 0;
        for (int block = first; block < end; ++block) joint = cubind::fp8::joint_code(joint, code(block));
        for (int block = first; block < end; ++block) factors[block] = cubind::fp8::shift_factor(code(block), joint);
        to(tile.matrix, tile.row + row, (tile.column / kBlock + first) / kRun) = scale_value(joint);
      }
      cpu::read_row<uint8_t>(tensors.get("data"), tile, row, values,
                             [](uint8_t byte) { return decode(byte, Format::kE4m3); });
      cpu::write_row<uint8_t>(tensors.get("new_data"), tile, row, [&](int block, int i) {
        return encode(values[block][i] * factors[block], Format::kE4m3);
      });
    }
  });
}

void convert_on_cpu(Conversion kind, const Call& call, const HostTensors& tensors) {
  const std::array functions = {transpose_on_cpu, to_mxfp8_on_cpu, from_mxfp8_on_cpu};
  functions.at(static_cast<size_t>(kind))(Converted(kind, call), tensors);
}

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
