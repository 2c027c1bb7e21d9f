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
  extern __shared__ Vector stages[];

  const int number = params.band.quotient(blockIdx.x);
  const int across = blockIdx.y * params.band.value + params.band.remainder(blockIdx.x);
  if (across >= params.tiles_across.value) return;
  const int width = params.width;
  const RowBlock block = params.blocks != nullptr ? params.blocks[number]
                                                  : RowBlock{number * kSide, min(params.rows - number * kSide, kSide)};
  const TilePlace tile = {block, number, params.block_count, across * kSide, width - across * kSide,
                          options.aligned};
  if (tile.block.rows == 0) return;
  const bool transposes = params.result.column_data != nullptr || params.weighted.column_data != nullptr;
  // p * A has the first stage, since it may be transposed where dH is not.
  const int stage = kGradient ? kTileBytes / sizeof(Vector) : 0;
  const TileStore<kType> weighted(tile, params.weighted, width, 0, stages);
  const TileStore<kType> result(tile, params.result, kGradient ? 2 * width : width, 0, stages + stage);
  const TileStore<kType> second_half(tile, params.result, 2 * width, width, stages + 2 * stage);

  // Each of a row's lanes looks up one of their rows.
  const auto row_of = [](int vector) { return static_cast<int>(vector * (kTileThreads / 16) + threadIdx.x / 16); };
  const int own_row = tile.block.first_row + min(row_of(threadIdx.x % kVectors), tile.block.rows - 1);
  const int own_source = params.x_rows != nullptr ? params.x_rows[own_row] : own_row;
  const int own_pair = kSource != Source::kRows ? params.pairs[own_row] : 0;
  const float own_weight = kGradient ? float_at(params.weights, own_pair) : 0;

  const int column = tile.first_column + tile.left();
  const long long x_width = kSource == Source::kRows ? width : 2 * width;
#pragma unroll 1
  for (int first = 0; first < kVectors; first += kLoads) {
    if (!transposes && first * (kTileThreads / 16) >= tile.block.rows) break;
    Vector u[kLoads];
    Vector w[kLoads];
    Vector d[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int count = tile.count(row_of(first + i));
      const unsigned short* from = params.x + of_vector(own_source, first + i) * x_width + column;
      const long long line = tile.block.first_row + row_of(first + i);
      u[i] = load_vector(from, count, options.aligned);
      if (kSource != Source::kRows) w[i] = load_vector(from + width, count, options.aligned);
      if (kGradient) d[i] = load_vector(params.d + line * width + column, count, options.aligned);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int row = row_of(first + i);
      if constexpr (kSource == Source::kRows) {
        result.put(row, u[i]);
      } else if constexpr (kSource == Source::kGate) {
        result.put(row, gate_vector<kType>(options.activation, u[i], w[i]));
        if (params.kept == nullptr) continue;
        unsigned short* to = params.kept + of_vector(own_pair, first + i) * x_width + column;
        store_vector(to, u[i], tile.count(row), options.aligned);
        store_vector(to + width, w[i], tile.count(row), options.aligned);
      } else {
        // The rows past the group must come out as zeros, whatever the last row's weight is.
        const float given = of_vector(own_weight, first + i);
        const float weight = row < tile.block.rows ? given : 0.0F;
        const GradientVectors parts = gradient_vectors<kType>(options.activation, u[i], w[i], d[i], weight);
        result.put(row, parts.du);
        second_half.put(row, parts.dw);
        weighted.put(row, parts.weighted);
        const float dp = device::sum_of_lanes<16>(parts.dp);
        const long long line = tile.block.first_row + row;
        if (tile.left() == 0 && row < tile.block.rows) params.dp_parts[line * params.tiles_across.value + across] = dp;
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
