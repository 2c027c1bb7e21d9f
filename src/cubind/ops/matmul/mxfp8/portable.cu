// The matmul kernel that the build compiles. It takes formats, directions and layouts as arguments.
#include "cubind/ops/matmul/shared/portable_mainloop.cuh"

namespace cubind::mxfp8::portable {

extern "C" __global__ void __launch_bounds__(kThreads, 2) matmul(const __grid_constant__ MatmulParams params) {
  multiply<Form::kMx>(params);
}

}  // namespace cubind::mxfp8::portable
