// What the backward pass needs to know of a query. RowStatistics says what the two numbers are.
#pragma once

#include "cubind/ops/attention/shared/delta.cuh"
#include "cubind/ops/attention/sparse/params.cuh"

namespace cubind::attention {

/// A query's lse and its cotangent. The token may lie past the end.
class SavedRow {
 public:
  SavedRow() = default;
  __device__ __forceinline__ SavedRow(const Params& params, int batch, int head, int token) {
    if (token >= params.q_len) return;
    const auto of_row = [&](const Input<float>& input) {
      const int64_t per_head = params.q_len;
      return __ldg(params.data_of(input, batch, params.heads * per_head) + head * per_head + token);
    };
    lse_ = of_row(params.lse);
    if (params.d_lse.data != nullptr) d_lse_ = of_row(params.d_lse);
  }

  __device__ __forceinline__ float lse() const { return is_empty() ? infinity() : lse_ * kLog2E; }
  __device__ __forceinline__ float minus_delta(float delta) const { return is_empty() ? 0 : d_lse_ - delta; }

 private:
  __device__ __forceinline__ bool is_empty() const { return lse_ == -infinity(); }

  float lse_ = -infinity();
  float d_lse_ = 0;
};

}  // namespace cubind::attention
