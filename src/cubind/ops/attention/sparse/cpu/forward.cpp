#include "cubind/ops/attention/shared/cpu/workspace.h"
#include "cubind/ops/attention/sparse/backends.h"

namespace cubind::attention {
namespace {

void attend(const HostProblem& host, const Share& share) {
  const auto [entry, head, queries, sequence] = share;
  const HostRule rule(host, entry, sequence);
  const Tokens k = host.keys("k", entry, head / host.group);
  const Tokens v = host.keys("v", entry, head / host.group);
  const LaneTokens q(host, queries, host.queries("q", entry, head));
  RowTokens streamed(host);
  PairTile pairs(host);
  HostSoftmax softmax(host, queries);
  const auto* sinks = host.find<float>("sinks", entry);
  for (int lane = 0; sinks != nullptr && lane < queries.size(); ++lane) softmax.add_sink(lane, sinks[head]);

  rule.for_each_key_tile(head, queries, [&](Range keys) {
    const Tile logits = pairs.logits(streamed.load(k, keys), keys, q, PairTile::Lanes::kQueries, rule);
    softmax.add(logits, streamed.load(v, keys));
  });

  softmax.store(host.queries("out", entry, head));
  float* lse = host.per_query("lse", entry, head) + queries.begin;
  for (int lane = 0; lane < queries.size(); ++lane) lse[lane] = softmax.lse(lane);
}

}  // namespace

void cpu_forward(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const HostProblem host(problem, tensors);
  host.for_each_share(Held::kQueries, host.heads, host.q_len, [&](const Share& share) { attend(host, share); });
}

}  // namespace cubind::attention
