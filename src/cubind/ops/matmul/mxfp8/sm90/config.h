// The knobs of Hopper's matmul kernels, and their defaults.
#pragma once

#include "cubind/ops/matmul/mxfp8/params.cuh"
#include "cubind/ops/matmul/shared/sm90/planner.h"

namespace cubind::mxfp8::sm90 {

struct LargeConfig {
  MainloopConfig mainloop;
  int pieces = 0;  ///< Of the result in shared memory. 0 if TMA cannot store its rows.
};

LargeConfig matmul_config(const Call& call, const Product& problem, const DeviceInfo& gpu);

}  // namespace cubind::mxfp8::sm90
