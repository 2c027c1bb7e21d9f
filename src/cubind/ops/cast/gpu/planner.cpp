// The Plans of the tuned and portable backends.
#include "cubind/base/parallel.h"
#include "cubind/base/text.h"
#include "cubind/dispatch/smaller_clusters.h"
#include "cubind/ops/cast/gpu/grid.h"

namespace cubind::mxfp8 {
namespace {

/// Gives a kernel of reductions.cuh by its name.
using Reductions = std::function<Binary(const std::string&)>;

std::string_view kernel_name(Cast cast) { return cast == Cast::kDequantize ? "dequantize" : "quantize"; }

KernelOptions<Options> kernel_options(const Options& options) {
  return KernelOptions<Options>("Options")
      .set<&Options::rowwise>(options.rowwise)
      .set<&Options::colwise>(options.colwise)
      .set<&Options::block_2d>(options.block_2d)
      .set<&Options::format>(options.format)
      .set<&Options::rounding>(options.rounding)
      .set<&Options::swizzled>(options.swizzled)
      .set<&Options::grouped>(options.grouped);
}

KernelOptions<Blockwise> kernel_blockwise(const Problem& problem) {
  const Blockwise blockwise = problem.blockwise.value_or(Blockwise{});
  return KernelOptions<Blockwise>("Blockwise")
      .set<&Blockwise::rounding>(blockwise.rounding)
      .set<&Blockwise::shows_infinity>(blockwise.shows_infinity)
      .set<&Blockwise::pads>(blockwise.pads)
      .set<&Blockwise::shares_scales>(blockwise.shares_scales)
      .set<&Blockwise::block_major>(blockwise.block_major);
}

KernelOptions<Form> kernel_form(const Form& form) {
  return KernelOptions<Form>("Form")
      .set<&Form::activation>(form.activation)
      .set<&Form::norm>(form.norm)
      .set<&Form::gated>(form.gated)
      .set<&Form::backward>(form.backward)
      .set<&Form::dbias>(form.dbias)
      .set<&Form::beta>(form.beta);
}

/// The scratch in which a cast leaves its scales for `turn_scales`.
std::string unturned(const Side& side) { return concat("block_major_", side.scales); }

Fields<Quantized> quantized(const Plan& plan, const Problem& problem, const Side& side) {
  const ScaleShape scales = problem.has(side) ? problem.scales(side) : ScaleShape{};
  Fields<Quantized> to;
  to.set(to->data, plan.find(problem.stays_wide() ? "y" : side.data));
  const Buffer* scratch = plan.find(unturned(side));
  to.set(to->scales, scratch != nullptr ? scratch : plan.find(side.scales));
  return to.set(to->grid.lines, scales.lines).set(to->grid.blocks, scales.blocks);
}

Fields<Groups> groups_of(const Plan& plan, const Problem& problem) {
  const Buffer* sizes = plan.find("group_sizes");
  Fields<Groups> to;
  to.set(to->sizes, sizes).set(to->strips, plan.find("strips")).set(to->count, problem.groups);
  return to.set(to->are_int64, sizes != nullptr && sizes->dtype == DType::kInt64);
}

packed::Type type_of(const Buffer* buffer) { return packed_type(buffer != nullptr ? buffer->dtype : DType::kFloat32); }

Fields<WideArray> wide_array(const Buffer* buffer) {
  Fields<WideArray> to;
  return to.set(to->data, buffer).set(to->type, type_of(buffer));
}

Fields<QuantizeParams> quantize_params(const Plan& plan, const Problem& problem, const Grid& grid, std::string_view x) {
  Fields<QuantizeParams> to;
  to.set(to->x, plan.find(x)).set(to->matrices, grid.matrices(problem)).set(to->groups, groups_of(plan, problem));
  to.set(to->rows, quantized(plan, problem, kRows)).set(to->columns, quantized(plan, problem, kColumns));
  return to.set(to->prefetch_rows, grid.prefetch_rows);
}

/// A QuantizeParams that reads the buffer `x`, or a DequantizeParams.
Argument cast_params(Cast cast, const Plan& plan, const Problem& problem, const Grid& grid, std::string_view x) {
  if (cast != Cast::kDequantize) return quantize_params(plan, problem, grid, x);
  Fields<DequantizeParams> to;
  to.set(to->from, quantized(plan, problem, problem.dequantized_side())).set(to->y, plan.buffer("y"));
  return to.set(to->matrices, grid.matrices(problem)).set(to->groups, groups_of(plan, problem));
}

/// Adds the scratch for the sums of each strip of tiles, if there is a bias gradient.
Fields<FusedParams> fused_params(Plan& plan, const Problem& problem, const Grid& grid) {
  if (problem.form.dbias) plan.add_scratch("column_sums", {{problem.batch, grid.down, problem.n}, DType::kFloat32});
  Fields<FusedParams> to;
  to.set(to->cast, quantize_params(plan, problem, grid, "x")).set(to->g, plan.find("g"));
  to.set(to->column_sums, plan.find("column_sums")).set(to->norm.epsilon, problem.epsilon);
  to.set(to->norm.gamma, wide_array(plan.find("gamma"))).set(to->norm.beta, wide_array(plan.find("beta")));
  to.set(to->norm.matrices_per_gamma, divisor_fields(problem.batch / max(problem.gammas, 1)));
  return to.set(to->norm.mean, plan.find("mean")).set(to->norm.rstd, plan.find("rstd"));
}

void launch_reduction(Plan& plan, const Binary& binary, const Expr& blocks, Argument params) {
  plan.launch({.kernel = binary.kernel(), .grid = {blocks}, .block = {kReductionThreads}, .args = {std::move(params)}});
}

/// Into the outputs, or else into scratch of the same names.
void find_row_stats(Plan& plan, const Problem& problem, const Reductions& reductions) {
  const Expr rows = problem.batch * problem.m;
  if (plan.find("rstd") == nullptr) {
    if (problem.form.norm == Normalization::kLayer) plan.add_scratch("mean", {{rows}, DType::kFloat32});
    plan.add_scratch("rstd", {{rows}, DType::kFloat32});
  }
  Fields<StatsParams> to;
  to.set(to->x, wide_array(plan.find("x"))).set(to->mean, plan.find("mean")).set(to->rstd, plan.buffer("rstd"));
  to.set(to->rows, rows).set(to->n, problem.n).set(to->epsilon, problem.epsilon);
  launch_reduction(plan, reductions("row_stats"), ceil_div(rows, kReductionThreads / 32), to);
}

void sum_dbias(Plan& plan, const Problem& problem, const Grid& grid, const Reductions& reductions) {
  Fields<DbiasParams> to;
  to.set(to->column_sums, plan.buffer("column_sums")).set(to->dbias, plan.buffer("dbias"));
  to.set(to->groups, groups_of(plan, problem)).set(to->m, problem.m).set(to->n, problem.n).set(to->strips, grid.down);
  launch_reduction(plan, reductions("sum_dbias"), problem.batch * max(problem.groups, 1) * ceil_div(problem.n, 32), to);
}

Binary tuned_reduction(const DeviceInfo& gpu, const std::string& name) {
  return tuned_binary("cubind/ops/cast/gpu/reductions.cuh", "cubind::mxfp8::" + name, gpu.arch);
}

/// Into the scratch "strips", if there are too many groups for each warp to scan.
void list_strips(Plan& plan, const Problem& problem, const Grid& grid, const DeviceInfo& gpu) {
  if (!has_many_groups(problem)) return;
  Fields<StripsParams> to;
  to.set(to->groups, groups_of(plan, problem)).set(to->m, problem.m).set(to->strips, grid.down);
  to.set(to->list, plan.add_scratch("strips", {{problem.batch, grid.down}, DType::kInt64}));
  launch_reduction(plan, tuned_reduction(gpu, "list_strips"), problem.batch, to);
}

void turn_scales(Plan& plan, const Problem& problem, const DeviceInfo& gpu) {
  const auto squares = [&](const Side& side) {
    const auto [lines, blocks] = problem.scales(side);
    return problem.has(side) ? problem.batch * ceil_div(lines, kTurnedSide) * ceil_div(blocks, kTurnedSide) : 0;
  };
  const auto fields = [&](const Side& side) {
    Fields<TurnedScales> to;
    to.set(to->from, plan.find(unturned(side))).set(to->to, plan.find(side.scales));
    return to.set(to->grid.lines, problem.scales(side).lines).set(to->grid.blocks, problem.scales(side).blocks);
  };
  Fields<TurnParams> to;
  to.set(to->rows, fields(kRows)).set(to->columns, fields(kColumns)).set(to->row_squares, squares(kRows));
  const Binary binary =
      tuned_binary("cubind/ops/cast/gpu/blockwise/turn_scales.cuh", "cubind::mxfp8::turn_scales", gpu.arch);
  plan.launch({.kernel = binary.kernel(),
               .grid = {squares(kRows) + squares(kColumns)},
               .block = {kTurningThreads},
               .programmatic = gpu.arch.sm >= 90,
               .args = {to}});
}

void require_vectors(Plan& plan, const Problem& problem, const Tiling& tiling) {
  for (const char* name : {"x", "g", "y", "data", kRows.data, kColumns.data}) {
    const Buffer* buffer = plan.find(name);
    if (!tiling.aligned || buffer == nullptr) continue;
    plan.require_aligned(*buffer, vector_length(problem) * item_bytes(buffer->dtype));
  }
  if (tiling.transposed_aligned) plan.require_aligned(plan.buffer(kColumns.data), 16);
  for (const char* name : {kRows.scales, kColumns.scales}) {
    if (const Buffer* buffer = plan.find(name); tiling.width > 0 && buffer != nullptr) plan.require_aligned(*buffer, 4);
  }
}

Binary tuned_cast(Cast cast, const CastTiling& chosen, const Problem& problem, const DeviceInfo& gpu,
                  const Plan& plan) {
  const Tiling& tiling = chosen.tiling;
  Constants tiles("Tiling");
  tiles.set("lanes_across", tiling.lanes_across).set("thread_rows", tiling.thread_rows);
  tiles.set("warps_across", tiling.warps_across).set("warps_down", tiling.warps_down).set("tiles", tiling.tiles);
  tiles.set("aligned", tiling.aligned).set("width", tiling.width).set("full", tiling.full).set("staged", tiling.staged);
  tiles.set("load_hint", tiling.load_hint).set("store_hint", tiling.store_hint).set("prefetches", tiling.prefetches);
  tiles.set("square", tiling.square).set("transposed_aligned", tiling.transposed_aligned);
  Constants config("Config");
  config.set("blockwise", problem.blockwise.has_value());
  config.set("wide", packed_type(problem.wide));
  config.set("gamma", type_of(plan.find("gamma"))).set("beta", type_of(plan.find("beta")));
  config.set("halves", chosen.halves).set("cluster", chosen.cluster).set("resident_blocks", chosen.resident_blocks);
  const bool is_fused = problem.has_prologue();
  std::string_view fused_kernel = problem.is_norm() ? "quantize_norm" : "quantize_activation";
  if (problem.stays_wide()) fused_kernel = "activation_gradient";
  return tuned_binary(concat("cubind/ops/cast/gpu/", is_fused ? "fused" : "tuned", ".cuh"),
                      concat("cubind::mxfp8::", is_fused ? fused_kernel : kernel_name(cast), "<>"), gpu.arch,
                      {config, tiles, kernel_options(problem.options).constants(),
                       kernel_blockwise(problem).constants(), kernel_form(problem.form).constants()});
}

void launch_tuned(Cast cast, const CastTiling& chosen, const Problem& problem, const DeviceInfo& gpu, Plan& plan) {
  require_vectors(plan, problem, chosen.tiling);
  const Binary binary = tuned_cast(cast, chosen, problem, gpu, plan);
  const Reductions reductions = std::bind_front(tuned_reduction, gpu);
  Grid grid(cast, problem, chosen.tiling, chosen.halves);
  if (chosen.cluster > 0) grid.across = chosen.cluster;
  grid.prefetch_rows = chosen.prefetch_rows;
  list_strips(plan, problem, grid, gpu);
  const bool turns = problem.blockwise && problem.blockwise->block_major;
  for (const Side& side : {kRows, kColumns}) {
    if (turns && problem.has(side)) plan.add_scratch(unturned(side), problem.scales_spec(side));
  }
  if (problem.is_norm() && chosen.cluster == 0) find_row_stats(plan, problem, reductions);
  const Argument params = problem.has_prologue() ? Argument(fused_params(plan, problem, grid))
                                                 : cast_params(cast, plan, problem, grid, problem.source());
  Launch launch = grid.launch(problem, binary, {params});
  launch.smem_bytes = chosen.smem_bytes;
  launch.cluster = {std::max(chosen.cluster, 1)};
  plan.launch(launch);
  if (turns) turn_scales(plan, problem, gpu);
  if (problem.form.dbias) sum_dbias(plan, problem, grid, reductions);
}

void plan_tuned(Cast cast, const Call& call, const DeviceInfo& gpu, Plan& plan) {
  Problem problem = problem_of(cast, call);
  if (problem.blockwise) problem.blockwise->block_major = turns_scales(call, problem);
  std::vector<CastTiling> tilings = {cast_tiling(cast, call, problem, gpu)};
  for (const int size : kSmallerClusters) {
    if (tilings.back().cluster > size) tilings.push_back(cast_tiling(cast, call, problem, gpu, size));
  }
  std::vector<Plan> alternatives(tilings.size() - 1, plan);
  parallel_for(std::ssize(tilings), [&](int64_t at) {
    launch_tuned(cast, tilings[at], problem, gpu, at == 0 ? plan : alternatives[at - 1]);
  });
  for (Plan& alternative : alternatives) plan.add_alternative(std::move(alternative));
}

/// Writes the values that are to be quantized into the scratch "values".
void plan_portable_prologue(Cast cast, const Problem& problem, const DeviceInfo& gpu, Plan& plan) {
  const Reductions kernels = [&](const std::string& name) { return portable_binary("cast/gpu", name, gpu.arch); };
  const Form& form = problem.form;
  if (problem.is_norm()) find_row_stats(plan, problem, kernels);
  const Spec spec = {problem.shape, problem.is_norm() ? DType::kFloat32 : problem.wide};
  const Buffer& values = problem.stays_wide() ? plan.buffer("y") : plan.add_scratch("values", spec);
  Problem tiled = problem;
  tiled.wide = DType::kFloat32;  // Its tiles have a column for each thread, and 32 rows.
  tiled.blockwise.reset();
  const Grid grid(cast, tiled, kPortableTiling);
  plan.launch(grid.launch(problem, kernels(concat("prologue_", problem.wide)),
                          {fused_params(plan, tiled, grid), kernel_form(form).fields(), values}));
  if (form.dbias) sum_dbias(plan, tiled, grid, kernels);
}

void plan_portable(Cast cast, const Call& call, const DeviceInfo& gpu, Plan& plan) {
  Problem problem = problem_of(cast, call);
  const char* x = problem.source();
  if (problem.has_prologue()) {
    plan_portable_prologue(cast, problem, gpu, plan);
    if (problem.stays_wide()) return;
    x = "values";
    problem.wide = plan.buffer(x).dtype;
  }
  const Binary binary = portable_binary(problem.blockwise ? "cast/gpu/blockwise" : "cast/gpu",
                                        concat(kernel_name(cast), "_", problem.wide), gpu.arch);
  const bool is_square = problem.blockwise && cast != Cast::kDequantize;
  const Tiling square =
      problem.wide == DType::kFloat32 ? kPortableSquare<packed::Type::kFp32> : kPortableSquare<packed::Type::kBf16>;
  const Grid grid(cast, problem, is_square ? square : kPortableTiling);
  std::vector<Argument> args = {cast_params(cast, plan, problem, grid, x), kernel_options(problem.options).fields()};
  if (is_square) args.emplace_back(kernel_blockwise(problem).fields());
  plan.launch(grid.launch(problem, binary, std::move(args)));
}

auto needs_sm(int lowest) {
  return [lowest](const Call& /*call*/, const DeviceInfo& gpu) { return why_too_old(gpu, lowest); };
}

}  // namespace

std::vector<GpuBackend> gpu_backends(Cast cast) {
  return {{.name = "tuned", .why_not = needs_sm(89), .plan = std::bind_front(plan_tuned, cast)},
          {.name = "portable", .why_not = needs_sm(80), .plan = std::bind_front(plan_portable, cast)}};
}

}  // namespace cubind::mxfp8
