#include "cubind/ops/matmul/grouped/sm90/products.h"

namespace cubind::grouped {

gemm::Problem loop_problem(const Product& product) {
  gemm::Problem problem{.a = {.data = product.a},
                        .b = {.data = product.b},
                        .entries = product.groups,
                        .starts = product.starts,
                        .block_starts = product.block_starts};
  if (product.kind == Product::Kind::kOuter) {
    problem.grouping = gemm::Grouping::kTerms;
    problem.a.lines = product.n;
    problem.b.lines = product.k;
    problem.a.colwise = problem.b.colwise = !product.a_scales;
    problem.k = product.a_scales ? product.blocks * gemm::kBlockTerms : product.m;
    if (product.a_scales) problem.a.scales = {.data = *product.a_scales, .line_stride = 1, .block_stride = product.n};
    if (product.b_scales) problem.b.scales = {.data = *product.b_scales, .line_stride = 1, .block_stride = product.k};
    return problem;
  }
  problem.grouping = gemm::Grouping::kRows;
  problem.clears_leftover = product.zero_leftover;
  problem.a.lines = product.m;
  problem.b.lines = product.n;
  problem.b.batch = gemm::one_for_each(product.groups);
  problem.b.colwise = product.kind == Product::Kind::kRowsTransposed;
  problem.k = product.k;
  if (product.a_scales) problem.a.scales = gemm::Scales::dense(*product.a_scales, problem.a.batch, product.m, product.k, false);
  if (product.b_scales) problem.b.scales = gemm::Scales::dense(*product.b_scales, problem.b.batch, product.n, product.k, true);
  return problem;
}

void add_tuned_product(const Product& product, const Call& call, const DeviceInfo& gpu, Plan& plan,
                       std::vector<TunedLaunch>& launches) {
  gemm::plan_product(call, loop_problem(product), product.c, gpu, plan, launches);
}

std::vector<Knob> product_knobs() { return gemm::knobs(); }

}  // namespace cubind::grouped
