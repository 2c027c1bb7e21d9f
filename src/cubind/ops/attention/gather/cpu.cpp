// The cpu backend. A task holds up to 64 heads of one query in its lanes, and streams that query's keys past them.
#include <cmath>

#include "cubind/base/parallel.h"
#include "cubind/base/text.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/gather/problem.h"
#include "cubind/ops/attention/shared/cpu/workspace.h"

namespace cubind::attention::gather {
namespace {

/// Queries are summed into dk in this many parts at most, whatever the number of threads, so the bits never vary.
constexpr int64_t kMostParts = 8;

/// Some heads of one query that share a KV head.
struct HeadTile {
  int64_t entry, token, kv_head;
  Range heads;
};

/// Up to kTile visible keys of a list, and the entries that name them.
struct KeyTile {
  std::vector<int64_t> keys, places;

  [[nodiscard]] Range range() const { return {0, std::ssize(keys)}; }
};

class Host : public HostProblem {
 public:
  Host(const gather::Problem& validated, const HostTensors& tensors)
      : HostProblem(validated, tensors), top_k(value_of(validated.top_k)), gather_(validated) {}

  template <class Visit>
  void for_each_head_tile(int64_t entry, int64_t token, int64_t kv_head, const Visit& visit) const {
    Range{kv_head * group, (kv_head + 1) * group}.for_each_tile(
        [&](Range tile) { visit(HeadTile{entry, token, kv_head, tile}); });
  }

  template <class Visit>
  void for_each_key_tile(const HeadTile& tile, const Visit& visit) const {
    const int64_t lists = value_of(gather_.list_heads);
    const int64_t list = tile.token * lists + (lists == 1 ? 0 : tile.kv_head);
    const auto* counts = find<int32_t>("counts", tile.entry);
    const int64_t count = counts == nullptr ? top_k : std::min<int64_t>(counts[list], top_k);
    const auto* indices = find<int32_t>("indices", tile.entry);
    const int64_t end = std::min(kv_len, tile.token + value_of(gather_.shift()) + 1);
    KeyTile found;
    for (int64_t place = 0; place < count; ++place) {
      const int64_t first = indices[list * top_k + place] * gather_.entry_keys;
      for (int64_t key = first; key >= 0 && key < std::min(first + gather_.entry_keys, end); ++key) {
        found.keys.push_back(key);
        found.places.push_back(place);
        if (std::ssize(found.keys) == kTile) visit(std::exchange(found, {}));
      }
    }
    if (!found.keys.empty()) visit(found);
  }

  /// A query's vectors, by head.
  [[nodiscard]] Tokens heads_of(std::string_view name, const HeadTile& tile) const {
    const Tokens first = queries(name, tile.entry, 0);
    return {first.at(tile.token), first.vector_bytes, first.dim, first.vector_bytes};
  }
  [[nodiscard]] Tokens values(const HeadTile& tile) const {
    Tokens tokens = keys(gather_.has_v ? "v" : "k", tile.entry, tile.kv_head);
    tokens.dim = v_dim;
    return tokens;
  }
  [[nodiscard]] Row lanes_of(std::string_view name, const HeadTile& tile) const {
    Row row{};
    for (int lane = 0; lane < tile.heads.size(); ++lane) {
      if (const float* data = per_query(name, tile.entry, tile.heads.begin + lane)) row.lanes[lane] = data[tile.token];
    }
    return row;
  }

  const int64_t top_k;

 private:
  const gather::Problem& gather_;
};

/// The logits of a tile of heads, for one tile of keys after another.
class Scorer {
 public:
  Scorer(const Host& host, const HeadTile& tile)
      : host_(host),
        k_(host.keys("k", tile.entry, tile.kv_head)),
        q_(host, tile.heads, host.heads_of("q", tile)),
        rows_(host),
        pairs_(host) {}

  Tile logits(const KeyTile& keys) {
    k_rows = rows_.gather(k_, keys.keys);
    const Tile tile = pairs_.dot_products(k_rows, keys.range(), q_);
    tile_math().to_logits(tile, host_.scale, 0);
    return tile;
  }

  Matrix k_rows{};

 private:
  const Host& host_;
  Tokens k_;
  LaneTokens q_;
  RowTokens rows_;
  PairTile pairs_;
};

void attend(const Host& host, const HeadTile& tile) {
  Scorer scorer(host, tile);
  RowTokens values(host);
  HostSoftmax softmax(host, tile.heads);
  const auto* sinks = host.find<float>("sinks", tile.entry);
  for (int lane = 0; sinks != nullptr && lane < tile.heads.size(); ++lane) {
    softmax.add_sink(lane, sinks[tile.heads.begin + lane]);
  }
  host.for_each_key_tile(tile, [&](const KeyTile& keys) {
    softmax.add(scorer.logits(keys), values.gather(host.values(tile), keys.keys));
  });
  softmax.store(host.heads_of("out", tile));
  for (int lane = 0; lane < tile.heads.size(); ++lane) {
    host.per_query("lse", tile.entry, tile.heads.begin + lane)[tile.token] = softmax.lse(lane);
  }
}

void add_weights(const Host& host, const HeadTile& tile, float* weights) {
  Scorer scorer(host, tile);
  const Row lse = host.lanes_of("lse", tile);
  host.for_each_key_tile(tile, [&](const KeyTile& keys) {
    const Tile logits = scorer.logits(keys);
    for (int64_t row = 0; row < logits.height; ++row) {
      for (int lane = 0; lane < logits.width; ++lane) {
        if (lse.lanes[lane] == -INFINITY) continue;
        weights[keys.places[row]] += std::exp(logits.rows[row].lanes[lane] - lse.lanes[lane]);
      }
    }
  });
}

/// What one part of the queries gives the keys of one KV head: rows of dk, and then of dv if there is a v.
class KeySums {
 public:
  explicit KeySums(const Host& host, bool has_v)
      : first_value(has_v ? host.dim : 0),
        width(has_v ? host.dim + host.v_dim : host.dim),
        sums(host.kv_len * width),
        host_(host) {}

  /// Adds `factor` × pairs × the tile's vectors to the keys' features from `first`.
  void add(const KeyTile& keys, Tile pairs, Matrix vectors, int64_t dim, int64_t first, float factor) {
    for (int64_t row = 0; row < pairs.height; ++row) {
      for (int lane = 0; lane < pairs.width; ++lane) by_head_[lane].lanes[row] = pairs.rows[row].lanes[lane];
    }
    LaneTokens product(host_, keys.range(), dim);
    product.add(vectors, {by_head_.data(), pairs.width, keys.range().size()});
    for (int64_t lane = 0; lane < pairs.height; ++lane) {
      float* target = &sums[keys.keys[lane] * width + first];
      for (int64_t feature = 0; feature < dim; ++feature)
        target[feature] += factor * product.rows()[feature].lanes[lane];
    }
  }

  /// Rounds the sum of the parts' features from `first`.
  static void store(std::span<const KeySums> parts, int64_t first, Tokens target) {
    const Host& host = parts[0].host_;
    Range{0, host.kv_len}.for_each_tile([&](Range keys) {
      LaneTokens total(host, keys, target.dim);
      Row* rows = total.tile().rows;
      for (const KeySums& part : parts) {
        for (int lane = 0; lane < keys.size(); ++lane) {
          const float* source = &part.sums[(keys.begin + lane) * part.width + first];
          for (int64_t feature = 0; feature < target.dim; ++feature) rows[feature].lanes[lane] += source[feature];
        }
      }
      total.store(target, 1);
    });
  }

  int64_t first_value, width;
  std::vector<float> sums;

 private:
  const Host& host_;
  std::vector<Row> by_head_ = std::vector<Row>(kTile);
};

/// Writes dq and each row's d_out·out - d_lse, and adds to the keys' sums.
void differentiate(const Host& host, const HeadTile& tile, KeySums& sums, float* deltas) {
  const LaneTokens out(host, tile.heads, host.heads_of("out", tile));
  const LaneTokens d_out(host, tile.heads, host.heads_of("d_out", tile));
  const Row lse = host.lanes_of("lse", tile);
  Row delta = host.lanes_of("d_lse", tile);
  for (int lane = 0; lane < tile.heads.size(); ++lane) {
    float dot = 0;
    for (int64_t row = 0; row < host.v_dim; ++row) dot += out.rows()[row].lanes[lane] * d_out.rows()[row].lanes[lane];
    delta.lanes[lane] = dot - delta.lanes[lane];
    deltas[(tile.entry * host.heads + tile.heads.begin + lane) * host.q_len + tile.token] = delta.lanes[lane];
  }
  Scorer scorer(host, tile);
  PairTile pairs(host);
  RowTokens values(host);
  RowTokens held_q(host);
  RowTokens held_d_out(host);
  const Matrix q_rows = held_q.load(host.heads_of("q", tile), tile.heads);
  const Matrix d_out_rows = held_d_out.load(host.heads_of("d_out", tile), tile.heads);
  LaneTokens dq(host, tile.heads, host.dim);
  host.for_each_key_tile(tile, [&](const KeyTile& keys) {
    const Tile weights = scorer.logits(keys);
    const Tile gradients = pairs.dot_products(values.gather(host.values(tile), keys.keys), keys.range(), d_out);
    tile_math().to_gradients(weights, gradients.rows, {.lse = lse.lanes, .delta = delta.lanes}, 0);
    dq.add(scorer.k_rows, gradients);
    sums.add(keys, gradients, q_rows, host.dim, 0, host.scale);
    sums.add(keys, weights, d_out_rows, host.v_dim, sums.first_value, 1);
  });
  dq.store(host.heads_of("dq", tile), host.scale);
}

/// For one KV head, and the batch entries that share its keys.
void differentiate_column(const Host& host, bool has_v, Range entries, int64_t kv_head, float* deltas) {
  const int64_t queries = (entries.end - entries.begin) * host.q_len;
  const int64_t count = std::clamp<int64_t>(queries / kTile, 1, kMostParts);
  std::vector<KeySums> parts(count, KeySums(host, has_v));
  parallel_for(count, [&](int64_t part) {
    for (int64_t query = part; query < queries; query += count) {
      host.for_each_head_tile(entries.begin + query / host.q_len, query % host.q_len, kv_head,
                              [&](const HeadTile& tile) { differentiate(host, tile, parts[part], deltas); });
    }
  });
  KeySums::store(parts, 0, host.keys("dk", entries.begin, kv_head));
  if (has_v) KeySums::store(parts, host.dim, host.keys("dv", entries.begin, kv_head));
}

}  // namespace

void cpu_forward(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const Host host(problem, tensors);
  parallel_for(host.entries * host.q_len * host.kv_heads, [&](int64_t index) {
    const int64_t query = index / host.kv_heads;
    host.for_each_head_tile(query / host.q_len, query % host.q_len, index % host.kv_heads,
                            [&](const HeadTile& tile) { attend(host, tile); });
  });
}

void cpu_weights(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const Host host(problem, tensors);
  parallel_for(host.entries * host.q_len, [&](int64_t query) {
    float* weights = tensors.get<float>("weights") + query * host.top_k;
    std::fill_n(weights, host.top_k, 0.0F);
    for (int64_t kv_head = 0; kv_head < host.kv_heads; ++kv_head) {
      host.for_each_head_tile(query / host.q_len, query % host.q_len, kv_head,
                              [&](const HeadTile& tile) { add_weights(host, tile, weights); });
    }
  });
}

void cpu_backward(const Call& call, const HostTensors& tensors) {
  const Problem problem = make_problem(call);
  const Host host(problem, tensors);
  // With no batch entry, keys that all would share have no gradient either.
  for (const char* name : {"k", "v"}) {
    if (host.entries != 0 || !call.has_input(name)) continue;
    std::fill_n(tensors.get<std::byte>(concat("d", name)),
                value_of(product(call.input(name).shape)) * item_bytes(problem.dtype), std::byte{});
  }
  std::vector<float> deltas(host.entries * host.heads * host.q_len);
  const int64_t sharing = value_of(problem.kv_batch) == 1 ? value_of(problem.batch.back()) : 1;
  for (int64_t entry = 0; entry < host.entries; entry += sharing) {
    for (int64_t kv_head = 0; kv_head < host.kv_heads; ++kv_head) {
      differentiate_column(host, problem.has_v, {entry, entry + sharing}, kv_head, deltas.data());
    }
  }
  if (!call.has_input("sinks")) return;
  parallel_for(host.entries * host.heads, [&](int64_t index) {
    host.store_sink_gradient(index / host.heads, index % host.heads, deltas.data() + index * host.q_len);
  });
}

}  // namespace cubind::attention::gather
