// The gradients of one query's scores (sm_80 on).
//
// A key's gate for a head is 1 where their dot product is positive. With u[head] as the sum of gate * d_score * key,
// dq is weight * u and d_weight is q . u. Weights and d_scores enter the products divided by a power of two near their
// largest, since a loss's gradients are often too small for fp16.
#pragma once

#include "cubind/ops/attention/indexer/scores.cuh"

namespace cubind::attention::indexer {

struct GradientsShared : ScoresShared {
  char gates[kTileKeys][kGateRowBytes];
  float of_warps[4][kMaxHeads];
};
static_assert(sizeof(GradientsShared) == kGradientsSmemBytes);

/// A power of two whose reciprocal is finite too.
__device__ __forceinline__ float unit_near(float magnitude) {
  return __int_as_float(clamp(__float_as_int(magnitude) >> 23, 1, 253) << 23);
}

/// Each 16 sums of a key lie as four lanes hold them: columns 0 1 8 9, then 2 3 10 11, and so on.
__device__ __forceinline__ void add_to_sums(float* to, float4 value) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(to), value);
#else
  atomicAdd(to, value.x);
  atomicAdd(to + 1, value.y);
  atomicAdd(to + 2, value.z);
  atomicAdd(to + 3, value.w);
#endif
}

/// One block for each query. A warp adds dk of its 16 keys, and holds u of all heads for 32 columns.
template <class Element>
__device__ __forceinline__ void differentiate(const Params& params, const int* indices, const Gradients& gradients) {
  constexpr int kHeadTiles = kMaxHeads / 16;
  auto& shared = dynamic_smem<GradientsShared>();
  const int64_t row = blockIdx.x;
  const int warp = threadIdx.x / 32;
  const int pair = lane_index() % 4 * 2;
  const ListedKeys list = {indices + row * params.top_k, params.kv_len};
  const float* d_scores = gradients.d_scores + row * params.top_k;
  float* dk_sums = gradients.dk_sums + row / params.q_len * params.kv_len * kDim;
  KeyWalk<Element, ListedKeys> walk(params, shared, row, list);

  float largest = 0;
  for (int place = threadIdx.x; place < params.top_k; place += kListThreads) {
    if (list(place) >= 0) largest = fmaxf(largest, fabsf(d_scores[place]));
  }
  largest = max_of_lanes<32>(largest);
  if (lane_index() == 0) shared.of_warps[warp][0] = largest;
  __syncthreads();
  const float d_unit = unit_near(max_of_lanes<4>(shared.of_warps[lane_index() % 4][0]));
  const float weight_unit =
      unit_near(max_of_lanes<32>(fmaxf(fabsf(shared.weights[lane_index()]), fabsf(shared.weights[lane_index() + 32]))));
  const float per_d_unit = 1 / d_unit;
  const float per_weight_unit = 1 / weight_unit;

  float u[kHeadTiles][16] = {};
  walk.run({0, params.top_k}, [&](int place, int own_key, int stage) {
    const float own_d = own_key >= 0 ? d_scores[place] : 0;
    const float d[2] = {__shfl_sync(kWholeWarp, own_d, lane_index() / 4),
                        __shfl_sync(kWholeWarp, own_d, lane_index() / 4 + 8)};
    float dk[kDim / 16][8] = {};
    for (int head = 0; head < params.heads; head += 16) {
      float dots[8];
      walk.multiply(dots, head);
      uint32_t weighted[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto gated = [&](float first, float second) {
          return Element::pack(dots[2 * i] > 0 ? first : 0, dots[2 * i + 1] > 0 ? second : 0);
        };
        weighted[i] = gated(walk.weight(head, 2 * i) * per_weight_unit, walk.weight(head, 2 * i + 1) * per_weight_unit);
        char* gates = shared.gates[warp * 16 + lane_index() / 4 + i % 2 * 8];
        *reinterpret_cast<uint32_t*>(gates + 2 * (head + i / 2 * 8 + pair)) =
            gated(d[i % 2] * per_d_unit, d[i % 2] * per_d_unit);
      }
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        uint32_t columns[4];
        load_matrices_transposed(columns, down_first(shared.q[head]) + 32 * step);
        mma<Element>(dk[step], weighted, columns[0], columns[1]);
        mma<Element>(dk[step] + 4, weighted, columns[2], columns[3]);
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int key = __shfl_sync(kWholeWarp, own_key, lane_index() / 4 + 8 * half);
      const float factor = d[half] * weight_unit;
#pragma unroll
      for (int step = 0; step < kDim / 16; ++step) {
        const float* sums = dk[step] + 2 * half;
        if (key < 0 || 16 * step >= params.dim) continue;
        add_to_sums(dk_sums + int64_t{key} * kDim + 16 * step + 2 * pair,
                    {sums[0] * factor, sums[1] * factor, sums[4] * factor, sums[5] * factor});
      }
    }
    __syncthreads();
#pragma unroll
    for (int first = 0; first < kTileKeys; first += 16) {
      uint32_t columns[8];
      load_matrices_transposed(columns, down_first(shared.keys[stage][first]) + 64 * warp);
      load_matrices_transposed(columns + 4, down_first(shared.keys[stage][first]) + 64 * warp + 32);
#pragma unroll
      for (int tile = 0; tile < kHeadTiles; ++tile) {
        if (16 * tile >= params.heads) continue;
        uint32_t gates[4];
        load_matrices_transposed(gates, across_first(shared.gates[first], kGateRowBytes) + 32 * tile);
#pragma unroll
        for (int j = 0; j < 4; ++j) mma<Element>(u[tile] + 4 * j, gates, columns[2 * j], columns[2 * j + 1]);
      }
    }
  });

  __syncthreads();
#pragma unroll
  for (int group = 0; group < 2 * kHeadTiles; ++group) {
    if (8 * group >= params.heads) continue;
    const int head = 8 * group + lane_index() / 4;
    float dot = 0;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int column = 32 * warp + 8 * j + pair;
      const float first = u[group / 2][4 * j + group % 2 * 2] * d_unit;
      const float second = u[group / 2][4 * j + group % 2 * 2 + 1] * d_unit;
      const float2 q = Element::unpack(*reinterpret_cast<const uint32_t*>(shared.q[head] + 2 * column));
      dot += q.x * first + q.y * second;
      if (head >= params.heads || column >= params.dim) continue;
      *reinterpret_cast<uint32_t*>(gradients.dq + (row * params.heads + head) * params.dim + column) =
          Element::pack(first * shared.weights[head], second * shared.weights[head]);
    }
    dot = sum_of_lanes<4>(dot);
    if (pair == 0) shared.of_warps[warp][head] = dot;
  }
  __syncthreads();
  if (const int head = threadIdx.x; head < params.heads) {
    const auto& parts = shared.of_warps;
    gradients.d_weights[row * params.heads + head] = parts[0][head] + parts[1][head] + parts[2][head] + parts[3][head];
  }
}

/// One thread for each pair of dk's elements.
template <class Element>
__device__ __forceinline__ void round_dk(const float* sums, uint32_t* dk, int64_t pairs, int dim) {
  const int64_t at = int64_t{blockIdx.x} * kRoundThreads + threadIdx.x;
  if (at >= pairs) return;
  const int pair = at % (dim / 2);
  const float* from = sums + at / (dim / 2) * kDim + pair / 8 * 16 + pair % 4 * 4 + pair / 4 % 2 * 2;
  dk[at] = Element::pack(from[0], from[1]);
}

}  // namespace cubind::attention::indexer
