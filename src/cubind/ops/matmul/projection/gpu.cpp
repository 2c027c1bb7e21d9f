// The Plans of the projection's tuned and portable backends.
#include "cubind/ops/matmul/projection/backends.h"
#include "cubind/ops/matmul/shared/sm90/planner.h"

namespace cubind::mxfp8 {
namespace {

Fields<HeadParams> head_fields(const Projection& problem, const Plan& plan) {
  Fields<HeadParams> to;
  to.set(to->cos.data, plan.buffer("cos")).set(to->cos.batch, batch_fields(problem.cos));
  to.set(to->sin.data, plan.buffer("sin")).set(to->sin.batch, batch_fields(problem.sin));
  to.set(to->row_data, plan.buffer(kRows.data)).set(to->row_scales, plan.buffer(kRows.scales));
  return to.set(to->column_data, plan.buffer(kColumns.data)).set(to->column_scales, plan.buffer(kColumns.scales));
}

void plan_portable_projection(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Projection problem = projection_problem(call);
  plan.require_aligned(plan.buffer(kRows.data), kBlock);
  Fields<ProjectionParams> to;
  to.set(to->head, head_fields(problem, plan)).set(to->table_type, packed_type(problem.table_dtype));
  const auto form_of = [](const Factor& factor) { return factor.scales ? "mxfp8" : "bf16"; };
  const std::string kernel = concat("project_", form_of(problem.product.a), "_", form_of(problem.product.b));
  launch_portable(portable_binary("matmul/projection", kernel, gpu.arch), problem.product, to, plan);
}

void plan_tuned_projection(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Projection projection = projection_problem(call);
  const Product& problem = projection.product;
  const auto is_readable = [&](const Factor& factor) {
    return factor.scales || sm90::can_read_in_place(factor, problem);
  };
  if (sm90::has_no_terms(problem) || !is_readable(problem.a) || !is_readable(problem.b)) {
    plan_portable_projection(call, gpu, plan);
    return;
  }
  for (const char* name : {"cos", "sin", kRows.data, kColumns.data, kColumns.scales}) {
    plan.require_aligned(plan.buffer(name), 16);
  }
  sm90::Planner planner(problem, plan);
  const auto [widened, widening] = planner.widened();
  gemm::Config config = gemm::choose_config(call, widened, gpu,
                                            {.columns = {kHeadFeatures},
                                             .smem_bytes = gemm::kTileRows * kHeadFeatures * 2 + sm90::kBarrierBytes,
                                             .stages_results = false,
                                             .whole_tiles = true});
  Launch launch = gemm::mainloop_launch(widened, config, plan);
  launch.block = {gemm::kBlockThreads + 128};
  launch.args.insert(launch.args.end(), {widening, head_fields(projection, plan)});
  planner.add("projection/sm90.cuh", "project", config.constants.set("table_type", packed_type(projection.table_dtype)),
              launch);
  planner.finish(gpu.arch);
}

}  // namespace

std::vector<GpuBackend> projection_backends() {
  return product_backends(plan_tuned_projection, plan_portable_projection);
}

std::vector<Knob> projection_knobs() { return gemm::pipeline_knobs(); }

}  // namespace cubind::mxfp8
