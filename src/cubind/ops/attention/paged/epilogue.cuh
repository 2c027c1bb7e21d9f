// Normalizes and stores the result.
#pragma once

#include "cubind/ops/attention/paged/query_tile.cuh"
#include "cubind/ops/attention/shared/merge.cuh"

namespace cubind::attention::paged {

/// Where a row of the result goes, from `column` on. Make it before waiting for the sums, which hides the work and the
/// loads.
class Output {
 public:
  __device__ __forceinline__ Output(const QueryTile& q_tile, int row, int column) : params_(q_tile.params) {
    const Params& params = q_tile.params;
    const uint32_t head = q_tile.head(row);
    const uint32_t token = q_tile.place.q_begin + q_tile.token(row);
    const uint32_t entry = params.has_offsets ? params.batch_sizes[0].quotient(q_tile.place.entry) : q_tile.place.entry;
    const int64_t first_row = int64_t{entry} * (params.q_len * params.heads);
    out_ = params.out + (first_row + (token * params.heads + head)) * params.v_dim + column;
    lse_ = params.lse == nullptr || column != 0 ? nullptr : params.lse + first_row + (head * params.q_len + token);
    sink_ = params.sinks.data == nullptr ? -infinity() : q_tile.of(params.sinks)[head];
    v_scale_ = q_tile.scale_in(params.v_scales);
    is_padding_ = column >= params.v_dim;
  }

  __device__ __forceinline__ Half* out() const { return out_; }

  /// Stores lse if `wanted`, and gives the factor of the sums.
  __device__ __forceinline__ float finish(float2 weight, bool wanted = true) const {
    const auto [factor, lse] = normalizer(weight, sink_ != -infinity(), sink_);
    if (wanted && lse_ != nullptr) *lse_ = lse;
    return factor == 0 ? 0 : factor * v_scale_;
  }

  /// For a thread that has one item: four columns.
  __device__ __forceinline__ void store(const Partial& whole) const {
    if (is_padding_) return;
    store(whole.sums, finish(whole.weight), 0);
  }

  /// An item so many columns further on.
  __device__ __forceinline__ void store(float4 sums, float factor, int columns) const {
    const auto pack = [&](float first, float second) {
      return params_.is_bf16 ? Bf16::pack(first * factor, second * factor)
                             : Fp16::pack(first * factor, second * factor);
    };
    *reinterpret_cast<uint2*>(out_ + columns) = {pack(sums.x, sums.y), pack(sums.z, sums.w)};
  }

 private:
  const Params& params_;
  Half* out_;
  float* lse_;
  float sink_, v_scale_;
  bool is_padding_;
};

}  // namespace cubind::attention::paged
