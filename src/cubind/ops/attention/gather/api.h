// The typed entries of attention over each query's own keys. docs/guides/gather-attention.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

/// Tensors are passed in the order of these fields, without those that are left out.
struct GatherInputs {
  Spec q;
  Spec k;
  std::optional<Spec> v{};  ///< Without it, the values are the first `v_dim` features of k.
  Spec indices;
  std::optional<Spec> counts{};
  std::optional<Spec> sinks{};
};

struct GatherOptions {
  enum class Causal : uint8_t { kNone, kTopLeft, kBottomRight };

  int64_t block_size = 1;
  std::optional<int64_t> v_dim{};
  Causal causal = Causal::kNone;
  std::optional<double> scale{};
  BackendOptions backend{};
};

/// Gives out and lse.
Operation gather_forward(const GatherInputs& inputs, const GatherOptions& options = {});

/// Takes the inputs of `gather_forward`, its out and lse, d_out and, with `has_d_lse`, d_lse. Gives dq, dk, with v its
/// gradient and, with sinks, theirs for each batch entry.
Operation gather_backward(const GatherInputs& inputs, const GatherOptions& options = {}, bool has_d_lse = false);

/// Takes q, k, indices, any counts, and the lse of `gather_forward`. Gives each entry's probability, summed over heads.
Operation gather_weights(const GatherInputs& inputs, const GatherOptions& options = {});

}  // namespace cubind::attention
