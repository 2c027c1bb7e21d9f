// What the products' planners for Hopper share: the chain of launches, and the widening of MXFP8 operands.
#pragma once

#include "cubind/ops/matmul/shared/gemm/plan.h"
#include "cubind/ops/matmul/shared/gpu.h"
#include "cubind/ops/matmul/shared/sm90/params.cuh"

namespace cubind::mxfp8::sm90 {

inline constexpr int kMostStages = 8;

inline int knob(const Call& call, std::string_view name, int otherwise) {
  return static_cast<int>(call.knob(name, otherwise));
}
/// As many as fit, up to `wanted`, unless the knob says how many.
int stage_count(const Call& call, int wanted, int fixed_bytes, int stage_bytes);

inline bool has_no_terms(const Product& problem) {
  return (problem.batch * problem.m * problem.n == 0).surely() || problem.k.is(0);
}

/// TMA reads rows of a multiple of 16 bytes.
inline bool can_read_in_place(const Factor& factor, const Product& problem) {
  return !factor.colwise && (problem.k * item_bytes(factor.dtype) % 16 == 0).surely();
}

/// The matrices that TMA reads for one operand.
struct Source {
  const Buffer* buffer = nullptr;
  BatchedInput batch;
  Expr rows;
  Expr columns;
  Expr stride;  ///< In elements.
  std::optional<Pointer> states;

  [[nodiscard]] TensorMap map(int64_t box_rows) const {
    const int64_t item = item_bytes(buffer->dtype);
    return {.base = pointer_to(*buffer),
            .shape = {batch.matrices, rows, columns},
            .strides_bytes = {rows * stride * item, stride * item},
            .box = {1, box_rows, 128 / item},
            .swizzle_bytes = 128,
            .l2_promotion_bytes = 256};
  }
};

/// A product for the main loop, and what a kernel needs to restore its sums.
struct Widened {
  gemm::Problem problem;
  Fields<Widening> widening;
};

class Planner {
 public:
  Planner(const Product& problem, Plan& plan);

  /// `header` is a path under ops/matmul, and `kernel` a template there that takes the generated Config.
  void add(std::string_view header, std::string_view kernel, Constants config, Launch launch);
  /// Adds the launches that widen the operands to bf16 in scratch.
  Widened widened();
  void finish(Arch arch) { compile_and_launch(std::move(pending_), arch, plan_); }

  [[nodiscard]] Source as_given(const Factor& factor) const;
  /// Scratch for the factor as bf16.
  Source add_copy(const Factor& factor, const Expr& rows, const Expr& columns);
  [[nodiscard]] Fields<Operand> operand(const Factor& factor, const Source& source) const;
  [[nodiscard]] Fields<Operands> operands(const Source& a, const Source& b) const;

 private:
  [[nodiscard]] BatchedInput batch_of_copy(const Factor& factor) const;
  void widen_operands(Source& a, Source& b);
  void widen(const Factor& factor, const Source& source, bool is_first);

  const Product& problem_;
  Plan& plan_;
  std::vector<TunedLaunch> pending_;
};

}  // namespace cubind::mxfp8::sm90
