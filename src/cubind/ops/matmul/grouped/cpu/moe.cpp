// The CPU backends of moe and moe.backward. A task serves one expert.
#include <algorithm>
#include <cmath>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/matmul/grouped/cpu/matrix.h"
#include "cubind/ops/matmul/grouped/gate.cuh"
#include "cubind/ops/matmul/grouped/problem.h"

namespace cubind::grouped {
namespace {

class HostLayer {
 public:
  HostLayer(const Call& call, const HostTensors& tensors)
      : call_(call),
        tensors_(tensors),
        layer_(layer_of(call)),
        d_(value_of(layer_.d)),
        h_(value_of(layer_.h)),
        top_k_(value_of(layer_.top_k)),
        groups_(value_of(layer_.groups)),
        weights_(value_of(layer_.pairs())),
        is_routed_(weights_.size()),
        terms_(weights_.size() * d_) {
    const auto pairs = std::ssize(weights_);
    const int64_t count = std::ssize(groups_) / value_of(layer_.entries);
    for (int64_t pair = 0; pair < pairs; ++pair) {
      const int64_t expert = host_integer(call, tensors, "experts", pair);
      if (expert < 0 || expert >= count) continue;
      Group& group = groups_[pair / (pairs / value_of(layer_.entries)) * count + expert];
      group.pairs.push_back(pair);
      group.tokens.push_back(pair / top_k_);
      is_routed_[pair] = true;
    }
    HostRows{tensors.get("weights"), call.input("weights").dtype, pairs}.read(0, weights_.data());
  }

  void forward() {
    const HostRows kept{tensors_.get("hidden"), layer_.dtype, 2 * h_};
    if (kept.data != nullptr) kept.clear(0, std::ssize(weights_));
    parallel_for(std::ssize(groups_), [&](int64_t number) {
      const Group& group = groups_[number];
      if (group.pairs.empty()) return;
      HostMatrix hidden = times_weights(gathered("x", group), "w_in", number, false);
      if (kept.data != nullptr) hidden.scatter(kept, group.pairs);
      HostMatrix a(std::ssize(group.pairs), h_);
      for (int64_t row = 0; row < std::ssize(group.pairs); ++row) {
        const float* u = hidden.row(row);
        for (int64_t at = 0; at < h_; ++at) a.row(row)[at] = gate(layer_.activation, u[at], u[h_ + at]);
      }
      a.round_to(layer_.dtype);
      times_weights(a, "w_out", number, false).scatter(terms(), group.pairs);
    });
    sum_pairs("y", true);
  }

  void backward() {
    std::vector<float> dp(weights_.size());
    parallel_for(std::ssize(groups_), [&](int64_t number) { backward_of(number, dp); });
    HostRows{tensors_.get("d_weights"), call_.input("weights").dtype, std::ssize(dp)}.write(0, dp.data());
    sum_pairs("d_x", false);
  }

 private:
  struct Group {
    std::vector<int64_t> pairs;
    std::vector<int64_t> tokens;
  };

  void backward_of(int64_t number, std::vector<float>& dp) {
    const Group& group = groups_[number];
    const HostMatrix g = gathered("d_y", group);
    HostMatrix hidden = HostMatrix::gather(host_rows(call_, tensors_, "hidden"), group.pairs);
    HostMatrix d = times_weights(g, "w_out", number, !layer_.is_fp8);
    for (int64_t row = 0; row < std::ssize(group.pairs); ++row) {
      const int64_t pair = group.pairs[row];
      float* u = hidden.row(row);
      for (int64_t at = 0; at < h_; ++at) {
        const GateGradient parts = gate_gradient(layer_.activation, u[at], u[h_ + at], d.row(row)[at], weights_[pair]);
        u[at] = parts.du;
        u[h_ + at] = parts.dw;
        d.row(row)[at] = parts.weighted;
        dp[pair] += parts.dp;
      }
    }
    // They now hold dH and p * A.
    hidden.round_to(layer_.dtype);
    d.round_to(layer_.dtype);
    store_outer("d_w_out", number, g, d, d_, h_);
    store_outer("d_w_in", number, hidden, gathered("x", group), 2 * h_, d_);
    times_weights(hidden, "w_in", number, !layer_.is_fp8).scatter(terms(), group.pairs);
  }

  [[nodiscard]] HostMatrix gathered(const char* name, const Group& group) const {
    return HostMatrix::gather(host_rows(call_, tensors_, name), group.tokens);
  }

  [[nodiscard]] HostMatrix times_weights(const HostMatrix& a, const char* name, int64_t group, bool transposed) const {
    HostMatrix w = HostMatrix::weights(call_, tensors_, name, group);
    if (transposed) w = w.transposed();
    HostMatrix c = a.quantized(layer_.is_fp8).times(w);
    c.round_to(layer_.dtype);
    return c;
  }

  void store_outer(const char* name, int64_t group, const HostMatrix& a, const HostMatrix& b, int64_t n,
                   int64_t k) const {
    if (call_.choice(name) == 0) return;
    a.transposed()
        .quantized(layer_.is_fp8)
        .times(b.transposed().quantized(layer_.is_fp8, true))
        .scatter({tensors_.get(name), parse_dtype(call_.text(name)), k}, run_of_rows(group * n, n));
  }

  HostRows terms() { return {terms_.data(), layer_.dtype, d_}; }

  void sum_pairs(const char* name, bool weighted) {
    const HostRows sums{tensors_.get(name), layer_.dtype, d_};
    parallel_for(value_of(layer_.tokens), [&](int64_t token) {
      std::vector<float> sum(d_);
      std::vector<float> term(d_);
      for (int64_t pair = token * top_k_; pair < (token + 1) * top_k_; ++pair) {
        if (!is_routed_[pair]) continue;
        terms().read(pair, term.data());
        const float weight = weighted ? weights_[pair] : 1.0F;
        for (int64_t at = 0; at < d_; ++at) sum[at] += weight * term[at];
      }
      sums.write(token, sum.data());
    });
  }

  const Call& call_;
  const HostTensors& tensors_;
  Layer layer_;
  int64_t d_;
  int64_t h_;
  int64_t top_k_;
  std::vector<Group> groups_;
  std::vector<float> weights_;
  std::vector<bool> is_routed_;
  std::vector<uint16_t> terms_;  ///< [pairs, d]
};

}  // namespace

void moe_on_cpu(const Call& call, const HostTensors& tensors) { HostLayer(call, tensors).forward(); }
void moe_backward_on_cpu(const Call& call, const HostTensors& tensors) { HostLayer(call, tensors).backward(); }

}  // namespace cubind::grouped
