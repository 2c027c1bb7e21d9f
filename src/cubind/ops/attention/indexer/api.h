// The typed entries of the indexer. docs/guides/gather-attention.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

/// Tensors are passed in the order of these fields, without those that are left out.
struct IndexTopKInputs {
  Spec q;
  Spec k;
  Spec weights;
  std::optional<Spec> starts{};
  std::optional<Spec> ends{};
};

struct IndexScoresInputs {
  Spec q;
  Spec k;
  Spec weights;
  Spec indices;
};

/// Gives indices.
Operation index_top_k(const IndexTopKInputs& inputs, int64_t top_k, const BackendOptions& backend = {});
/// Gives scores.
Operation index_scores(const IndexScoresInputs& inputs, const BackendOptions& backend = {});
/// Takes the inputs and then d_scores, and gives dq, dk and d_weights.
Operation index_scores_backward(const IndexScoresInputs& inputs, const BackendOptions& backend = {});

}  // namespace cubind::attention
