// What block-sparse and paged attention declare alike, and a validated call of either as every backend sees it.
#pragma once

#include <optional>
#include <string_view>

#include "cubind/dispatch/op.h"
#include "cubind/ops/attention/shared/params.cuh"

namespace cubind::attention {

/// Lengths stay below this, so that kernels can add two positions in 32 bits.
inline constexpr int64_t kMaxLength = int64_t{1} << 29;

inline bool is_varlen(const Call& call) { return call.has_input("q_offsets"); }

struct Problem {
  const Call& call;  ///< For knobs, and attributes that need no resolving.
  DType dtype = DType::kBfloat16;
  bool heads_first = false;
  Shape batch;  ///< The dimensions that vmap has added, then the caller's own.
  Expr heads;
  Expr kv_heads;
  Expr q_len;
  Expr kv_len;
  Expr dim;
  Expr v_dim;

  /// 0 without a mask.
  int block_size = 0;
  /// 1, kv_heads or heads. Head h takes the lists of h / (heads / mask_heads).
  Expr mask_heads;
  Expr max_count;

  /// Query i lies on the diagonal at key i + shift. The shift is the batch entry's length of keys (kv_lengths kept
  /// within 0..kv_len, or else kv_len) less q_len if this is set, and otherwise 0.
  bool bottom_right = false;
  /// A query sees keys from `left` before its diagonal to `right` after it. Causal means right = 0. Both are within
  /// 0..2 * kMaxLength.
  std::optional<int64_t> left;
  std::optional<int64_t> right;

  /// Finite, of any sign. Nothing means dim^-1/2.
  std::optional<double> scale;
  /// Finite and above 0.
  std::optional<double> softcap;
  bool deterministic = false;

  [[nodiscard]] bool has_mask() const { return block_size != 0; }
  /// Varlen: the operands have no batch, and `batch` ends in 1. `bottom_right` and the window hold within each
  /// sequence.
  [[nodiscard]] bool has_offsets() const { return is_varlen(call); }
  /// True if ids or offsets cut the tokens into documents.
  [[nodiscard]] bool has_segments() const { return has_offsets() || call.has_input("q_segment_ids"); }
  /// It needs `dim` to be known, which validation does not.
  [[nodiscard]] double logit_scale() const;
};

/// `own`, and then the attributes of masks, windows and logits.
std::vector<AttributeRule> with_shared_attributes(std::vector<AttributeRule> own);
/// `own`, and then sinks and the arrays of a block mask.
std::vector<OperandRule> with_shared_inputs(const Call& call, std::vector<OperandRule> own);
OperandRule queries(std::string axes);

/// `layout` says how q and the keys are read, for a caller who has mixed up their axes.
void check_shared(const Call& call, const Sizes& sizes, Guards& guards, std::string_view layout);

/// Batch entries are independent, and so are KV heads, each with its group of query heads.
inline Independent batch_axes() { return {{"batch", "mask_batch", "sizes_batch"}}; }
inline Independent head_axes() { return {{"kv_heads", "heads", "mask_heads"}}; }

Problem make_problem(const Call& call, const Sizes& sizes);
inline Problem make_problem(const Call& call) { return make_problem(call, sizes_of(call)); }

/// The limits on types and dims that all the GPU backends have.
std::optional<std::string> why_no_kernel_takes(const Problem& problem, int64_t widest_dim = 256);

/// The batch dimensions of an input, as many as Problem::batch has, with 1 for one that it leaves out.
Shape batch_shape_of(const Call& call, std::string_view operand);
/// The strides of `shape` along its `batch` dimensions, and 0 where it is broadcast.
Shape batch_strides(const Shape& batch, std::span<const Expr> shape);

}  // namespace cubind::attention
