// The kernels that the build compiles: the dealt schedule for each type and padded dim, with the options as an
// argument.
#include "cubind/ops/attention/paged/dealt.cuh"

namespace cubind::attention::paged {

template <class Type, int kDim>
struct Portable {
  using Element = Type;
  static constexpr Tiling kTiling = kPortableTiling<kDim>;
  static constexpr Overlap kOverlap = Overlap::kNever;
  static constexpr bool kWideFetch = kDim > 64;
};

#define CUBIND_PAGED_KERNELS(name, type, dim)                                                          \
  extern "C" __global__ void __launch_bounds__(32 * kPortableTiling<dim>.warps, 1)                     \
      attend_##name##_##dim(const __grid_constant__ Params params, Features features, Pieces pieces) { \
    attend_to_stretch<Portable<type, dim>>(params, features, pieces);                                  \
  }                                                                                                    \
  extern "C" __global__ void __launch_bounds__(kMergeThreads)                                          \
      merge_##name##_##dim(const __grid_constant__ Params params, Features features, Pieces pieces) {  \
    merge_pieces<Portable<type, dim>>(params, features, pieces);                                       \
  }

CUBIND_PAGED_KERNELS(bfloat16, Bf16, 64)
CUBIND_PAGED_KERNELS(bfloat16, Bf16, 128)
CUBIND_PAGED_KERNELS(bfloat16, Bf16, 256)
CUBIND_PAGED_KERNELS(float16, Fp16, 64)
CUBIND_PAGED_KERNELS(float16, Fp16, 128)
CUBIND_PAGED_KERNELS(float16, Fp16, 256)

}  // namespace cubind::attention::paged
