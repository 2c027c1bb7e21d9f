// What the Plans of both GPU backends share: the structs of params.cuh, and the steps that precede the main kernels.
#pragma once

#include "cubind/ops/attention/sparse/function/planned.h"

namespace cubind::attention {

/// For an input whose own batch dimensions are `batch`.
template <class Struct, class Value>
void set_batch_strides(Fields<Struct>& fields, const Input<Value>& input, const Shape& batch) {
  Shape strides = batch_strides(batch, batch);
  strides.resize(kMaxBatchRank);
  for (int axis = 0; axis < kMaxBatchRank; ++axis) fields.set(input.batch_strides[axis], strides[axis]);
}

class Planner {
 public:
  Planner(const Planner&) = delete;
  Planner& operator=(const Planner&) = delete;
  virtual ~Planner() = default;

 protected:
  /// `dense_block` is the tokens in a block of keys, if there is no mask.
  Planner(const Call& call, Plan& plan, int dense_block = 128);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Plan& plan() const { return plan_; }
  [[nodiscard]] Argument params() const { return params_; }
  [[nodiscard]] Argument main_params(const std::optional<TensorMap>& staged = {}) const {
    return function_.with_params(params_, staged);
  }
  [[nodiscard]] const PlannedFunction& function() const { return function_; }
  [[nodiscard]] Expr batch() const { return product(problem_.batch); }
  [[nodiscard]] int block() const { return problem_.has_mask() ? problem_.block_size : dense_block_; }
  [[nodiscard]] Expr kv_blocks() const { return ceil_div(problem_.kv_len, block()); }
  /// The rows of each head in the row statistics and the sums of dq.
  [[nodiscard]] Expr padded_len() const { return round_up(problem_.q_len, block()); }
  /// The blocks of a row-wise kernel.
  [[nodiscard]] Expr row_tiles() const { return batch() * problem_.heads * (padded_len() / 64); }

  /// Launches the kernel that the header `file` of this folder declares.
  virtual void launch(std::string_view file, const std::string& kernel, const Expr& grid, int threads,
                      std::vector<Argument> args) = 0;

  const Buffer& add_vector_scratch(std::string name, Shape shape, DType dtype);
  /// Comes before every other launch.
  void find_spans();
  /// Gives the kernels' `RowStatistics`, still to be filled in.
  Argument add_statistics();
  Argument add_dq_sums(int tile_dim);
  void sum_d_sinks(const Argument& statistics);
  /// Builds the transposed index, and gives the kernels' `Columns`.
  Argument transpose_mask();

  /// Of an input or output. The buffer of a view is flat, and does not tell.
  [[nodiscard]] const Shape& shape_of(std::string_view name) const;
  /// Of an input or output that is laid out like q or k, in elements: by batch entry, head and token.
  [[nodiscard]] std::array<Expr, 3> row_strides(std::string_view name) const;

  [[nodiscard]] KernelOptions<Geometry> geometry() const;
  [[nodiscard]] KernelOptions<Features> features() const;
  /// For a kernel that is compiled at run time. Unless it `reads_options`, one compilation serves them all.
  [[nodiscard]] std::vector<Constants> constants(int tile_dim, bool reads_options = true) const;
  /// Of `heads` in each batch entry, how many advance together if `sharing` of them read the same `head_bytes`.
  [[nodiscard]] Expr heads_together(const Expr& heads, const Expr& sharing, const Expr& head_bytes) const;

 private:
  void set_sizes();
  void set_tensors();
  /// In spans.cpp, with find_spans.
  void set_segments();

  Plan& plan_;
  Problem problem_;
  int dense_block_;
  PlannedFunction function_;
  Fields<Params> params_;
};

/// True if the call has no queries. The Plan then has steps that set every gradient to zero, or max_logit to -inf.
bool fill_if_no_queries(const Call& call, Plan& plan);

}  // namespace cubind::attention
