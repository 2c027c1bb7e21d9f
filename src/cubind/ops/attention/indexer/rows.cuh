// What the indexer's kernels share: which query and keys a block has.
#pragma once

#include "cubind/device/math.cuh"
#include "cubind/ops/attention/indexer/params.cuh"

namespace cubind::attention::indexer {

using namespace device;

/// Keeps NaN, which fmaxf would hide.
__device__ __forceinline__ float relu(float x) {
  float y;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
  return y;
}

/// The keys whose scores are needed. A query that takes all its candidates needs none.
__device__ __forceinline__ Range contested_keys(const Params& params, int64_t row) {
  const Range range = candidates_of(params.starts, params.ends, row, params.kv_len);
  return range.end - range.start > params.top_k ? range : Range{0, 0};
}

/// For a grid with one block for each query of the chunk.
__device__ __forceinline__ int64_t row_of_block(const Params& params, const Chunk& chunk) {
  return int64_t{blockIdx.x / chunk.queries} * params.q_len + chunk.first_query + blockIdx.x % chunk.queries;
}

/// The places of block blockIdx.y, in whole tiles from a multiple of kTileKeys.
__device__ __forceinline__ Range share_of(Range all) {
  const int start = all.start / kTileKeys * kTileKeys;
  const int each = ceil_div(ceil_div(all.end - start, kTileKeys), gridDim.y) * kTileKeys;
  const int first = start + blockIdx.y * each;
  return {first, min(first + each, all.end)};
}

}  // namespace cubind::attention::indexer
