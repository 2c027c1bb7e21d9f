// The backends of quantize and dequantize.
#pragma once

#include "cubind/dispatch/op.h"

namespace cubind::mxfp8 {

void quantize_on_cpu(const Call& call, const HostTensors& tensors);
void dequantize_on_cpu(const Call& call, const HostTensors& tensors);

}  // namespace cubind::mxfp8
