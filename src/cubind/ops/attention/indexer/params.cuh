// The arguments and the tiles of the indexer's kernels. The host compiles this too.
#pragma once

#include "cubind/device/parameters.cuh"

namespace cubind::attention::indexer {

/// Narrower heads are padded with zeros to this, in shared memory.
inline constexpr int kDim = 128;
inline constexpr int kMaxHeads = 64;
inline constexpr int kTileKeys = 64;
inline constexpr int kListThreads = 128;
inline constexpr int kSelectThreads = 512;
inline constexpr int kRoundThreads = 256;
inline constexpr int kKeyStages = 5;

/// Sixteen spare bytes keep the eight rows of an ldmatrix in different banks.
inline constexpr int kRowBytes = 2 * kDim + 16;
inline constexpr int kGateRowBytes = 2 * kMaxHeads + 16;
inline constexpr int kScoresSmemBytes = (kMaxHeads + 2 * kTileKeys) * kRowBytes + 4 * kMaxHeads;
inline constexpr int kGradientsSmemBytes = kScoresSmemBytes + kTileKeys * kGateRowBytes + 4 * 4 * kMaxHeads;

struct Range {
  int start;
  int end;
};

struct Params {
  const unsigned short* q;
  const unsigned short* k;
  const float* weights;
  const int* starts;  ///< These two may be null.
  const int* ends;
  int q_len;
  int kv_len;
  int heads;
  int dim;
  int top_k;
};

/// The keys that a query chooses from. `row` counts queries over the whole batch.
CUBIND_HOST_DEVICE Range candidates_of(const int* starts, const int* ends, long long row, int kv_len) {
  const auto within = [&](int value, int lowest) {
    return value < lowest ? lowest : (value > kv_len ? kv_len : value);
  };
  const int start = starts == nullptr ? 0 : within(starts[row], 0);
  return {start, ends == nullptr ? kv_len : within(ends[row], start)};
}

/// An integer that rises with the score, and is never 0. Both zeros give the same, and NaN is above all numbers.
CUBIND_HOST_DEVICE unsigned rank_of(unsigned score_bits) {
  const unsigned magnitude = score_bits & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return 0xFFFFFFFF;
  return score_bits == magnitude ? 0x80000000 + magnitude : 0x80000000 - magnitude;
}

/// A run of queries of each batch entry, whose scores are in memory together.
struct Chunk {
  float* scores;  ///< [batch, queries, pitch]
  int first_query;
  int queries;
  int pitch;  ///< kv_len in whole tiles.
};

struct Gradients {
  const float* d_scores;
  unsigned short* dq;
  float* dk_sums;  ///< [batch, kv_len, kDim], with the columns in the order of gradients.cuh.
  float* d_weights;
};

struct TensorMaps {
  device::TensorMap q;
  device::TensorMap k;
};

}  // namespace cubind::attention::indexer
