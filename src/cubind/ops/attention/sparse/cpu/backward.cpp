// Two passes, one over queries for dq and one over keys for dk and dv. Each works out the probabilities anew, and in
// return no two tasks add to the same element.
#include <cmath>
#include <numeric>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/shared/cpu/workspace.h"
#include "cubind/ops/attention/sparse/backends.h"
#include "cubind/ops/attention/sparse/cpu/functions.h"

namespace cubind::attention {
namespace {

/// For each KV block, the query blocks that list it, in rising order and once for each time that they do.
class HostColumns {
 public:
  HostColumns(const Lists& lists, int64_t q_blocks) : starts_(lists.kv_blocks + 1) {
    for (int64_t q_block = 0; q_block < q_blocks; ++q_block) {
      lists.for_each(q_block, [&](int64_t block) { ++starts_[block + 1]; });
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    q_blocks_.resize(starts_.back());
    std::vector<int64_t> next = starts_;
    for (int32_t q_block = 0; q_block < q_blocks; ++q_block) {
      lists.for_each(q_block, [&](int64_t block) { q_blocks_[next[block]++] = q_block; });
    }
  }

  [[nodiscard]] std::span<const int32_t> of(int64_t block) const {
    return {q_blocks_.data() + starts_[block], q_blocks_.data() + starts_[block + 1]};
  }

 private:
  std::vector<int64_t> starts_;
  std::vector<int32_t> q_blocks_;
};

class Backward {
 public:
  explicit Backward(const HostProblem& host)
      : host_(host), functions_(functions_of(host.problem.call)), deltas_(host.entries * host.heads * host.q_len) {}

  void run() {
    for_each_share_with_sums(host_, functions_, [&](const Share& share, Sums sums) { query_gradients(share, sums); });
    if (host_.problem.has_mask()) transpose_lists();
    host_.for_each_share(Held::kKeys, host_.kv_heads, host_.kv_len, [&](const Share& share) { key_gradients(share); });
    if (host_.find<float>("sinks", 0) == nullptr) return;
    parallel_for(host_.entries * host_.heads, [&](int64_t index) {
      host_.store_sink_gradient(index / host_.heads, index % host_.heads, deltas_.data() + index * host_.q_len);
    });
  }

 private:
  float* deltas(int64_t entry, int64_t head) { return deltas_.data() + (entry * host_.heads + head) * host_.q_len; }

  /// Batch entries and heads that share their lists share the transpose too.
  void transpose_lists() {
    const int64_t q_blocks = value_of(ceil_div(host_.q_len, host_.problem.block_size));
    for (int64_t index = 0; index < host_.entries * host_.heads; ++index) {
      const Lists lists = host_.lists(index / host_.heads, index % host_.heads);
      columns_.try_emplace({lists.indices, lists.counts}, lists, q_blocks);
    }
  }

  Row deltas_of(const Share& share, const LaneTokens& d_out) const {
    const auto [entry, head, queries, sequence] = share;
    const LaneTokens out(host_, queries, host_.queries("out", entry, head));
    const float* d_lse = host_.per_query("d_lse", entry, head);
    Row delta{};
    for (int64_t row = 0; row < host_.v_dim; ++row) {
      for (int lane = 0; lane < kTile; ++lane) {
        delta.lanes[lane] += out.rows()[row].lanes[lane] * d_out.rows()[row].lanes[lane];
      }
    }
    for (int lane = 0; d_lse != nullptr && lane < queries.size(); ++lane) {
      delta.lanes[lane] -= d_lse[queries.begin + lane];
    }
    return delta;
  }

  void query_gradients(const Share& share, Sums sums) {
    const auto [entry, head, queries, sequence] = share;
    const HostRule rule(host_, entry, sequence);
    const Tokens k = host_.keys("k", entry, head / host_.group);
    const Tokens v = host_.keys("v", entry, head / host_.group);
    const LaneTokens q(host_, queries, host_.queries("q", entry, head));
    const LaneTokens d_out(host_, queries, host_.queries("d_out", entry, head));
    const Row delta = deltas_of(share, d_out);
    std::copy_n(delta.lanes, queries.size(), deltas(entry, head) + queries.begin);
    Row lse{};
    std::copy_n(host_.per_query("lse", entry, head) + queries.begin, queries.size(), lse.lanes);

    LaneTokens dq(host_, queries, host_.dim);
    RowTokens streamed(host_);
    PairTile logit_pairs(host_);
    PairTile gradient_pairs(host_);
    TileFunctions mods(host_, functions_, entry, head, queries, TileFunctions::Side::kQueries);
    rule.for_each_key_tile(head, queries, [&](Range keys) {
      const Tile gradients = gradient_pairs.dot_products(streamed.load(v, keys), keys, d_out);
      const Matrix k_rows = streamed.load(k, keys);
      const Tile logits = logit_pairs.logits(k_rows, keys, q, PairTile::Lanes::kQueries, rule);
      mods.to_gradients(logits, gradients, keys, {.lse = lse.lanes, .delta = delta.lanes}, sums);
      dq.add(k_rows, gradients);
    });
    dq.store(host_.queries("dq", entry, head), host_.scale);
  }

  /// Visits the queries of one head that may see a tile of real keys, a tile at a time.
  void for_each_query_tile(const Share& share, const HostRule& rule, const std::function<void(Range)>& visit) const {
    if (share.tokens.size() == 0) return;
    const Range near = rule.queries_in_reach(share.tokens);
    const auto visit_tile = [&](Range tile) {
      if (rule.segments_may_meet(tile, share.tokens)) visit(tile);
    };
    const int64_t size = host_.problem.block_size;
    if (size == 0) {
      near.for_each_tile(visit_tile);
      return;
    }
    const Lists lists = host_.lists(share.entry, share.head);
    for (const int64_t q_block : columns_.at({lists.indices, lists.counts}).of(share.tokens.begin / size)) {
      near.within({q_block * size, (q_block + 1) * size}).for_each_tile(visit_tile);
    }
  }

  void key_gradients(const Share& share) {
    const auto [entry, kv_head, slots, sequence] = share;
    const HostRule rule(host_, entry, sequence);
    const Range keys = rule.real(slots);
    const LaneTokens k(host_, keys, host_.keys("k", entry, kv_head));
    const LaneTokens v(host_, keys, host_.keys("v", entry, kv_head));
    LaneTokens dk(host_, keys, host_.dim);
    LaneTokens dv(host_, keys, host_.v_dim);
    RowTokens streamed_q(host_);
    RowTokens streamed_d_out(host_);
    PairTile logit_pairs(host_);
    PairTile gradient_pairs(host_);
    for (int64_t head = kv_head * host_.group; head < (kv_head + 1) * host_.group; ++head) {
      const Tokens q = host_.queries("q", entry, head);
      const Tokens d_out = host_.queries("d_out", entry, head);
      const float* lse = host_.per_query("lse", entry, head);
      const float* delta = deltas(entry, head);
      TileFunctions mods(host_, functions_, entry, head, keys, TileFunctions::Side::kKeys);
      for_each_query_tile({entry, head, keys, sequence}, rule, [&](Range queries) {
        const Matrix q_rows = streamed_q.load(q, queries);
        const Matrix d_out_rows = streamed_d_out.load(d_out, queries);
        const Tile weights = logit_pairs.logits(q_rows, queries, k, PairTile::Lanes::kKeys, rule);
        const Tile gradients = gradient_pairs.dot_products(d_out_rows, queries, v);
        const QueryTerms terms{.lse = lse + queries.begin, .delta = delta + queries.begin, .by_row = true};
        mods.to_gradients(weights, gradients, queries, terms);
        mods.drop(weights);
        dv.add(d_out_rows, weights);
        dk.add(q_rows, gradients);
      });
    }
    // Keys that are not real get zeros.
    for (const char* name : {"dk", "dv"}) {
      const Tokens target = host_.keys(name, entry, kv_head);
      if (keys.size() < slots.size()) LaneTokens(host_, slots, target.dim).store(target, 1);
    }
    dk.store(host_.keys("dk", entry, kv_head), host_.scale);
    dv.store(host_.keys("dv", entry, kv_head), 1);
  }

  const HostProblem& host_;
  Functions functions_;
  std::vector<float> deltas_;
  std::map<std::pair<const int32_t*, const int32_t*>, HostColumns> columns_;
};

}  // namespace

void cpu_backward(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const HostProblem host(problem, tensors);
  Backward(host).run();
}

}  // namespace cubind::attention
