#include <cmath>
#include <mutex>

#include "cubind/ops/attention/shared/cpu/workspace.h"
#include "cubind/ops/attention/sparse/backends.h"
#include "cubind/ops/attention/sparse/cpu/functions.h"

namespace cubind::attention {
namespace {

float highest_of(Tile logits, float highest) {
  for (int64_t row = 0; row < logits.height; ++row) {
    for (const float logit : std::span(logits.rows[row].lanes, logits.width)) highest = std::max(highest, logit);
  }
  return highest;
}

/// Gives the highest logit, if the call asks for it.
float attend(const HostProblem& host, const Functions& functions, const Share& share) {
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
  TileFunctions mods(host, functions, entry, head, queries, TileFunctions::Side::kQueries);
  const bool wants_highest = host.problem.call.flag("return_max_logit");
  float highest = -INFINITY;

  rule.for_each_key_tile(head, queries, [&](Range keys) {
    const Tile logits = pairs.logits(streamed.load(k, keys), keys, q, PairTile::Lanes::kQueries, rule);
    mods.modify(logits, keys);
    if (wants_highest) highest = highest_of(logits, highest);
    softmax.add(logits, streamed.load(v, keys), [&](Tile weights) { mods.drop(weights); });
  });

  softmax.store(host.queries("out", entry, head));
  float* lse = host.per_query("lse", entry, head) + queries.begin;
  for (int lane = 0; lane < queries.size(); ++lane) lse[lane] = softmax.lse(lane);
  return highest;
}

}  // namespace

void cpu_forward(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const HostProblem host(problem, tensors);
  const Functions functions = functions_of(call);
  auto* max_logit = tensors.get<float>("max_logit");
  if (max_logit != nullptr) std::fill_n(max_logit, host.entries * host.heads, -INFINITY);
  std::mutex mutex;
  host.for_each_share(Held::kQueries, host.heads, host.q_len, [&](const Share& share) {
    const float highest = attend(host, functions, share);
    if (max_logit == nullptr) return;
    const std::scoped_lock lock(mutex);
    float& so_far = max_logit[share.entry * host.heads + share.head];
    so_far = std::max(so_far, highest);
  });
}

}  // namespace cubind::attention
