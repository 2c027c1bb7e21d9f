// A Problem in host memory: its sizes as numbers, and each batch entry's data.
#pragma once

#include <algorithm>
#include <span>

#include "cubind/ops/attention/shared/cpu/tiles.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention {

/// Consecutive tokens.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  [[nodiscard]] int size() const { return static_cast<int>(std::max<int64_t>(end - begin, 0)); }
  [[nodiscard]] Range within(Range other) const { return {std::max(begin, other.begin), std::min(end, other.end)}; }

  /// Cuts it into pieces of at most kTile.
  template <class Visit>
  void for_each_tile(const Visit& visit) const {
    for (int64_t first = begin; first < end; first += kTile) visit(Range{first, std::min(first + kTile, end)});
  }
};

/// The vectors of one head, by token. Of several adjacent heads, those of each token follow one another.
struct Tokens {
  std::byte* data;
  int64_t stride_bytes;
  int64_t dim;
  int64_t vector_bytes;
  int64_t heads = 1;
  std::optional<float> e4m3_scale{};  ///< If they are of e4m3, and not of the problem's type.

  [[nodiscard]] std::byte* at(int64_t index) const {
    return data + index / heads * stride_bytes + index % heads * vector_bytes;
  }
};

/// The lists of one batch entry and mask head.
struct Lists {
  const int32_t* indices;
  const int32_t* counts;
  int64_t max_count;
  int64_t kv_blocks;

  /// Visits the KV blocks of a query block, but for those that are out of range.
  template <class Visit>
  void for_each(int64_t q_block, const Visit& visit) const {
    const int64_t count = std::clamp<int64_t>(counts[q_block], 0, max_count);
    for (const int64_t block : std::span(indices + q_block * max_count, count)) {
      if (block >= 0 && block < kv_blocks) visit(block);
    }
  }
};

/// The queries and keys that offsets put together. For tokens in no sequence, the other side is empty.
struct Sequence {
  Range queries;
  Range keys;
};

/// One task's share: a tile of the tokens of one head, within one sequence if there are offsets.
struct Share {
  int64_t entry;
  int64_t head;
  Range tokens;
  Sequence sequence;
};

enum class Held : uint8_t { kQueries, kKeys };

class HostProblem {
 public:
  HostProblem(const Problem& validated, const HostTensors& tensors);

  /// One batch entry of an input or output, or null if it was left out.
  template <class Element>
  [[nodiscard]] Element* find(std::string_view name, int64_t entry) const {
    return reinterpret_cast<Element*>(address(name, entry));
  }
  /// One head of lse or d_lse.
  [[nodiscard]] float* per_query(std::string_view name, int64_t entry, int64_t head) const;
  /// One head of an operand like q.
  [[nodiscard]] Tokens queries(std::string_view name, int64_t entry, int64_t head) const;
  /// One KV head of an operand like k.
  [[nodiscard]] Tokens keys(std::string_view name, int64_t entry, int64_t kv_head) const;
  /// Needs a mask.
  [[nodiscard]] Lists lists(int64_t entry, int64_t head) const;
  /// Each offset is kept within the length, and raised to those before it.
  [[nodiscard]] std::vector<int64_t> ordered_offsets(std::string_view name, int64_t entry, int64_t len) const;

  /// Writes one element of d_sinks, from each of that head's queries' d_out·out - d_lse.
  void store_sink_gradient(int64_t entry, int64_t head, const float* deltas) const;

  /// One for each tile of each head and batch entry.
  [[nodiscard]] std::vector<Share> shares(Held held, int64_t head_count, int64_t len) const;
  /// Runs a task for each of them, on all threads.
  void for_each_share(Held held, int64_t head_count, int64_t len, const std::function<void(const Share&)>& task) const;

  const Problem& problem;
  const int64_t entries;
  const int64_t heads;
  const int64_t kv_heads;
  const int64_t group;  ///< Heads for each KV head.
  const int64_t q_len;
  const int64_t kv_len;
  const int64_t dim;
  const int64_t v_dim;
  const float scale;
  const float softcap;  ///< 0 for none.

 private:
  struct Placement {
    std::byte* data;
    std::vector<int64_t> batch_strides_bytes;  ///< 0 where it is broadcast.
  };

  /// They cover all the tokens of both sides.
  [[nodiscard]] std::vector<Sequence> sequences(int64_t entry) const;
  void place(const HostTensors& tensors, const Operand& operand, const Shape& batch);
  [[nodiscard]] std::byte* address(std::string_view name, int64_t entry) const;
  [[nodiscard]] Tokens tokens(std::string_view name, int64_t entry, int64_t head, int64_t head_count,
                              int64_t len) const;

  std::map<std::string, Placement, std::less<>> placements_;
};

}  // namespace cubind::attention
