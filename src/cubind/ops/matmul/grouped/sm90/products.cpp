#include "cubind/ops/matmul/grouped/sm90/products.h"

#include "cubind/base/text.h"
#include "cubind/formats/operands.h"
#include "cubind/ops/matmul/shared/gemm/plan.h"

namespace cubind::grouped {
namespace {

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
    if (product.a_scales && product.b_scales) {
      problem.a.scales = {.data = *product.a_scales, .line_stride = 1, .block_stride = product.n};
      problem.b.scales = {.data = *product.b_scales, .line_stride = 1, .block_stride = product.k};
    }
    return problem;
  }
  problem.grouping = gemm::Grouping::kRows;
  problem.clears_leftover = product.zero_leftover;
  problem.a.lines = product.m;
  problem.b.lines = product.n;
  problem.b.batch = gemm::one_for_each(product.groups);
  problem.b.colwise = product.kind == Product::Kind::kRowsTransposed;
  problem.k = product.k;
  if (product.a_scales && product.b_scales) {
    problem.a.scales = gemm::Scales::dense(*product.a_scales, problem.a.batch, product.m, product.k, false);
    problem.b.scales = gemm::Scales::dense(*product.b_scales, problem.b.batch, product.n, product.k, true);
  }
  return problem;
}

/// `last` is the kernel's own argument.
void add_fused(Steps& steps, const char* kernel, const gemm::Problem& problem, const gemm::Config& config,
               Argument last) {
  const gemm::Operand& gathered = problem.a;
  Fields<GatherParams> gather;
  gather.set(gather->data, gathered.data).set(gather->rows, steps.tokens());
  gather.set(gather->row_bytes, (gathered.colwise ? gathered.lines : problem.k) * item_bytes(gathered.data.dtype));
  steps.plan().require_aligned(steps.plan().buffer(gathered.data.buffer), 16);
  Launch launch = gemm::mainloop_launch(problem, config, steps.plan());
  launch.args.insert(launch.args.end(), {gather, std::move(last)});
  steps.add({"cubind/ops/matmul/grouped/sm90/fused.cuh",
             concat("cubind::grouped::", kernel, "<cubind::generated::Config>"),
             {config.constants},
             launch});
}

}  // namespace

void add_gate_product(Steps& steps, const Product& product, const TileJob& job, bool gathers) {
  gemm::Problem problem = loop_problem(product);
  problem.gated = job.source == Source::kGate;
  problem.a.gathered = gathers;
  if (gathers && product.a_scales) problem.a_rows = steps.tokens();
  gemm::Config config =
      gemm::choose_config(steps.call(), problem, steps.gpu(),
                          {.columns = {256, 128}, .smem_bytes = kEpilogueBytes, .stages_results = false});
  config.constants.set("type", mxfp8::packed_type(steps.dtype())).set("activation", job.activation);
  add_fused(steps, "gate_product", problem, config, steps.tile_fields(job));
}

void add_gathering_product(Steps& steps, const Product& product) {
  gemm::Problem problem = loop_problem(product);
  problem.a.gathered = true;
  if (product.a_scales) problem.a_rows = steps.tokens();
  gemm::Config config =
      gemm::choose_config(steps.call(), problem, steps.gpu(), {.can_defer = product.c.dtype != DType::kFloat32});
  config.constants.set("type", mxfp8::packed_type(product.c.dtype)).set("aligned", true);
  const Expr matrices = product.kind == Product::Kind::kOuter ? product.groups : 1;
  add_fused(steps, "gathering_product", problem, config,
            gemm::result_fields(product.c, matrices, problem.a.lines, problem.b.lines));
}

void add_tuned_product(const Product& product, const Call& call, const DeviceInfo& gpu, Plan& plan,
                       std::vector<TunedLaunch>& launches) {
  gemm::plan_product(call, loop_problem(product), product.c, gpu, plan, launches);
}

std::vector<Knob> product_knobs() { return gemm::knobs(); }

}  // namespace cubind::grouped
