// The slots in which the pieces of a column leave their sums of dk and dv.
#pragma once

#include "cubind/ops/attention/sparse/sm90/dq_sums.cuh"
#include "cubind/ops/attention/sparse/sm90/params.cuh"

namespace cubind::attention {

/// The calling lane's first four sums of dk or dv, for the 16 keys of `warp`. Those of 8 features on are 32 further.
__device__ __forceinline__ float4* piece_sums(const Pieces& pieces, int slot, int warp, bool of_values) {
  return pieces.sums + ((slot * (Params::block / 16) + warp) * 2 + of_values) * (kDim / 8 * 32) + lane_index();
}

template <int kCount>
__device__ __forceinline__ void save_piece(float4* to, const float (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount / 4; ++i) __stcg(to + 32 * i, four_of(sums, i));
}

}  // namespace cubind::attention
