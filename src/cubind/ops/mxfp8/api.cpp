#include "cubind/ops/mxfp8/api.h"

namespace cubind::mxfp8 {
namespace {

std::string spelling(Direction value) { return spell(value, {"rowwise", "colwise", "both"}); }
std::string spelling(ScaleLayout value) { return spell(value, {"plain", "padded", "swizzled"}); }

}  // namespace

Operation quantize(Spec x, const QuantizeOptions& options) {
  return {{.op = "mxfp8.quantize",
           .inputs = {{"x", std::move(x)}},
           .attributes = {{"direction", spelling(options.direction)},
                          {"format", spell(options.format, {"e4m3", "e5m2"})},
                          {"block_2d", options.block_2d},
                          {"scale_layout", spelling(options.scale_layout)},
                          {"rounding", spell(options.rounding, {"rceil", "floor"})}}},
          options.backend};
}

Operation dequantize(Spec data, Spec scales, const DequantizeOptions& options) {
  return {{.op = "mxfp8.dequantize",
           .inputs = {{"data", std::move(data)}, {"scales", std::move(scales)}},
           .attributes = {{"direction", spelling(options.direction)},
                          {"scale_layout", spelling(options.scale_layout)},
                          {"dtype", std::string(name_of(options.dtype))}}},
          options.backend};
}

}  // namespace cubind::mxfp8
