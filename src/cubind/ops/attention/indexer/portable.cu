// The kernels that the build compiles: all but Hopper's scoring of every candidate.
#include "cubind/ops/attention/indexer/gradients.cuh"
#include "cubind/ops/attention/indexer/select.cuh"

namespace cubind::attention::indexer {

extern "C" __global__ void __launch_bounds__(kSelectThreads, 4) select_best(Params params, Chunk chunk, int* indices) {
  select_keys(params, chunk, indices);
}

#define CUBIND_INDEXER_KERNELS(name, type)                                                                         \
  extern "C" __global__ void __launch_bounds__(kListThreads) score_candidates_##name(Params params, Chunk chunk) { \
    score_candidates<type>(params, chunk);                                                                         \
  }                                                                                                                \
  extern "C" __global__ void __launch_bounds__(kListThreads)                                                       \
      score_listed_##name(Params params, const int* indices, float* scores) {                                      \
    score_listed<type>(params, indices, scores);                                                                   \
  }                                                                                                                \
  extern "C" __global__ void __launch_bounds__(kListThreads)                                                       \
      score_gradients_##name(Params params, const int* indices, Gradients gradients) {                             \
    differentiate<type>(params, indices, gradients);                                                               \
  }                                                                                                                \
  extern "C" __global__ void __launch_bounds__(kRoundThreads)                                                      \
      round_dk_##name(const float* sums, uint32_t* dk, int64_t pairs, int dim) {                                   \
    round_dk<type>(sums, dk, pairs, dim);                                                                          \
  }

CUBIND_INDEXER_KERNELS(bfloat16, Bf16)
CUBIND_INDEXER_KERNELS(float16, Fp16)

}  // namespace cubind::attention::indexer
