// The cpu backend. A task holds up to 64 rows of one head group in its lanes, and streams the group's keys past them.
#include <cmath>

#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/paged/backends.h"
#include "cubind/ops/attention/paged/problem.h"
#include "cubind/ops/attention/shared/cpu/workspace.h"

namespace cubind::attention::paged {
namespace {

/// The keys of a tile whose pages exist: their positions in the sequence, and their slots among all the pages.
struct Gathered {
  std::vector<int64_t> positions;
  std::vector<int64_t> slots;

  Gathered(const Problem& problem, const int32_t* page_table, Range keys) {
    const int64_t page_size = value_of(problem.page_size);
    const int64_t pages = value_of(problem.pages);
    for (int64_t position = keys.begin; position < keys.end; ++position) {
      const int64_t page = page_table[position / page_size];
      if (page < 0 || page >= pages) continue;
      positions.push_back(position);
      slots.push_back(page * page_size + position % page_size);
    }
  }
};

void attend_group(const Problem& problem, const HostProblem& host, const Share& share) {
  const int64_t entry = share.entry;
  const Range rows = share.tokens;
  const int64_t heads = value_of(problem.group_heads());
  const int64_t first_head = share.head * heads;
  const auto token_of = [&](int lane) { return (rows.begin + lane) / heads; };
  const auto head_of = [&](int lane) { return first_head + (rows.begin + lane) % heads; };
  const auto rows_in = [&](std::string_view name) {
    Tokens tokens = host.queries(name, entry, first_head);
    tokens.heads = heads;
    return tokens;
  };
  const HostRule rule(host, entry);
  const Tokens k = host.keys("k_pages", entry, first_head / host.group);
  const Tokens v = host.keys("v_pages", entry, first_head / host.group);
  const auto* page_table = host.find<int32_t>("page_table", entry);
  const LaneTokens q(host, rows, rows_in("q"));
  RowTokens streamed(host);
  PairTile pairs(host);
  HostSoftmax softmax(host, rows);
  const auto* sinks = host.find<float>("sinks", entry);
  for (int lane = 0; sinks != nullptr && lane < rows.size(); ++lane) softmax.add_sink(lane, sinks[head_of(lane)]);

  rule.for_each_key_tile(first_head, {0, host.q_len}, [&](Range tile) {
    const Gathered keys(problem, page_table, tile);
    if (keys.slots.empty()) return;
    const Tile logits = pairs.dot_products(streamed.gather(k, keys.slots), {0, std::ssize(keys.slots)}, q);
    tile_math().to_logits(logits, host.scale, host.softcap);
    for (int lane = 0; lane < logits.width; ++lane) {
      const Range visible = rule.keys_in_reach({token_of(lane), token_of(lane) + 1});
      for (int64_t row = 0; row < logits.height; ++row) {
        const int64_t position = keys.positions[row];
        if (position < visible.begin || position >= visible.end) logits.rows[row].lanes[lane] = -INFINITY;
      }
    }
    softmax.add(logits, streamed.gather(v, keys.slots));
  });

  softmax.store(rows_in("out"));
  for (int lane = 0; lane < rows.size(); ++lane) {
    if (float* lse = host.per_query("lse", entry, head_of(lane))) lse[token_of(lane)] = softmax.lse(lane);
  }
}

}  // namespace

void run_on_cpu(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const HostProblem host(problem, tensors);
  host.for_each_share(Held::kQueries, value_of(problem.groups()), value_of(problem.group_rows()),
                      [&](const Share& share) { attend_group(problem, host, share); });
}

}  // namespace cubind::attention::paged
