// The kernel of a large matmul, whose operands have been widened.
#pragma once

#include "cubind/ops/matmul/shared/gemm/product.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"

namespace cubind::mxfp8::sm90 {

template <class Config>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    large_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                 const __grid_constant__ gemm::Params params, const __grid_constant__ Widening widening,
                 const __grid_constant__ gemm::Result c) {
  gemm::multiply_and_store<Config>(a, b, params, c, [&] { return Restorer(widening); });
}

}  // namespace cubind::mxfp8::sm90
