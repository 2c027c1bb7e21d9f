// Blockwise fp8's casts as the build compiles them: one for each wide type, with the options as arguments.
#include "cubind/ops/cast/gpu/blockwise/conversions.cuh"
#include "cubind/ops/cast/gpu/blockwise/quantize.cuh"
#include "cubind/ops/cast/gpu/dequantize.cuh"

namespace cubind::mxfp8 {

template <packed::Type kWide>
using PortableSquare = Tile<kWide, kPortableSquare<kWide>>;

#define CUBIND_BLOCKWISE_KERNELS(name, type)                                                                       \
  extern "C" __global__ void __launch_bounds__(PortableSquare<packed::Type::type>::kThreads)                       \
      quantize_##name(const __grid_constant__ QuantizeParams params, Options options, Blockwise blockwise) {       \
    quantize_blockwise_tile<PortableSquare<packed::Type::type>>(params, options, blockwise);                       \
  }                                                                                                                \
  extern "C" __global__ void dequantize_##name(const __grid_constant__ DequantizeParams params, Options options) { \
    dequantize_blockwise_tile<Tile<packed::Type::type, kPortableTiling>>(params, options);                         \
  }

CUBIND_BLOCKWISE_KERNELS(bfloat16, kBf16)
CUBIND_BLOCKWISE_KERNELS(float16, kFp16)
CUBIND_BLOCKWISE_KERNELS(float32, kFp32)

#define CUBIND_CONVERSION_KERNEL(name, square)                                             \
  extern "C" __global__ void name##_any(const __grid_constant__ ConversionParams params) { \
    name##_tile<ConversionTile<false, square>>(params);                                    \
  }

CUBIND_CONVERSION_KERNEL(transpose, true)
CUBIND_CONVERSION_KERNEL(to_mxfp8, true)
CUBIND_CONVERSION_KERNEL(from_mxfp8, false)

}  // namespace cubind::mxfp8
