// A validated call of paged attention, as every backend sees it.
//
// It is attention, causal at the bottom right, over the keys that the page table would gather.
#pragma once

#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention::paged {

/// Its kv_len is max_pages * page_size. With offsets, q_len counts the tokens of all sequences, and `batch` still ends
/// in their number.
struct Problem : attention::Problem {
  Expr pages;
  Expr page_size;
  Expr max_pages;

  /// Heads that share a KV head and a list see the same keys, and are served together as one head group.
  [[nodiscard]] Expr groups() const { return has_mask() ? max(kv_heads, mask_heads) : kv_heads; }
  [[nodiscard]] Expr group_heads() const { return heads / max(groups(), 1); }
  /// A group's queries. Row r is its head r % group_heads() at token r / group_heads().
  [[nodiscard]] Expr group_rows() const { return group_heads() * q_len; }
  /// The entries of vmap.
  [[nodiscard]] Expr mapped() const { return product(std::span(batch).first(batch.size() - 1)); }

  /// The values are the first features of the keys.
  [[nodiscard]] bool shares_values() const { return !call.has_input("v_pages"); }
  [[nodiscard]] bool is_fp8() const { return call.input("k_pages").dtype == DType::kFloat8E4m3; }
  [[nodiscard]] int element_bytes() const { return static_cast<int>(item_bytes(call.input("k_pages").dtype)); }
  /// The inputs that hold the values and their scales.
  [[nodiscard]] const char* v_pages() const { return shares_values() ? "k_pages" : "v_pages"; }
  [[nodiscard]] const char* v_scales() const { return shares_values() ? "k_scales" : "v_scales"; }
};

Problem make_problem(const Call& call);

}  // namespace cubind::attention::paged
