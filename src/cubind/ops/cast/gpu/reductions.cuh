// The small kernels around a fused cast, which both GPU backends use: sums of columns, statistics of rows, and
// the strips of groups.
#pragma once

#include "cubind/ops/cast/gpu/operands.cuh"

namespace cubind::mxfp8 {

/// A thread block adds up 32 columns of one result, in a fixed order.
extern "C" __global__ void __launch_bounds__(kReductionThreads) sum_dbias(const __grid_constant__ DbiasParams params) {
  constexpr int kWarps = kReductionThreads / 32;
  __shared__ float of_warps[kWarps][32];
  const unsigned across = (params.n + 31) / 32;
  const unsigned result = blockIdx.x / across;
  const Index column = Index{blockIdx.x % across} * 32 + device::lane_index();
  Index first = result * params.strips;
  int strips = params.strips;
  if (params.groups.count > 0) {
    const unsigned matrix = result / params.groups.count;
    const int wanted = result % params.groups.count;
    const Group group = find_group(params.groups, matrix, params.m, [&](int at, unsigned) { return at == wanted; });
    first = matrix * params.strips + group.first_block;
    strips = (group.rows + kBlock - 1) / kBlock;
  }
  if (column >= params.n) strips = 0;
  const int warp = threadIdx.x / 32;
  float sum = 0;
  // All the loads of a batch are in flight together, which those of an unrolled loop's remainder are not.
  constexpr int kBatch = 16;
#pragma unroll 1
  for (int top = warp; top < strips; top += kBatch * kWarps) {
    const float* from = params.column_sums + (first + top) * params.n + column;
    float parts[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) parts[i] = top + i * kWarps < strips ? from[i * kWarps * params.n] : 0.0F;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sum += parts[i];
  }
  of_warps[warp][device::lane_index()] = sum;
  __syncthreads();
  if (warp > 0 || column >= params.n) return;
#pragma unroll
  for (int other = 1; other < kWarps; ++other) sum += of_warps[other][threadIdx.x];
  params.dbias[result * params.n + column] = sum;
}

/// A thread block takes a matrix, and a thread a group.
extern "C" __global__ void __launch_bounds__(kReductionThreads)
    list_strips(const __grid_constant__ StripsParams params) {
  Strip* list = params.list + blockIdx.x * params.strips;
  Index earlier_rows = 0;
  unsigned earlier_strips = 0;
  for (int first = 0; first <= params.groups.count; first += kReductionThreads) {
    const Index size = group_size(params.groups, blockIdx.x, first + threadIdx.x, params.m);
    const device::Scan<Index> rows = device::scan_block(size);
    const unsigned start = min(earlier_rows + rows.before, params.m);
    const unsigned end = min(start + size, params.m);
    const device::Scan<unsigned> strips = device::scan_block((end - start + kBlock - 1) / kBlock);
    Strip* to = list + earlier_strips + strips.before;
    for (unsigned row = start; row < end; row += kBlock) *to++ = {row, min(static_cast<int>(end - row), kBlock)};
    earlier_rows += rows.total;
    earlier_strips += strips.total;
  }
  for (unsigned extra = threadIdx.x; earlier_strips + extra < params.strips; extra += kReductionThreads) {
    list[earlier_strips + extra] = {static_cast<unsigned>(params.m) + extra * kBlock, 0};
  }
}

/// This lane's part of the sum of x - center, or of its square. It reads aligned vectors, and what is left one by one.
template <packed::Type kType>
__device__ __forceinline__ float sum_row(const StatsParams& params, Index row, float center, bool squared) {
  constexpr int kVector = 4 * packed::kPerWord<kType>;
  constexpr int kBatch = 4;
  const Byte* start = params.x.data + row * params.n * (16 / kVector);
  const Index head = min(Index{(-vector_io::misalignment(start, 16) & 15) / (16 / kVector)}, params.n);
  const Index vectors = (params.n - head) / kVector;
  const int lane = device::lane_index();
  float sum = 0;
  const auto add = [&](float value) { sum += (value - center) * (squared ? value - center : 1.0F); };
#pragma unroll 1
  for (Index first = lane; first < vectors; first += 32 * kBatch) {
    Words<4> batch[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + 32 * i < vectors)
        batch[i] = vector_io::load<4>(start + head * (16 / kVector) + 16 * (first + 32 * i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + 32 * i >= vectors) break;
#pragma unroll
      for (int at = 0; at < kVector; ++at) add(packed::element<kType>(batch[i].word, at));
    }
  }
  if (const Index at = lane < head ? lane : lane + vectors * kVector; at < params.n)
    add(load_element<kType>(start, at));
  return sum;
}

/// A warp takes a row. LayerNorm reads it again, from the cache, for the squares about the mean.
extern "C" __global__ void __launch_bounds__(kReductionThreads) row_stats(const __grid_constant__ StatsParams params) {
  const Index row = Index{blockIdx.x} * (kReductionThreads / 32) + threadIdx.x / 32;
  if (row >= params.rows) return;
  const auto mean_of = [&](float center, bool squared) {
    const auto sum = params.x.type == packed::Type::kBf16 ? sum_row<packed::Type::kBf16>(params, row, center, squared)
                     : params.x.type == packed::Type::kFp16
                         ? sum_row<packed::Type::kFp16>(params, row, center, squared)
                         : sum_row<packed::Type::kFp32>(params, row, center, squared);
    return device::sum_of_lanes<32>(sum) / static_cast<float>(params.n);
  };
  const float mean = params.mean == nullptr ? 0.0F : mean_of(0, false);
  const float variance = mean_of(mean, true);
  if (device::lane_index() > 0) return;
  if (params.mean != nullptr) params.mean[row] = mean;
  params.rstd[row] = 1.0F / sqrtf(variance + params.epsilon);
}

}  // namespace cubind::mxfp8
