// The kernel that makes a product's operand, a tile at a time: it gathers rows, or computes the gate or its gradient.
#pragma once

#include "cubind/ops/matmul/grouped/rows/gate_vectors.cuh"
#include "cubind/ops/matmul/grouped/rows/tile_store.cuh"

namespace cubind::grouped {

/// What the lane that looked up a thread's row number `vector` has found.
template <class Number>
__device__ __forceinline__ Number of_vector(Number own, int vector) {
  return __shfl_sync(device::kWholeWarp, own, vector, 16);
}

/// A thread has the loads of kLoads rows in flight.
template <packed::Type kType, Source kSource, int kLoads>
__device__ __forceinline__ void make_tile(const TileParams& params, TileOptions options) {
  constexpr int kVectors = kSide * kSide / 8 / kTileThreads;
  constexpr bool kGradient = kSource == Source::kGateGradient;
  // A row that is gathered is read again for each of its experts.
  constexpr auto kHint = vector_io::LoadHint::kCached;
  extern __shared__ Vector stages[];

  const int number = params.band.quotient(blockIdx.x);
  const int across = blockIdx.y * params.band.value + params.band.remainder(blockIdx.x);
  if (across >= params.tiles_across.value) return;
  const int width = params.width;
  const RowBlock block = params.blocks != nullptr ? params.blocks[number]
                                                  : RowBlock{number * kSide, min(params.rows - number * kSide, kSide)};
  const TilePlace tile = {block, number, params.block_count, across * kSide, width - across * kSide, options.aligned};
  if (block.rows == 0) return;
  const bool transposes = ((options.result | options.weighted) & kColumnForm) != 0;
  // p * A has the first stage, since it may be transposed where dH is not.
  const int stage = kGradient ? kTileBytes / sizeof(Vector) : 0;
  const TileStore<kType> weighted(tile, params.weighted, options.weighted, width, 0, stages);
  const TileStore<kType> result(tile, params.result, options.result, kGradient ? 2 * width : width, 0, stages + stage);
  const TileStore<kType> second_half(tile, params.result, options.result, 2 * width, width, stages + 2 * stage);

  // Each of a row's lanes looks up one of their rows.
  const bool has_own = tile.has(threadIdx.x % kVectors);
  const int own_row = has_own ? tile.row(threadIdx.x % kVectors) : block.first_row;
  const int own_source = params.x_rows != nullptr ? params.x_rows[own_row] : own_row;
  const int own_pair = kGradient ? own_source : kSource == Source::kGate ? params.pairs[own_row] : 0;
  // The rows past the group must come out as zeros.
  const float own_weight = kGradient && has_own ? float_at(params.weights, own_pair) : 0;

  const int column = tile.first_column + tile.left();
  const int x_width = kSource == Source::kRows ? width : 2 * width;
#pragma unroll(kSource == Source::kRows && kLoads > 1 ? 2 : 1)
  for (unsigned batch = 0; batch < kVectors / kLoads; ++batch) {
    const unsigned first = batch * kLoads;
    if (!transposes && first * TilePlace::kDown >= block.rows) break;
    Vector u[kLoads];
    Vector w[kLoads];
    Vector d[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int count = tile.count(first + i);
      const unsigned short* from = row_at(params.x + column, of_vector(own_source, first + i), x_width);
      u[i] = load_vector<kHint>(from, count, options.aligned);
      if (kSource != Source::kRows) w[i] = load_vector<kHint>(from + width, count, options.aligned);
      if (kGradient)
        d[i] = load_vector<kHint>(row_at(params.d + column, tile.row(first + i), width), count, options.aligned);
    }
    [[maybe_unused]] float dp[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if constexpr (kSource == Source::kGate) {
        if (params.kept != nullptr) {
          unsigned short* to = row_at(params.kept + column, of_vector(own_pair, first + i), x_width);
          store_vector(to, u[i], tile.count(first + i), options.aligned);
          store_vector(to + width, w[i], tile.count(first + i), options.aligned);
        }
        u[i] = gate_vector<kType>(options.activation, u[i], w[i]);
      } else if constexpr (kGradient) {
        const GradientVectors parts =
            gradient_vectors<kType>(options.activation, u[i], w[i], d[i], of_vector(own_weight, first + i));
        u[i] = parts.du;
        w[i] = parts.dw;
        d[i] = parts.weighted;
        dp[i] = parts.dp;
      }
    }
    result.put(first, u);
    if constexpr (kGradient) {
      second_half.put(first, w);
      weighted.put(first, d);
      using Lanes = device::ReduceScatter<1, 16, kLoads>;
      Lanes::sum(dp);
      if (const int own = first + Lanes::first(); Lanes::is_owner() && tile.has(own)) {
        *row_at(params.dp_parts + across, tile.row(own), params.tiles_across.value) = dp[0];
      }
    }
  }
  if (!transposes) return;
  __syncthreads();
  result.store_transposed();
  if constexpr (kGradient) {
    second_half.store_transposed();
    weighted.store_transposed();
  }
}

}  // namespace cubind::grouped
