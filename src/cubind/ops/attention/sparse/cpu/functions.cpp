#include "cubind/ops/attention/sparse/cpu/functions.h"

#include <cmath>
#include <numbers>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/shared/cpu/workspace.h"

namespace cubind::attention {
namespace {

static_assert(kTile <= ir::Interpreter::kLanes);

std::vector<ir::HostArray> arrays_of_entry(const HostProblem& host, const Functions& functions, int64_t entry) {
  return host_arrays(functions, [&](const std::string& name) { return host.find<std::byte>(name, entry); });
}

std::vector<ir::Id> slopes_of(const Functions& functions) {
  std::vector<ir::Id> roots = {functions.slope};
  for (const auto [load, slope] : functions.terms) roots.insert(roots.end(), {load, slope});
  return roots;
}

}  // namespace

// The tasks are dealt to a fixed number of copies of the gradients, and those of one copy run in order.
void for_each_share_with_sums(const HostProblem& host, const Functions& functions,
                              const std::function<void(const Share&, Sums)>& task) {
  constexpr int64_t kMaxCopies = 64;
  constexpr int64_t kElementsOfAllCopies = int64_t{1} << 25;
  const int64_t batch = std::max<int64_t>(value_of(host.problem.batch.back()), 1);
  const int64_t mapped = value_of(product(std::span(host.problem.batch).first(host.problem.call.mapped_rank)));
  std::vector<int64_t> sizes;
  std::vector<int64_t> starts = {0};
  for (const Functions::Array& array : functions.arrays) {
    sizes.push_back(array.has_gradient ? value_of(product(array.shape)) : 0);
    starts.push_back(starts.back() + mapped * sizes.back());
  }
  const int64_t total = starts.back();
  if (total == 0) {
    host.for_each_share(Held::kQueries, host.heads, host.q_len, [&](const Share& share) { task(share, {}); });
    return;
  }

  const std::vector<Share> shares = host.shares(Held::kQueries, host.heads, host.q_len);
  const int64_t copies = std::clamp<int64_t>(std::min(kElementsOfAllCopies / total, std::ssize(shares)), 1, kMaxCopies);
  std::vector<double> all(copies * total);
  parallel_for(copies, [&](int64_t copy) {
    std::vector<double*> sums(sizes.size());
    for (int64_t at = copy; at < std::ssize(shares); at += copies) {
      for (size_t array = 0; array < sums.size(); ++array) {
        sums[array] = all.data() + copy * total + starts[array] + shares[at].entry / batch * sizes[array];
      }
      task(shares[at], sums);
    }
  });
  for (int64_t at = total; at < copies * total; ++at) all[at % total] += all[at];
  for (size_t array = 0; array < sizes.size(); ++array) {
    if (sizes[array] == 0) continue;
    std::transform(all.begin() + starts[array], all.begin() + starts[array + 1],
                   host.find<float>("d_" + functions.arrays[array].name, 0),
                   [](double sum) { return static_cast<float>(sum); });
  }
}

TileFunctions::TileFunctions(const HostProblem& host, const Functions& functions, int64_t entry, int64_t head,
                             Range lanes, Side side)
    : functions_(functions),
      softcap_(host.softcap),
      values_(functions.program, std::array{functions.score, functions.visible, functions.kept},
              arrays_of_entry(host, functions, entry), side),
      slopes_(functions.program, slopes_of(functions), arrays_of_entry(host, functions, entry), side),
      scores_(functions.empty() ? 0 : kTile),
      factors_(functions.kept == ir::kNone ? 0 : kTile) {
  const auto batch = static_cast<int>(entry % value_of(host.problem.batch.back()));
  for (ir::Interpreter* each : {&values_, &slopes_}) {
    each->start(batch, static_cast<int>(head), static_cast<int>(lanes.begin), lanes.size());
  }
}

void TileFunctions::modify(Tile logits, Range rows) {
  if (functions_.empty()) return;
  for (int row = 0; row < rows.size(); ++row) {
    float* lanes = logits.rows[row].lanes;
    values_.run_row(static_cast<int>(rows.begin) + row, lanes);
    for (int lane = 0; lane < logits.width; ++lane) {
      const float score = lanes[lane];
      if (functions_.score != ir::kNone && score != -INFINITY) lanes[lane] = values_.real(functions_.score, lane);
      if (functions_.visible != ir::kNone && values_.bits(functions_.visible)[lane] == 0) lanes[lane] = -INFINITY;
      // As on a GPU, which takes logits to base 2.
      if (lanes[lane] * std::numbers::log2e_v<float> == -INFINITY) lanes[lane] = -INFINITY;
      scores_[row].lanes[lane] = lanes[lane] == -INFINITY ? -INFINITY : score;
      if (functions_.kept == ir::kNone) continue;
      factors_[row].lanes[lane] = values_.bits(functions_.kept)[lane] == 0 ? 0 : functions_.kept_scale;
    }
  }
}

void TileFunctions::drop(Tile values) const {
  for (int64_t row = 0; !factors_.empty() && row < values.height; ++row) {
    for (int lane = 0; lane < values.width; ++lane) values.rows[row].lanes[lane] *= factors_[row].lanes[lane];
  }
}

void TileFunctions::to_gradients(Tile logits, Tile gradients, Range rows, QueryTerms terms, Sums sums) {
  modify(logits, rows);
  drop(gradients);
  const bool has_score = functions_.score != ir::kNone;
  tile_math().to_gradients(logits, gradients.rows, terms, has_score ? 0 : softcap_);
  if (has_score) pull_back(gradients, rows, sums);
}

void TileFunctions::pull_back(Tile gradients, Range rows, Sums sums) {
  for (int row = 0; row < rows.size(); ++row) {
    const float* scores = scores_[row].lanes;
    slopes_.run_row(static_cast<int>(rows.begin) + row, scores);
    for (int lane = 0; lane < gradients.width; ++lane) {
      if (scores[lane] == -INFINITY) continue;
      float& gradient = gradients.rows[row].lanes[lane];
      for (const auto [load, slope] : std::span(functions_.terms).first(sums.empty() ? 0 : functions_.terms.size())) {
        sums[functions_.program[load].array][slopes_.offset(load, lane)] += gradient * slopes_.real(slope, lane);
      }
      const float saturation = softcap_ == 0 ? 0 : scores[lane] / softcap_;
      gradient *= slopes_.real(functions_.slope, lane) * (1 - saturation * saturation);
    }
  }
}

}  // namespace cubind::attention
