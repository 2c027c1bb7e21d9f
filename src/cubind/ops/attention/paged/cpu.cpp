// The cpu backend. A task holds up to 64 rows of one head group in its lanes, and streams the group's keys past them.
#include <cmath>

#include "cubind/base/parallel.h"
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

/// Some rows of each head group of a sequence. Queries that are in no sequence see no key.
struct RowTile {
  int64_t entry;
  Range queries;
  Range rows;
  bool has_keys;
};

std::vector<RowTile> row_tiles(const Problem& problem, const HostProblem& host) {
  std::vector<RowTile> tiles;
  const auto add = [&](int64_t entry, Range queries, bool has_keys) {
    Range{0, queries.size() * value_of(problem.group_heads())}.for_each_tile(
        [&](Range rows) { tiles.push_back({entry, queries, rows, has_keys}); });
  };
  const int64_t batch = value_of(problem.batch.back());
  for (int64_t first = 0; first < host.entries; first += batch) {
    if (!problem.has_offsets()) {
      for (int64_t at = 0; at < batch; ++at) add(first + at, {0, host.q_len}, true);
      continue;
    }
    const std::vector offsets = host.ordered_offsets("q_offsets", first, host.q_len);
    for (int64_t at = 0; at < batch; ++at) add(first + at, {offsets[at], offsets[at + 1]}, true);
    add(first, {0, offsets.front()}, false);
    add(first, {offsets.back(), host.q_len}, false);
  }
  return tiles;
}

/// The first `dim` features of one KV head, by slot.
Tokens pool_of(const Problem& problem, const HostProblem& host, const char* name, const char* scales_name, int64_t dim,
               int64_t entry, int64_t kv_head) {
  const int64_t vector_bytes = value_of(problem.call.input(name).shape.back()) * problem.element_bytes();
  Tokens tokens{host.find<std::byte>(name, entry) + kv_head * vector_bytes, host.kv_heads * vector_bytes, dim,
                vector_bytes};
  const auto* scales = host.find<float>(scales_name, entry);
  if (problem.is_fp8()) tokens.e4m3_scale = scales == nullptr ? 1 : scales[kv_head];
  return tokens;
}

void attend_group(const Problem& problem, const HostProblem& host, const RowTile& own, int64_t group) {
  const int64_t entry = own.entry;
  const Range rows = own.rows;
  const int64_t heads = value_of(problem.group_heads());
  const int64_t first_head = group * heads;
  const auto token_of = [&](int lane) { return (rows.begin + lane) / heads; };
  const auto head_of = [&](int lane) { return first_head + (rows.begin + lane) % heads; };
  const auto rows_in = [&](std::string_view name) {
    Tokens tokens = host.queries(name, entry, first_head);
    tokens.data += own.queries.begin * tokens.stride_bytes;
    tokens.heads = heads;
    return tokens;
  };
  const HostRule rule(host, entry, {.queries = {0, own.queries.size()}, .keys = {0, host.kv_len}});
  const Tokens k = pool_of(problem, host, "k_pages", "k_scales", host.dim, entry, first_head / host.group);
  const Tokens v =
      pool_of(problem, host, problem.v_pages(), problem.v_scales(), host.v_dim, entry, first_head / host.group);
  const auto* page_table = host.find<int32_t>("page_table", entry);
  const LaneTokens q(host, rows, rows_in("q"));
  RowTokens streamed(host);
  PairTile pairs(host);
  HostSoftmax softmax(host, rows);
  const auto* sinks = host.find<float>("sinks", entry);
  for (int lane = 0; sinks != nullptr && lane < rows.size(); ++lane) softmax.add_sink(lane, sinks[head_of(lane)]);

  const Range reach = rule.keys_in_reach({token_of(0), token_of(rows.size() - 1) + 1});
  const auto attend = [&](Range tile) {
    const Gathered keys(problem, page_table, tile.within(reach));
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
  };
  // All the queries of a sequence have the list of its first.
  if (own.has_keys) rule.for_each_key_tile(first_head, {0, own.queries.size()}, attend);

  softmax.store(rows_in("out"));
  for (int lane = 0; lane < rows.size(); ++lane) {
    if (float* lse = host.per_query("lse", entry, head_of(lane)))
      lse[own.queries.begin + token_of(lane)] = softmax.lse(lane);
  }
}

}  // namespace

void run_on_cpu(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const HostProblem host(problem, tensors);
  const std::vector tiles = row_tiles(problem, host);
  parallel_for(value_of(problem.groups()) * std::ssize(tiles),
               [&](int64_t at) { attend_group(problem, host, tiles[at % std::ssize(tiles)], at / std::ssize(tiles)); });
}

}  // namespace cubind::attention::paged
