// Takes each query's best keys from its row of scores: a radix search for the threshold, then one pass in order.
#pragma once

#include "cubind/ops/attention/indexer/rows.cuh"

namespace cubind::attention::indexer {

inline constexpr int kRun = 8;
inline constexpr int kDigitBits = 11;
inline constexpr int kBins = 1 << kDigitBits;

/// Those of the keys from `first`, or 0 outside the range.
__device__ __forceinline__ void load_ranks(uint32_t (&ranks)[kRun], const float* scores, int first, Range range) {
  const auto* bits = reinterpret_cast<const uint32_t*>(scores + first);
  if (first >= range.start && first + kRun <= range.end) {
    const uint4 low = reinterpret_cast<const uint4*>(bits)[0];
    const uint4 high = reinterpret_cast<const uint4*>(bits)[1];
    const uint32_t all[kRun] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
    for (int i = 0; i < kRun; ++i) ranks[i] = rank_of(all[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kRun; ++i) ranks[i] = first + i >= range.start && first + i < range.end ? rank_of(bits[i]) : 0;
  }
}

/// The best keys are all those whose rank >> shift is above `prefix`, and the first `ties` of those equal to it.
struct Threshold {
  uint32_t prefix;
  int shift;
  int ties;
};

__device__ __forceinline__ Threshold find_threshold(const float* scores, Range range, int top_k) {
  constexpr int kEach = kBins / kSelectThreads;
  __shared__ int counts[kBins];
  __shared__ int3 found;
  Threshold threshold = {0, 32, top_k};
  // A thread owns the same bins in each pass, the highest first.
  const int highest = kBins - 1 - kEach * threadIdx.x;
  while (threshold.shift > 0) {
    const int bits = min(threshold.shift, kDigitBits);
    threshold.shift -= bits;
    threshold.prefix <<= bits;
    for (int i = 0; i < kEach; ++i) counts[highest - i] = 0;
    __syncthreads();
    for (int first = (range.start / kRun + threadIdx.x) * kRun; first < range.end; first += kRun * kSelectThreads) {
      uint32_t ranks[kRun];
      load_ranks(ranks, scores, first, range);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const uint32_t digit = (ranks[i] >> threshold.shift) - threshold.prefix;
        if (digit < 1U << bits) atomicAdd(&counts[digit], 1);
      }
    }
    __syncthreads();
    int own = 0;
    for (int i = 0; i < kEach; ++i) own += counts[highest - i];
    int wanted = threshold.ties - scan_block(own).before;
    for (int i = 0; i < kEach; ++i) {
      const int count = counts[highest - i];
      if (wanted > 0 && wanted <= count) found = {highest - i, wanted, count};
      wanted -= count;
    }
    __syncthreads();
    threshold.prefix += found.x;
    threshold.ties = found.y;
    if (found.y == found.z) break;
  }
  return threshold;
}

__device__ __forceinline__ void select_keys(const Params& params, const Chunk& chunk, int* indices) {
  const int64_t row = row_of_block(params, chunk);
  const Range range = candidates_of(params.starts, params.ends, row, params.kv_len);
  int* list = indices + row * params.top_k;
  if (range.end - range.start <= params.top_k) {
    for (int at = threadIdx.x; at < params.top_k; at += kSelectThreads) {
      list[at] = range.start + at < range.end ? range.start + at : -1;
    }
    return;
  }
  const float* scores = chunk.scores + int64_t{blockIdx.x} * chunk.pitch;
  const Threshold threshold = find_threshold(scores, range, params.top_k);
  int better = 0;
  int tied = 0;
  for (int base = range.start / kRun * kRun; base < range.end; base += kRun * kSelectThreads) {
    const int first = base + kRun * threadIdx.x;
    uint32_t ranks[kRun];
    load_ranks(ranks, scores, first, range);
    int both = 0;  // Ties count in the high half.
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      ranks[i] >>= threshold.shift;
      both += ranks[i] > threshold.prefix ? 1 : (ranks[i] == threshold.prefix ? 1 << 16 : 0);
    }
    const Scan<int> scan = scan_block(both);
    int tie = tied + (scan.before >> 16);
    int place = better + (scan.before & 0xFFFF) + min(tie, threshold.ties);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (ranks[i] > threshold.prefix || (ranks[i] == threshold.prefix && tie++ < threshold.ties)) {
        list[place++] = first + i;
      }
    }
    better += scan.total & 0xFFFF;
    tied += scan.total >> 16;
  }
}

}  // namespace cubind::attention::indexer
