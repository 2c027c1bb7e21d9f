// The typed entry that makes a block mask from a mask function.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

struct ListOptions {
  std::string mask_mod{};  ///< As in Options.
  int block_size = 128;
  std::optional<int64_t> max_count{};  ///< By default all KV blocks fit.
  BackendOptions backend{};
};

/// `extent` is int32 [batch, heads, q_len, kv_len, 0]: a tensor with no elements, which only gives the sizes. The
/// function's arrays follow it. Gives indices, counts and whole_blocks. A count above max_count means that its list is
/// cut short.
Operation block_lists(const Spec& extent, const std::vector<Spec>& mask_arrays, const ListOptions& options);

}  // namespace cubind::attention
