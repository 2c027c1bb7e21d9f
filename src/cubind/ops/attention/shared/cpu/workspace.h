// The fp32 copies that one task of a cpu backend works on, and the steps that all passes share.
#pragma once

#include "cubind/ops/attention/shared/cpu/rule.h"

namespace cubind::attention {

inline const TileMath& tile_math() { return supported_tile_math().front(); }

/// Up to kTile tokens as the rows of a matrix.
class RowTokens {
 public:
  explicit RowTokens(const HostProblem& host)
      : host_(host), data_(kTile * (std::max(host.dim, host.v_dim) + kCacheLineFloats)) {}

  Matrix load(Tokens source, Range range);
  Matrix gather(Tokens source, std::span<const int64_t> tokens);

 private:
  const HostProblem& host_;
  std::vector<float> data_;
};

/// Up to kTile tokens as the lanes of a tile with dim rows. It starts as zeros.
class LaneTokens {
 public:
  LaneTokens(const HostProblem& host, Range range, int64_t dim) : host_(host), range_(range), rows_(dim) {}
  LaneTokens(const HostProblem& host, Range range, Tokens source);

  [[nodiscard]] Range range() const { return range_; }
  [[nodiscard]] int64_t dim() const { return std::ssize(rows_); }
  [[nodiscard]] const Row* rows() const { return rows_.data(); }
  [[nodiscard]] Tile tile() { return {rows_.data(), dim(), range_.size()}; }

  /// Adds the tokens of `rows`, each with the weight that its row of `weights` has for the lane.
  void add(Matrix rows, Tile weights);
  /// Multiplies each token by its factor, and rounds it to the problem's type.
  void store(Tokens target, const Row& factors) const;
  void store(Tokens target, float factor) const;

 private:
  const HostProblem& host_;
  Range range_;
  std::vector<Row> rows_;
};

/// A value for each pair of a row's token and a lane's.
class PairTile {
 public:
  enum class Lanes : uint8_t { kQueries, kKeys };

  explicit PairTile(const HostProblem& host) : host_(host), rows_(kTile) {}

  Tile dot_products(Matrix rows, Range range, const LaneTokens& lanes);
  /// Scaled and capped, and -inf where the band or the segments hide the key.
  Tile logits(Matrix rows, Range range, const LaneTokens& lanes, Lanes side, const HostRule& rule);

 private:
  const HostProblem& host_;
  std::vector<Row> rows_;
};

/// The online softmax of the queries in the lanes, and their weighted sums of values.
class HostSoftmax {
 public:
  HostSoftmax(const HostProblem& host, Range queries);

  /// A sink is a first key whose value is 0.
  void add_sink(int lane, float sink);
  /// `drop` may change the weights once the denominator has counted them.
  void add(Tile logits, Matrix values, const std::function<void(Tile)>& drop = nullptr);
  void store(Tokens out) const;
  [[nodiscard]] float lse(int lane) const;

 private:
  Row maximum_{};
  Row denominator_{};
  LaneTokens numerator_;
};

}  // namespace cubind::attention
