// The steps of which the grouped ops' Plans are made, on either GPU backend.
#pragma once

#include "cubind/ops/matmul/grouped/problem.h"
#include "cubind/ops/matmul/grouped/products.h"

namespace cubind::grouped {

/// One operand of a product, in 16 bits or with scales.
struct Factor {
  Pointer data;
  std::optional<Pointer> scales;
};

/// The forms in which a kernel stores a sorted matrix, as in Forms.
struct Stored {
  std::optional<Pointer> wide;
  std::optional<Factor> rows;
  std::optional<Factor> columns;
  /// The columns of a tile take one scale if they can, which makes a product faster whose b they are.
  bool shares_scales = false;

  [[nodiscard]] Stored sharing_scales(bool shares = true) const { return {wide, rows, columns, shares}; }
  /// What a product that sums along its rows takes, and one that sums down its columns.
  [[nodiscard]] Factor along_rows() const { return rows ? *rows : Factor{wide.value()}; }
  [[nodiscard]] Factor down_columns() const { return columns ? *columns : Factor{wide.value()}; }
};

/// What TileParams has, while planning.
struct TileJob {
  Source source = Source::kRows;
  Activation activation = Activation::kNone;
  Expr width;
  std::optional<Pointer> x;
  std::optional<Pointer> x_rows;
  std::optional<Pointer> d;
  std::optional<Pointer> kept;
  std::optional<Pointer> dp_parts;
  Stored result;
  Stored weighted;
  std::optional<Expr> ungrouped_rows;  ///< Set for an x of so many rows that is not sorted, and stays so.
};

/// Collects launches on `m` rows in `groups`, and compiles them all in `finish`.
class Steps {
 public:
  Steps(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned, Expr m, Expr groups);

  /// The same name gives the same memory, so the spec must be the same too.
  Pointer scratch(const std::string& name, const Spec& spec);
  /// Of the input or output `name`, from its matrices for the entry of vmap `entry`.
  [[nodiscard]] Pointer operand(std::string_view name, int64_t entry = 0) const;
  [[nodiscard]] Factor weights(const std::string& name, int64_t entry = 0) const;
  /// Scratch for a sorted matrix, in the forms that products need of it.
  Stored stored(const std::string& name, const Expr& width, bool is_fp8, bool along_rows, bool down_columns);

  /// Either finds the groups for the steps that follow.
  void lay_out(const Pointer& group_sizes);
  /// It zeroes the rows of `hidden` whose pairs have no expert.
  void route(const Layer& layer, const std::optional<Pointer>& hidden);
  /// After `route`: the pair or the token of each row, and the row of each pair.
  [[nodiscard]] Pointer pairs() const { return pointer_to(plan_.buffer("pairs")); }
  [[nodiscard]] Pointer tokens() const { return pointer_to(plan_.buffer("tokens")); }
  [[nodiscard]] Pointer rows() const { return pointer_to(plan_.buffer("rows")); }

  void make_tiles(const TileJob& job);
  Fields<TileParams> tile_fields(const TileJob& job);
  [[nodiscard]] Product product(Product::Kind kind, const Factor& a, const Factor& b, const std::optional<Pointer>& c,
                                const Expr& n, const Expr& k) const;
  void multiply(const Product& product);
  /// Adds up each token's rows of `terms`, times the pairs' weights if `weighted`.
  void sum_pairs(const Layer& layer, const Pointer& terms, bool weighted, const Pointer& sums);
  void sum_dp(const Pointer& dp_parts, const Expr& parts);

  /// Its kernel must wait for the one before.
  void add(TunedLaunch step);
  void finish();

  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] const DeviceInfo& gpu() const { return gpu_; }
  [[nodiscard]] Plan& plan() { return plan_; }
  [[nodiscard]] DType dtype() const { return dtype_; }

 private:
  /// Whether rows of that width are whole vectors. If so, it requires the buffers to start on one.
  bool align(const Expr& width, std::initializer_list<std::optional<Pointer>> pointers);
  void add_portable(const std::string& kernel, Launch launch);

  const Call& call_;
  const DeviceInfo& gpu_;
  Plan& plan_;
  bool tuned_;
  Expr m_;
  Expr groups_;
  Expr blocks_;  ///< No fewer than the groups have.
  DType dtype_;
  std::vector<TunedLaunch> launches_;
};

/// `plan` adds the steps of an op, and is told whether they are for the tuned backend.
std::vector<GpuBackend> backends_of(void (*plan)(const Call&, const DeviceInfo&, Plan&, bool));

}  // namespace cubind::grouped
