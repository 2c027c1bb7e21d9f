// The kernel of fp8.matmul that the build compiles. It widens its operands to bf16.
#include "cubind/ops/matmul/shared/portable_mainloop.cuh"

namespace cubind::mxfp8::portable {

extern "C" __global__ void __launch_bounds__(kThreads, 2)
    blockwise_matmul(const __grid_constant__ MatmulParams params) {
  multiply<Form::kBlockwise>(params);
}

}  // namespace cubind::mxfp8::portable
