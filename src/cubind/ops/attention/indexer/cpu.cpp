// The cpu backends of the indexer. A tile has keys in its lanes, and a query's heads as its rows.
#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include "cubind/base/float16.h"
#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/indexer/backends.h"
#include "cubind/ops/attention/indexer/params.cuh"
#include "cubind/ops/attention/shared/cpu/tiles.h"

namespace cubind::attention::indexer {
namespace {

/// These share each tile of keys, which is slow to transpose.
constexpr int64_t kTaskQueries = 16;

struct HostArrays {
  HostArrays(const Problem& p, const HostTensors& tensors)
      : tensors(tensors),
        dtype(p.dtype),
        batch(value_of(p.batch)),
        q_len(value_of(p.q_len)),
        kv_len(value_of(p.kv_len)),
        heads(value_of(p.heads)),
        dim(value_of(p.dim)),
        top_k(value_of(p.top_k)) {}

  void load(const char* name, int64_t first, std::span<float> to) const {
    math.widen(tensors.get<char>(name) + first * item_bytes(dtype), dtype, std::ssize(to), to.data());
  }
  void store(const char* name, int64_t at, float value) const {
    if (dtype == DType::kFloat32) {
      tensors.get<float>(name)[at] = value;
    } else {
      tensors.get<uint16_t>(name)[at] = dtype == DType::kBfloat16 ? float_to_bf16(value) : float_to_fp16(value);
    }
  }

  const HostTensors& tensors;
  const TileMath& math = supported_tile_math().front();
  DType dtype;
  int64_t batch, q_len, kv_len, heads, dim, top_k;
};

struct HostQuery {
  HostQuery(const HostArrays& host, int64_t row)
      : elements(host.heads * host.dim), weights(host.tensors.get<float>("weights") + row * host.heads) {
    host.load("q", row * std::ssize(elements), elements);
  }

  std::vector<float> elements;
  const float* weights;
};

class KeyLanes {
 public:
  explicit KeyLanes(const HostArrays& host)
      : host_(host), by_key_(kTile * host.dim), by_column_(host.dim), dots_(host.heads) {}

  /// Up to kTile keys, counted over the whole batch.
  void load(std::span<const int64_t> keys) {
    width_ = static_cast<int>(keys.size());
    for (int lane = 0; lane < width_; ++lane) {
      host_.load("k", keys[lane] * host_.dim, std::span(by_key_).subspan(lane * host_.dim, host_.dim));
      for (int64_t at = 0; at < host_.dim; ++at) by_column_[at].lanes[lane] = key(lane)[at];
    }
  }
  [[nodiscard]] const float* key(int lane) const { return &by_key_[lane * host_.dim]; }

  std::span<const Row> dots(const HostQuery& query) {
    host_.math.multiply({dots_.data(), host_.heads, width_}, {query.elements.data(), host_.dim, 1}, by_column_.data(),
                        host_.dim, false);
    return dots_;
  }
  Row scores(const HostQuery& query) {
    Row sums{};
    const float* weight = query.weights;
    for (const Row& head : dots(query)) {
      for (int lane = 0; lane < kTile; ++lane) sums.lanes[lane] += *weight * std::max(head.lanes[lane], 0.0F);
      ++weight;
    }
    return sums;
  }

 private:
  const HostArrays& host_;
  int width_ = 0;
  std::vector<float> by_key_;
  std::vector<Row> by_column_;
  std::vector<Row> dots_;
};

/// Loads the entries of a query's list that lie in `range`, a tile at a time. `visit` gets their keys, and their places
/// among all lists.
void walk_list(const HostArrays& host, int64_t row, Range range, KeyLanes& lanes,
               const std::function<void(std::span<const int64_t>, std::span<const int64_t>)>& visit) {
  const auto* indices = host.tensors.get<int32_t>("indices");
  std::vector<int64_t> keys;
  std::vector<int64_t> places;
  for (int64_t place = row * host.top_k, end = place + host.top_k; place < end; ++place) {
    if (indices[place] >= range.start && indices[place] < range.end) {
      keys.push_back(row / host.q_len * host.kv_len + indices[place]);
      places.push_back(place);
    }
    if (keys.empty() || (keys.size() < kTile && place + 1 < end)) continue;
    lanes.load(keys);
    visit(keys, places);
    keys.clear();
    places.clear();
  }
}

/// Calls add(key, its elements, head, d_score) wherever the dot product is not negative or 0.
void walk_gates(const HostArrays& host, int64_t row, Range range, const HostQuery& query, KeyLanes& lanes,
                const std::function<void(int64_t, const float*, int64_t, float)>& add) {
  const auto* d_scores = host.tensors.get<float>("d_scores");
  walk_list(host, row, range, lanes, [&](std::span<const int64_t> keys, std::span<const int64_t> places) {
    const std::span<const Row> dots = lanes.dots(query);
    for (int lane = 0; lane < std::ssize(keys); ++lane) {
      for (int64_t head = 0; head < host.heads; ++head) {
        if (!(dots[head].lanes[lane] <= 0)) add(keys[lane], lanes.key(lane), head, d_scores[places[lane]]);
      }
    }
  });
}

void add_multiple(float* sums, const float* terms, int64_t count, float factor) {
  for (int64_t at = 0; at < count; ++at) sums[at] += factor * terms[at];
}

/// A rank and its key, so that the best are the largest, and of equals the earliest.
using Candidate = uint64_t;

void write_best(std::vector<Candidate>& candidates, std::span<int32_t> list) {
  const size_t count = std::min(candidates.size(), list.size());
  std::ranges::nth_element(candidates, candidates.begin() + static_cast<int64_t>(count), std::greater());
  std::ranges::fill(list, -1);
  for (size_t at = 0; at < count; ++at) list[at] = static_cast<int32_t>(~candidates[at]);
  std::ranges::sort(list.first(count));
}

}  // namespace

void top_k_on_cpu(const Call& call, const HostTensors& tensors) {
  const HostArrays host(make_problem(call), tensors);
  const int64_t tasks = (host.q_len + kTaskQueries - 1) / kTaskQueries;
  parallel_for(host.batch * tasks, [&](int64_t task) {
    const int64_t first_row = task / tasks * host.q_len + task % tasks * kTaskQueries;
    const int64_t count = std::min(kTaskQueries, host.q_len - task % tasks * kTaskQueries);
    std::vector<HostQuery> queries;
    std::vector<Range> ranges;
    for (int64_t row = first_row; row < first_row + count; ++row) {
      queries.emplace_back(host, row);
      ranges.push_back(candidates_of(tensors.get<int32_t>("starts"), tensors.get<int32_t>("ends"), row,
                                     static_cast<int>(host.kv_len)));
    }
    std::vector<std::vector<Candidate>> candidates(count);
    KeyLanes lanes(host);
    const int end = std::ranges::max(ranges, {}, &Range::end).end;
    for (int first = std::ranges::min(ranges, {}, &Range::start).start; first < end; first += kTile) {
      std::vector<int64_t> keys(std::min(kTile, end - first));
      std::iota(keys.begin(), keys.end(), task / tasks * host.kv_len + first);
      lanes.load(keys);
      for (int64_t at = 0; at < count; ++at) {
        const Range own = {std::max(ranges[at].start, first), std::min(ranges[at].end, first + kTile)};
        if (own.start >= own.end) continue;
        const Row scores = lanes.scores(queries[at]);
        for (int key = own.start; key < own.end; ++key) {
          const Candidate rank = rank_of(std::bit_cast<uint32_t>(scores.lanes[key - first]));
          candidates[at].push_back(rank << 32 | ~static_cast<uint32_t>(key));
        }
      }
    }
    for (int64_t at = 0; at < count; ++at) {
      write_best(candidates[at],
                 std::span(tensors.get<int32_t>("indices") + (first_row + at) * host.top_k, host.top_k));
    }
  });
}

void scores_on_cpu(const Call& call, const HostTensors& tensors) {
  const HostArrays host(make_problem(call), tensors);
  auto* scores = tensors.get<float>("scores");
  parallel_for(host.batch * host.q_len, [&](int64_t row) {
    const HostQuery query(host, row);
    KeyLanes lanes(host);
    std::fill_n(scores + row * host.top_k, host.top_k, -INFINITY);
    walk_list(host, row, {0, static_cast<int>(host.kv_len)}, lanes,
              [&](auto /*keys*/, std::span<const int64_t> places) {
                const Row found = lanes.scores(query);
                for (size_t lane = 0; lane < places.size(); ++lane) scores[places[lane]] = found.lanes[lane];
              });
  });
}

void gradients_on_cpu(const Call& call, const HostTensors& tensors) {
  const HostArrays host(make_problem(call), tensors);
  const int64_t dim = host.dim;
  parallel_for(host.batch * host.q_len, [&](int64_t row) {
    const HostQuery query(host, row);
    KeyLanes lanes(host);
    std::vector<float> sums(host.heads * dim);
    walk_gates(host, row, {0, static_cast<int>(host.kv_len)}, query, lanes,
               [&](int64_t /*key*/, const float* elements, int64_t head, float d_score) {
                 add_multiple(&sums[head * dim], elements, dim, d_score);
               });
    for (int64_t head = 0; head < host.heads; ++head) {
      const int64_t first = head * dim;
      tensors.get<float>("d_weights")[row * host.heads + head] =
          std::inner_product(sums.begin() + first, sums.begin() + first + dim, query.elements.begin() + first, 0.0F);
      for (int64_t at = first; at < first + dim; ++at) {
        host.store("dq", row * host.heads * dim + at, sums[at] * query.weights[head]);
      }
    }
  });
  // Each key's terms are added in the order of the queries, however the keys are divided.
  const int64_t parts = worker_count();
  parallel_for(host.batch * parts, [&](int64_t task) {
    const int64_t batch = task / parts;
    const Range range = {static_cast<int>(host.kv_len * (task % parts) / parts),
                         static_cast<int>(host.kv_len * (task % parts + 1) / parts)};
    const int64_t first_key = batch * host.kv_len + range.start;
    KeyLanes lanes(host);
    std::vector<float> sums((range.end - range.start) * dim);
    for (int64_t row = batch * host.q_len; row < (batch + 1) * host.q_len; ++row) {
      const HostQuery query(host, row);
      walk_gates(host, row, range, query, lanes,
                 [&](int64_t key, const float* /*elements*/, int64_t head, float d_score) {
                   add_multiple(&sums[(key - first_key) * dim], &query.elements[head * dim], dim,
                                d_score * query.weights[head]);
                 });
    }
    for (int64_t at = 0; at < std::ssize(sums); ++at) host.store("dk", first_key * dim + at, sums[at]);
  });
}

}  // namespace cubind::attention::indexer
