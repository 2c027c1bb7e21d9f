// A validated call of gather_attention, of its gradient or of its weights, and the backends that take it.
#pragma once

#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention::gather {

struct Problem : attention::Problem {
  Expr kv_batch;    ///< The caller's batch, or 1.
  Expr list_heads;  ///< kv_heads, or 1.
  Expr top_k;
  int64_t entry_keys;  ///< The caller's block_size.
  bool has_v;

  /// A shard has an unknown number of groups, but their size is known, and chooses the kernels.
  [[nodiscard]] Expr group() const {
    const bool is_shard = !heads.is_known() && heads.kind() == Expr::Kind::kMultiply && heads.left().same_as(kv_heads);
    return is_shard ? heads.right() : heads / max(kv_heads, 1);
  }
  /// Query i sees no key after i + shift.
  [[nodiscard]] Expr shift() const { return !right ? Expr(kMaxLength) : (bottom_right ? kv_len - q_len : Expr(0)); }
};

Problem make_problem(const Call& call);

void cpu_forward(const Call& call, const HostTensors& tensors);
void cpu_backward(const Call& call, const HostTensors& tensors);
void cpu_weights(const Call& call, const HostTensors& tensors);

GpuBackend tuned_forward();
GpuBackend tuned_backward();
GpuBackend tuned_weights();
std::vector<Knob> knobs();

}  // namespace cubind::attention::gather
