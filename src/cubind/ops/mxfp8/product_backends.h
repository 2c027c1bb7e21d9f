// The backends of matmul and mla_q_projection.
#pragma once

#include "cubind/ops/mxfp8/product.h"

namespace cubind::mxfp8 {

void matmul_on_cpu(const Call& call, const HostTensors& tensors);
void project_on_cpu(const Call& call, const HostTensors& tensors);

GpuBackend portable_matmul();
GpuBackend portable_projection();

}  // namespace cubind::mxfp8
