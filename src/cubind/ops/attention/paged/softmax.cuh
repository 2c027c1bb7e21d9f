// One warp's online softmax. The unit's rows are the rows of the products, so a group of heads reads its keys once.
#pragma once

#include "cubind/ops/attention/paged/loader.cuh"

namespace cubind::attention::paged {

/// What to subtract from logits whose largest is `top`. With no visible key that is -inf, and -inf - (-inf) is NaN.
__device__ __forceinline__ float shift_for(float top) { return top == -infinity() ? 0.0f : top; }

/// A warp's weighted sums of values, in chunks of four. The padding keeps the rows of a fragment in different banks.
template <int kRows, int kDim>
using Sums = float4[kRows][kDim / 4 + 2];

/// A lane has rows lane / 4 + 8 * i of the unit. Rows past the unit's last repeat it, and are never stored.
template <class Kernel>
class Softmax {
  using Element = typename Kernel::Element;
  static constexpr int kDim = Kernel::kTiling.dim;
  static constexpr int kRows = Kernel::kTiling.rows;
  static constexpr int kLaneRows = kRows / 8;

 public:
  __device__ __forceinline__ explicit Softmax(const Unit& unit) : unit_(unit) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const int row = min(row_of(i), unit.rows - 1);
      const auto* query = reinterpret_cast<const uint4*>(unit.query(row));
#pragma unroll
      for (int step = 0; step < kDim / 32; ++step) {
        const int chunk = own_chunk() + chunks_at(step);
        q_[i][step] = unit.features.dim == kDim || 8 * chunk < unit.features.dim ? query[chunk] : uint4{};
      }
      tokens_after_[i] = unit.params.q_len - 1 - unit.token(row);
      top_[i] = -infinity();
    }
  }

  __device__ __forceinline__ void attend(const Stage<kDim>& stage, Span span, int length) {
    float scores[kRows / 16][2][4] = {};
    multiply_keys(scores, stage.k);
    uint32_t weights[kRows / 16][4];
    float decays[kLaneRows];
    bool rose = false;
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      float logits[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int position = span.position + j / 2 * 8 + lane_index() % 4 * 2 + j % 2;
        const int diagonal = length - 1 - tokens_after_[i];
        const bool visible = position <= min(diagonal, span.end - 1) &&
                             (!unit_.features.has_window || position >= diagonal - unit_.params.left);
        logits[j] = visible ? logit_of(scores[i / 2][j / 2][i % 2 * 2 + j % 2]) : -infinity();
      }
      const float top =
          fmaxf(top_[i], max_of_lanes<4>(fmaxf(fmaxf(logits[0], logits[1]), fmaxf(logits[2], logits[3]))));
      const float shift = shift_for(top);
      decays[i] = fast_exp2(top_[i] - shift);
      rose |= top > top_[i];
      top_[i] = top;
#pragma unroll
      for (float& logit : logits) logit = fast_exp2(logit - shift);
      totals_[i] = totals_[i] * decays[i] + ((logits[0] + logits[1]) + (logits[2] + logits[3]));
      weights[i / 2][i % 2] = Element::pack(logits[0], logits[1]);
      weights[i / 2][i % 2 + 2] = Element::pack(logits[2], logits[3]);
    }
    if (__any_sync(kWholeWarp, rose)) rescale(decays);
    multiply_values(weights, stage.v);
  }

  /// A row's weight is its largest logit, and the sum of 2^(logit - largest).
  __device__ __forceinline__ void store(Sums<kRows, kDim>& sums, float2 (&weights)[kRows]) const {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
      const float total = sum_of_lanes<4>(totals_[i]);
      if (row_of(i) >= unit_.rows) continue;
      if (lane_index() % 4 == 0) weights[row_of(i)] = {top_[i], total};
      float2* pairs = reinterpret_cast<float2*>(sums[row_of(i)]) + lane_index() % 4;
#pragma unroll
      for (int j = 0; j < kDim / 8; ++j) pairs[4 * j] = {sums_[i / 2][j][i % 2 * 2], sums_[i / 2][j][i % 2 * 2 + 1]};
    }
  }

 private:
  static __device__ __forceinline__ int row_of(int i) { return lane_index() / 4 + 8 * i; }

  /// q.k may sum its columns in any order. In this one a lane reads 16 bytes at once, of q and of k, and no two lanes
  /// meet in a bank.
  static __device__ __forceinline__ int own_chunk() { return lane_index() % 4 * 2; }
  static __device__ __forceinline__ int chunks_at(int step) { return step / 2 * 8 + step % 2; }

  __device__ __forceinline__ float logit_of(float score) const {
    const Params& params = unit_.params;
    return (unit_.features.has_softcap ? fast_tanh(score * params.tanh_scale) : score) * params.exp2_scale;
  }

  __device__ __forceinline__ void multiply_keys(float (&scores)[kRows / 16][2][4], const Tile<kDim>& keys) const {
#pragma unroll
    for (int step = 0; step < kDim / 32; ++step) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 k = keys.at(Tile<kDim>::offset_of(row_of(0), own_chunk()), 8 * half, chunks_at(step));
#pragma unroll
        for (int m = 0; m < kRows / 16; ++m) {
          const uint4& upper = q_[2 * m][step];
          const uint4& lower = q_[2 * m + 1][step];
          const uint32_t first[] = {upper.x, lower.x, upper.y, lower.y};
          const uint32_t second[] = {upper.z, lower.z, upper.w, lower.w};
          mma<Element>(scores[m][half], first, k.x, k.y);
          mma<Element>(scores[m][half], second, k.z, k.w);
        }
      }
    }
  }

  __device__ __forceinline__ void rescale(const float (&decays)[kLaneRows]) {
#pragma unroll
    for (int i = 0; i < kLaneRows; ++i) {
#pragma unroll
      for (int j = 0; j < kDim / 4; ++j) sums_[i / 2][j / 2][i % 2 * 2 + j % 2] *= decays[i];
    }
  }

  __device__ __forceinline__ void multiply_values(const uint32_t (&weights)[kRows / 16][4], const Tile<kDim>& values) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      uint32_t v[4];
      const uint32_t offset = Tile<kDim>::offset_of(lane_index() % 16, lane_index() / 16);
      load_matrices_transposed(v, shared_address(&values.at(offset, 0, 2 * step)));
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        mma<Element>(sums_[m][2 * step], weights[m], v[0], v[1]);
        mma<Element>(sums_[m][2 * step + 1], weights[m], v[2], v[3]);
      }
    }
  }

  const Unit& unit_;
  uint4 q_[kLaneRows][kDim / 32];
  int tokens_after_[kLaneRows];
  float top_[kLaneRows];
  float totals_[kLaneRows] = {};  ///< Over this lane's keys only.
  float sums_[kRows / 16][kDim / 8][4] = {};
};

}  // namespace cubind::attention::paged
