// The gate and its gradient as epilogues of the main loop. A warp turns its 16 rows of the sums into vectors of rows,
// 64 columns at a time, since H is in the order of the pairs and no tensor map can reach that.
#pragma once

#include "cubind/ops/matmul/grouped/rows/gate_vectors.cuh"
#include "cubind/ops/matmul/grouped/rows/tile_store.cuh"
#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"

namespace cubind::grouped {

/// It lies in shared memory. h is a multiple of 8.
template <packed::Type kType, Activation kActivation>
class Epilogues {
 public:
  /// The first half of the sums is u, and the second w. With kCasts each has 128 columns, and A is stored in fp8.
  template <bool kCasts, int kCount>
  __device__ __forceinline__ void store_gate(const TileParams& params, const gemm::Work& work, int first_row,
                                             const float (&sums)[kCount]) {
    constexpr int kPieces = kCount / 2 / kPieceValues;
    const Rows rows(params, work, first_row, params.kept != nullptr);
    const long long h = params.width;
    unsigned a[kVectors][4 * kPieces];
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const int column = work.column + piece * device::kPanelColumns + left();
      __syncwarp();
      put(0, sums + piece * kPieceValues);
      put(1, sums + kCount / 2 + piece * kPieceValues);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const Vector u = get(0, i);
        const Vector w = get(1, i);
        const Vector gated = gate_vector<kType>(kActivation, u, w);
#pragma unroll
        for (int word = 0; word < 4; ++word) a[i][4 * piece + word] = gated.word[word];
        if (!rows.has(i) || column >= h) continue;
        if (!kCasts) vector_at(params.result.wide + rows.sorted(i) * h + column) = gated;
        if (params.kept == nullptr) continue;
        unsigned short* kept = params.kept + rows.pairs[i] * 2 * h + column;
        vector_io::store<vector_io::StoreHint::kEvictFirst>(kept, u);
        vector_io::store<vector_io::StoreHint::kEvictFirst>(kept + h, w);
      }
    }
    if constexpr (kCasts) {
      static_assert(kPieces * device::kPanelColumns == kSide);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const cubind::fp8::Scale scale = scale_of_lanes<kType, 8>(a[i]);
        if (!rows.has(i)) continue;
        auto* to = reinterpret_cast<Words<2>*>(params.result.row_data + rows.sorted(i) * h + work.column + left());
#pragma unroll
        for (int piece = 0; piece < kPieces; ++piece) to[8 * piece] = encoded<kType, 2>(a[i] + 4 * piece, scale.inverse);
        if (left() == 0) params.result.row_scales[rows.sorted(i) * (params.width / kSide) + work.column / kSide] = scale.value;
      }
    }
  }

  /// The sums are D.
  template <int kCount>
  __device__ __forceinline__ void store_gradient(const TileParams& params, const gemm::Work& work, int first_row,
                                                 const float (&sums)[kCount]) {
    constexpr int kPieces = kCount / kPieceValues;
    const Rows rows(params, work, first_row, true);
    const long long h = params.width;
    unsigned d[kPieces][kPieceValues / 2];
#pragma unroll
    for (int at = 0; at < kCount; at += 2) d[at / kPieceValues][at % kPieceValues / 2] = packed::pack<kType>(sums + at);
    Vector hidden[2][kVectors][2];
    const auto load = [&](int piece) {
      const int column = work.column + piece * device::kPanelColumns + left();
#pragma unroll
      for (int i = 0; i < 2 * kVectors; ++i) {
        const unsigned short* from = params.x + (rows.pairs[i / 2] * 2 + i % 2) * h + column;
        hidden[piece % 2][i / 2][i % 2] = load_vector(from, rows.has(i / 2) ? params.width - column : 0, true);
      }
    };
    load(0);
    float weights[kVectors];
    float dp[kVectors] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) weights[i] = float_at(params.weights, rows.pairs[i]);
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece + 1 < kPieces) load(piece + 1);
      const int column = work.column + piece * device::kPanelColumns + left();
      __syncwarp();
      device::store_fragment(own_tile(), 0, 0, d[piece]);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        const auto& [u, w] = hidden[piece % 2][i];
        const GradientVectors parts = gradient_vectors<kType>(kActivation, u, w, get(0, i), weights[i]);
        if (!rows.has(i) || column >= h) continue;
        dp[i] += parts.dp;
        unsigned short* to = params.result.wide + rows.sorted(i) * 2 * h + column;
        vector_at(to) = parts.du;
        vector_at(to + h) = parts.dw;
        if (params.weighted.wide != nullptr) vector_at(params.weighted.wide + rows.sorted(i) * h + column) = parts.weighted;
      }
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const float sum = device::sum_of_lanes<8>(dp[i]);
      if (!rows.has(i) || left() != 0) continue;
      params.dp_parts[rows.sorted(i) * params.tiles_across.value + work.column / (2 * kCount)] = sum;
    }
  }

 private:
  static constexpr int kPieceValues = device::kPanelColumns / 2;
  static constexpr int kVectors = 4;
  using Tile = device::Tile<device::Bf16, device::kFragmentRows, 2 * device::kPanelColumns>;

  __device__ __forceinline__ static int left() { return threadIdx.x % 8 * 8; }
  /// In the fragment, of this thread's vector `i`.
  __device__ __forceinline__ static int row_of(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 8 + 4 * i; }
  __device__ __forceinline__ static Vector& vector_at(unsigned short* place) { return *reinterpret_cast<Vector*>(place); }

  struct Rows {
    int first;
    int count;
    int pairs[kVectors];

    __device__ __forceinline__ Rows(const TileParams& params, const gemm::Work& work, int first_row, bool needs_pairs)
        : first(first_row + row_of(0)), count(work.row_end - first) {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) pairs[i] = device::load_if(needs_pairs && has(i), params.pairs + sorted(i), 0);
    }
    __device__ __forceinline__ bool has(int i) const { return 4 * i < count; }
    __device__ __forceinline__ long long sorted(int i) const { return first + 4 * i; }
  };

  __device__ __forceinline__ Tile& own_tile() { return tiles_[threadIdx.x / device::kWarpgroupThreads % 2]; }

  __device__ __forceinline__ void put(int panel, const float* values) {
    unsigned pairs[kPieceValues / 2];
#pragma unroll
    for (int at = 0; at < kPieceValues; at += 2) pairs[at / 2] = packed::pack<kType>(values + at);
    device::store_fragment(own_tile(), 0, panel, pairs);
  }

  __device__ __forceinline__ Vector get(int panel, int i) {
    return reinterpret_cast<const Vector*>(own_tile().at(panel, row_of(i)))[(threadIdx.x ^ row_of(i)) % 8];
  }

  Tile tiles_[2];
};

}  // namespace cubind::grouped
