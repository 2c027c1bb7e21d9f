// A call of one of the ops that take quantized arrays and give others, and their backends.
#pragma once

#include "cubind/dispatch/operation.h"
#include "cubind/ops/cast/problem.h"

namespace cubind::mxfp8 {

enum class Conversion : uint8_t { kTranspose, kToMxfp8, kFromMxfp8 };

inline std::string conversion_name(Conversion kind) { return spell(kind, {"transpose", "to_mxfp8", "from_mxfp8"}); }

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

void convert_on_cpu(Conversion kind, const Call& call, const HostTensors& tensors);
void plan_conversion(Conversion kind, bool is_tuned, const Call& call, const DeviceInfo& gpu, Plan& plan);

}  // namespace cubind::mxfp8
