// Prepares the rows of a skinny MXFP8 product: casts them if they are wide, and widens them in the order of its terms.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/matmul/shared/sm90/exact.cuh"

namespace cubind::mxfp8::sm90 {

/// The same two terms of each of the four blocks of a step.
struct Chunk {
  static constexpr int kInStep = kSkinnyDepth / 8;

  float elements[4][2];
  int codes[4];

  __device__ __forceinline__ static int term_of(int index, int block) {
    return index / kInStep * kSkinnyDepth + block * kBlock + index % kInStep * 2;
  }

  __device__ __forceinline__ void read(const Line& line, int k, int index) {
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const int term = term_of(index, at / 2) + at % 2;
      if (at % 2 == 0) codes[at / 2] = line.code(min(term, k - 1));
      const float element = line.element(min(term, k - 1));
      elements[at / 2][at % 2] = term < k ? element : 0;
    }
  }

  /// All lanes call it. It also stores what it has cast, since sums may have to be recomputed from that.
  template <Type kType>
  __device__ __forceinline__ void cast(const RowCast& cast, Index row, int index) {
    const int k = cast.k;
#pragma unroll
    for (int at = 0; at < 8; ++at) {
      const int term = term_of(index, at / 2) + at % 2;
      const Index offset = row * k + min(term, k - 1);
      const unsigned word = kType == Type::kFp32 ? reinterpret_cast<const unsigned*>(cast.from)[offset]
                                                 : reinterpret_cast<const unsigned short*>(cast.from)[offset];
      elements[at / 2][at % 2] = term < k ? packed::element<kType>(&word, 0) : 0;
    }
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      auto& [first, second] = elements[block];
      const float largest = max_of_lanes<kInStep>(fmaxf(fmaxf(fabsf(first), fabsf(second)), 0));
      codes[block] = scale_code(largest, Format::kE4m3);
      const float inverse = scale_of_cast(largest, kBlock).inverse;
      const float scaled[4] = {first * inverse, second * inverse};
      const unsigned short bytes = fp8::from_floats<Format::kE4m3>(scaled);
      const float2 pair = decode_pair(bytes, Format::kE4m3);
      first = pair.x, second = pair.y;
      const int term = term_of(index, block);
      if (term < k) cast.data[row * k + term] = bytes;
      if (term + 1 < k) cast.data[row * k + term + 1] = bytes >> 8;
      if (term < k && term % kBlock == 0) cast.scales[row * ceil_div(k, kBlock) + term / kBlock] = codes[block];
    }
  }
};

/// A thread block takes one row. `cast` fills the buffers of `a` if Config::casts, and is not used otherwise.
template <class Config>
__global__ void __launch_bounds__(1024)
    arrange_rows(const __grid_constant__ Operand a, const __grid_constant__ RowCast cast, int k, uint4* arranged) {
  /// A row that stays below this code is lifted further, or its sums with a lossy line would all be small.
  constexpr int kLowCode = 96;
  __shared__ int highest_of_warps[32];
  const unsigned entry = Config::batched ? blockIdx.x / a.factor.lines : 0;
  const int row = blockIdx.x - entry * a.factor.lines;
  const Line line(a.factor, k, entry, row);
  const Index wide_row = a.factor.data_batch.matrix(entry) * a.factor.lines + row;
  const int chunks = ceil_div(k, kSkinnyDepth) * Chunk::kInStep;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Chunk chunk;
  const auto fill = [&](int index) {
    if constexpr (Config::casts) {
      chunk.cast<Type{Config::a_type}>(cast, wide_row, index);
    } else {
      chunk.read(line, k, index);
    }
  };
  int highest = -1;  // Of the blocks that are not zero.
  // Backwards, so that the first chunk is at hand afterwards.
  for (int first = (chunks - 1) / blockDim.x * blockDim.x; first >= 0; first -= blockDim.x) {
    fill(first + threadIdx.x);
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      if (chunk.elements[block][0] != 0 || chunk.elements[block][1] != 0)
        highest = max(highest, chunk.codes[block] % 255);
    }
  }
  highest = __reduce_max_sync(kWholeWarp, highest);
  if (lane_index() == 0) highest_of_warps[threadIdx.x / 32] = highest;
  __syncthreads();
  highest = __reduce_max_sync(kWholeWarp, highest_of_warps[min(lane_index(), blockDim.x / 32 - 1)]);
  const int drop = highest >= 0 && highest < kLowCode ? drop_for(highest) : max(drop_for(highest), 0);
  bool is_lossy = false;
  for (int first = 0; first < chunks; first += blockDim.x) {
    const int index = first + threadIdx.x;
    if (first > 0) fill(index);
    uint32_t pairs[4];
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const auto [one, other] = chunk.elements[block];
      const int code = chunk.codes[block];
      // A block of zeros may have any code.
      const float scale = shifted_scale(code == 255 ? code : min(code, max(highest, 0)), kLift - drop);
      pairs[block] = Bf16::pack(one * scale, other * scale);
      is_lossy |= is_lost(one, code, drop) || is_lost(other, code, drop);
    }
    if (index < chunks) arranged[Index{blockIdx.x} * chunks + index] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
  is_lossy = drop > 0 && __syncthreads_or(is_lossy);
  if (threadIdx.x == 0) a.states[blockIdx.x] = {drop, is_lossy};
}

}  // namespace cubind::mxfp8::sm90
