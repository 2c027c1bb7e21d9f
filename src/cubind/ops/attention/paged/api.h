// The typed entry of paged attention. docs/guides/paged-attention.md has the contract.
#pragma once

#include "cubind/dispatch/operation.h"

namespace cubind::attention {

/// Tensors are passed in the order of these fields, without those that are left out.
struct PagedInputs {
  Spec q;
  Spec k_pages;
  Spec v_pages;  ///< Left out, whatever it holds, if the options have `v_dim`.
  Spec page_table;
  Spec kv_lengths;
  std::optional<Spec> sinks{};
  std::optional<Spec> indices{};  ///< With counts, the block mask.
  std::optional<Spec> counts{};
  std::optional<Spec> kv_block_sizes{};
  std::optional<Spec> q_offsets{};  ///< With it, q is [tokens, heads, dim].
  std::optional<Spec> k_scales{};   ///< For pages of e4m3.
  std::optional<Spec> v_scales{};
};

struct PagedOptions {
  int block_size = 128;  ///< Of the mask, if there is one.
  std::optional<int64_t> window_left{};
  std::optional<double> scale{};
  std::optional<double> softcap{};
  bool return_lse = false;
  BackendOptions backend{};
  std::optional<int64_t> v_dim{};  ///< The values are so many first features of the keys, as in MLA.
};

/// Gives out and, with `return_lse`, lse.
Operation paged_forward(const PagedInputs& inputs, const PagedOptions& options = {});

}  // namespace cubind::attention
