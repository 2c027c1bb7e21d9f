// The parameter of the kernels that list a function's blocks.
#pragma once

#include "cubind/ops/attention/lists/bounds.cuh"
#include "cubind/ops/attention/shared/params.cuh"

// NOLINTBEGIN(modernize-avoid-c-arrays): NVRTC has no <array>.
namespace cubind::attention::lists {

inline constexpr int kWarps = 8;
/// Those of a mask function, a bias, and the ids of a shard.
inline constexpr int kMaxArrays = 20;

struct ArrayParams {
  const char* data;
  long long mapped_strides[kMaxBatchRank - 1];  ///< In elements.
  int shape[4];
};

struct ListParams {
  ArrayParams arrays[kMaxArrays];
  ir::Bounds* measures;  ///< [heads of all entries, blocks, measured nodes].
  unsigned* listed;      ///< Like `whole`, for the blocks that show any key.
  unsigned* whole;
  int* indices;
  int* counts;
  long long all_heads;  ///< Of all batch entries.
  int mapped[kMaxBatchRank - 1];
  int batch, heads, q_len, kv_len;
  int q_blocks, kv_blocks, kv_words, max_count;
};

}  // namespace cubind::attention::lists
// NOLINTEND(modernize-avoid-c-arrays)
