// The backends of paged attention.
#pragma once

#include "cubind/dispatch/op.h"

namespace cubind::attention::paged {

void run_on_cpu(const Call& call, const HostTensors& tensors);
std::vector<GpuBackend> gpu_backends();

}  // namespace cubind::attention::paged
