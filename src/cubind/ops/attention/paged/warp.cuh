// One warp's attention. The queries of a head group are the rows of its products, so the group reads its keys once.
#pragma once

#include "cubind/ops/attention/paged/e4m3.cuh"
#include "cubind/ops/attention/paged/loader.cuh"
#include "cubind/ops/attention/shared/softmax.cuh"

namespace cubind::attention::paged {

/// A warp's weighted sums of values, in chunks of four. The padding keeps the rows of a fragment in different banks.
template <int kRows, int kDim>
using Sums = float4[kRows][kDim / 4 + 2];

/// Where warps that have slices of the features add up their dot products.
template <int kSlices>
using Exchange = float4[kSlices][2][32];

/// A lane has rows lane / 4 + 8 * i of the query tile. Rows past its last repeat it, and are never stored.
///
/// Over fp8 pages the products are of fp16, which one instruction makes of a pair of bytes.
template <class Kernel>
class Warp {
  static constexpr Tiling kTiling = Kernel::kTiling;
  static constexpr bool kIsFp8 = kTiling.element_bytes == 1;
  using Element = decltype(element_of<Kernel::Element::kIsBf16 && !kIsFp8>());
  using KeyTile = typename Stage<Kernel>::KeyTile;
  using ValueTile = typename Stage<Kernel>::ValueTile;
  static constexpr int kDim = kTiling.dim;
  static constexpr int kValueDim = kTiling.v_dim;
  static constexpr int kRows = kTiling.rows;
  static constexpr int kLaneRows = kRows / 8;
  static constexpr int kMatrices = kRows / 16;

 public:
  __device__ __forceinline__ Warp(const QueryTile& q_tile, int slice) : q_tile_(q_tile), slice_(slice) {
    const int dim = q_tile.params.dim;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = min(row_of(i), q_tile.rows - 1);
      const auto* query = reinterpret_cast<const uint4*>(q_tile.query(row));
#pragma unroll
      for (int step = 0; step < kDim / 32; ++step) {
        const int chunk = slice * kDim / 8 + own_chunk() + chunks_at(step);
        q_[i][step] = dim == kTiling.slices * kDim || 8 * chunk < dim ? query[chunk] : uint4{};
      }
      tokens_[i] = q_tile.token(row) - q_tile.place.q_len;
    }
    if constexpr (kIsFp8) {
      const float k_scale = q_tile.scale_in(q_tile.params.k_scales);
#pragma unroll
      for (int i = 0; i < kLaneRows; ++i) factors_[i] = k_scale * (q_tile.params.is_bf16 ? to_fp16(q_[i]) : 1);
    }
  }

  __device__ __forceinline__ void attend(const Stage<Kernel>& stage, Loaded tile, int length,
                                         Exchange<kTiling.slices>& exchange) {
    const Rule& rule = q_tile_.params.rule;
    // Queries count back from the end of the sequence.
    const auto origin = TileOrigin::by_queries(0, tile.first_key, length);
    const uint32_t holes = (tile.holes >> fragment_column() & 3) | (tile.holes >> (fragment_column() + 6) & 12);
    float scores[kMatrices][8] = {};
    multiply_keys(scores, stage.k());
    if constexpr (kTiling.slices > 1) add_slices(scores[0], exchange);
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      rule.score(scores[m]);
      // Memory sets the pace, so the scale need not fold into the exponent, where a huge logit would round badly.
#pragma unroll
      for (float& score : scores[m]) score = __fmul_rn(score, rule.exp2_scale);
      hide_scores<kTileKeys>(scores[m], 16 * m, {holes, holes},
                             [&](int row) { return rule.visible_keys<kTileKeys>(origin, tokens_[row / 8]); });
    }
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) softmax_[m].follow(scores[m], 1, sums_[m]);
    uint32_t weights[kMatrices][4];
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      softmax_[m].weigh(scores[m], 1);
      pack_fragment<Element>(weights[m], scores[m]);
    }
    multiply_values(weights, stage.v(q_tile_.params));
  }

  /// Leaves the Partials of the tile's rows.
  __device__ __forceinline__ void store(Sums<kRows, kValueDim>& sums, float2 (&weights)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float2 weight = softmax_[i / 2].weight(i % 2);
      if (row_of(i) >= q_tile_.rows) continue;
      if (lane_index() % 4 == 0) weights[row_of(i)] = weight;
      const float* own = sums_[i / 2] + i % 2 * 2;
      if constexpr (kIsFp8) {
        float4* items = sums[row_of(i)] + lane_index() % 4;
#pragma unroll
        for (int j = 0; j < kValueDim / 16; ++j)
          items[4 * j] = {own[8 * j], own[8 * j + 4], own[8 * j + 1], own[8 * j + 5]};
      } else {
        float2* pairs = reinterpret_cast<float2*>(sums[row_of(i)]) + lane_index() % 4;
#pragma unroll
        for (int j = 0; j < kValueDim / 8; ++j) pairs[4 * j] = {own[4 * j], own[4 * j + 1]};
      }
    }
  }

 private:
  static __device__ __forceinline__ int row_of(int i) { return lane_index() / 4 + 8 * i; }

  /// q.k may sum its columns in any order. In this one a lane reads 16 bytes at once, of q and of k, and no two lanes
  /// meet in a bank.
  static __device__ __forceinline__ int own_chunk() { return lane_index() % 4 * 2; }
  static __device__ __forceinline__ int chunks_at(int step) { return step / 2 * 8 + step % 2; }

  /// Turns a row of bf16 into fp16, times the power of 2 that puts its largest element near the top of fp16's range.
  /// That is exact for all within 2^-31 of it. Gives the inverse of the power.
  static __device__ __forceinline__ float to_fp16(uint4 (&row)[kDim / 32]) {
    float largest = 0;
    for_each_pair(row, [&](uint32_t& pair) {
      const float2 values = Bf16::unpack(pair);
      largest = fmaxf(largest, fmaxf(fabsf(values.x), fabsf(values.y)));
    });
    const int exponent = clamp(__float_as_uint(max_of_lanes<4>(largest)) >> 23, 64, 254);
    const float power = __uint_as_float((268 - exponent) << 23);
    for_each_pair(row, [&](uint32_t& pair) {
      const float2 values = Bf16::unpack(pair);
      pair = Fp16::pack(values.x * power, values.y * power);
    });
    return __uint_as_float((exponent - 14) << 23);
  }

  template <class Visit>
  static __device__ __forceinline__ void for_each_pair(uint4 (&row)[kDim / 32], const Visit& visit) {
#pragma unroll
    for (int step = 0; step < kDim / 32; ++step) {
      visit(row[step].x);
      visit(row[step].y);
      visit(row[step].z);
      visit(row[step].w);
    }
  }

  /// The features of key lane / 4 + 8 * half that this lane has of q in `step`.
  static __device__ __forceinline__ uint4 key_at(const KeyTile& keys, int half, int step) {
    if constexpr (!kIsFp8) return keys.at(KeyTile::offset_of(row_of(0), own_chunk()), 8 * half, chunks_at(step));
    const uint4 bytes = keys.at(KeyTile::offset_of(row_of(0), lane_index() % 4), 8 * half, step / 2 * 4);
    return step % 2 == 0 ? widen<Element>(bytes.x, bytes.y) : widen<Element>(bytes.z, bytes.w);
  }

  __device__ __forceinline__ void multiply_keys(float (&scores)[kMatrices][8], const KeyTile& keys) const {
#pragma unroll
    for (int step = 0; step < kDim / 32; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 k = key_at(keys, half, step);
#pragma unroll
        for (int m = 0; m < kMatrices; ++m) {
          const uint4& upper = q_[2 * m][step];
          const uint4& lower = q_[2 * m + 1][step];
          const uint32_t first[] = {upper.x, lower.x, upper.y, lower.y};
          const uint32_t second[] = {upper.z, lower.z, upper.w, lower.w};
          mma<Element>(scores[m] + 4 * half, first, k.x, k.y);
          mma<Element>(scores[m] + 4 * half, second, k.z, k.w);
        }
      }
    }
    if constexpr (kIsFp8) {
#pragma unroll
      for (int at = 0; at < 8 * kMatrices; ++at) scores[at / 8][at % 8] *= factors_[at / 8 * 2 + at / 2 % 2];
    }
  }

  /// All warps add in one order, and so have the same weights.
  __device__ __forceinline__ void add_slices(float (&scores)[8], Exchange<kTiling.slices>& exchange) const {
    static_assert(kMatrices == 1);
    exchange[slice_][0][lane_index()] = {scores[0], scores[1], scores[2], scores[3]};
    exchange[slice_][1][lane_index()] = {scores[4], scores[5], scores[6], scores[7]};
    __syncthreads();
    clear(scores);
#pragma unroll
    for (int at = 0; at < 2 * kTiling.slices; ++at) {
      const float4 part = exchange[at / 2][at % 2][lane_index()];
      float* sums = scores + at % 2 * 4;
      sums[0] += part.x;
      sums[1] += part.y;
      sums[2] += part.z;
      sums[3] += part.w;
    }
  }

  __device__ __forceinline__ void multiply_values(const uint32_t (&weights)[kMatrices][4], const ValueTile& values) {
    const uint32_t offset = ValueTile::offset_of(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < ValueTile::kChunks / 2; ++step) {
      uint32_t v[4];
      load_matrices_transposed(v, shared_address(&values.at(offset, 0, 2 * step)));
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if constexpr (kIsFp8) {
          // A register has two features of two keys. One product takes the even features, and the next the odd ones.
          const uint4 pairs =
              widen<Element>(__byte_perm(v[2 * half], 0, 0x3120), __byte_perm(v[2 * half + 1], 0, 0x3120));
          add_values(32 * step + 16 * half, weights, pairs.x, pairs.z);
          add_values(32 * step + 16 * half + 8, weights, pairs.y, pairs.w);
        } else {
          add_values(16 * step + 8 * half, weights, v[2 * half], v[2 * half + 1]);
        }
      }
    }
  }

  __device__ __forceinline__ void add_values(int column, const uint32_t (&weights)[kMatrices][4],
                                             uint32_t of_first_keys, uint32_t of_last_keys) {
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) mma<Element>(sums_[m] + column / 2, weights[m], of_first_keys, of_last_keys);
  }

  const QueryTile& q_tile_;
  int slice_;
  uint4 q_[kLaneRows][kDim / 32];
  int tokens_[kLaneRows];
  float factors_[kLaneRows];  ///< Of the dot products with fp8 keys.
  Softmax softmax_[kMatrices];
  float sums_[kMatrices][kValueDim / 2] = {};
};

}  // namespace cubind::attention::paged
