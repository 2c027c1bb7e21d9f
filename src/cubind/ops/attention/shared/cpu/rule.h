// What the queries of one batch entry see on the CPU. It is the twin of rule.cuh, with lengths, padding and segments.
#pragma once

#include "cubind/ops/attention/shared/cpu/problem.h"

namespace cubind::attention {

class HostRule {
 public:
  HostRule(const HostProblem& host, int64_t entry) : HostRule(host, entry, {{0, host.q_len}, {0, host.kv_len}}) {}
  HostRule(const HostProblem& host, int64_t entry, const Sequence& sequence)
      : q_segment_ids(host.find<int32_t>("q_segment_ids", entry)),
        kv_segment_ids(host.find<int32_t>("kv_segment_ids", entry)),
        host_(host),
        entry_(entry),
        kv_block_sizes_(host.find<int32_t>("kv_block_sizes", entry)),
        queries_(sequence.queries),
        keys_(sequence.keys) {
    const Problem& problem = host.problem;
    const auto* length = host.find<int32_t>("kv_lengths", entry);
    if (length != nullptr) keys_.end = std::clamp<int64_t>(*length, 0, host.kv_len);
    const int64_t shift = problem.bottom_right ? keys_.end - queries_.end : keys_.begin - queries_.begin;
    lowest = shift - problem.left.value_or(2 * kMaxLength);
    highest = shift + problem.right.value_or(2 * kMaxLength);
  }

  [[nodiscard]] Range keys_in_reach(Range queries) const { return {queries.begin + lowest, queries.end + highest}; }
  [[nodiscard]] Range queries_in_reach(Range keys) const {
    return queries_.within({keys.begin - highest, keys.end - lowest});
  }

  /// Leaves out padding and what lies past the length. With a mask, `keys` must lie in one block.
  [[nodiscard]] Range real(Range keys) const {
    keys = keys.within(keys_);
    if (kv_block_sizes_ == nullptr || keys.size() == 0) return keys;
    const int64_t block = keys.begin / host_.problem.block_size;
    return keys.within({0, block * host_.problem.block_size + kv_block_sizes_[block]});
  }

  /// False only if no query shares a segment with any key.
  [[nodiscard]] bool segments_may_meet(Range queries, Range keys) const {
    if (q_segment_ids == nullptr) return true;
    const auto of_q = std::ranges::minmax(std::span(q_segment_ids + queries.begin, queries.size()));
    const auto of_kv = std::ranges::minmax(std::span(kv_segment_ids + keys.begin, keys.size()));
    return of_q.min <= of_kv.max && of_kv.min <= of_q.max;
  }

  /// Visits the real keys that some of a head's queries may see, a tile at a time. They share the list of the first.
  template <class Visit>
  void for_each_key_tile(int64_t head, Range queries, const Visit& visit) const {
    const auto visit_run = [&](Range run) {
      real(run).within(keys_in_reach(queries)).for_each_tile([&](Range tile) {
        if (segments_may_meet(queries, tile)) visit(tile);
      });
    };
    const int64_t size = host_.problem.block_size;
    if (size == 0) {
      visit_run(keys_);
      return;
    }
    host_.lists(entry_, head).for_each(queries.begin / size, [&](int64_t block) {
      visit_run({block * size, (block + 1) * size});
    });
  }

  /// Query i may see keys i + lowest to i + highest.
  int64_t lowest;
  int64_t highest;
  const int32_t* q_segment_ids;
  const int32_t* kv_segment_ids;

 private:
  const HostProblem& host_;
  int64_t entry_;
  const int32_t* kv_block_sizes_;
  Range queries_;
  Range keys_;
};

}  // namespace cubind::attention
