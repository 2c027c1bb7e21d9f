// The typed entry of write_pages. docs/guides/paged-attention.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

/// Tensors are passed in the order of these fields, without those that are left out.
struct WritePagesInputs {
  Spec pages;
  Spec rows;  ///< The new keys or values, [tokens, kv_heads, dim].
  Spec slots;
  std::optional<Spec> scales{};
};

/// Gives the pages. Pass the same tensor for that output, or else it starts as a copy.
Operation write_pages(const WritePagesInputs& inputs, const BackendOptions& backend = {});

}  // namespace cubind::attention
