// The Plans of the tuned and portable backends, which differ in their kernel alone.
#include "cubind/base/text.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/ops/mxfp8/backends.h"

namespace cubind::mxfp8 {
namespace {

std::string_view kernel_name(Cast cast) { return cast == Cast::kQuantize ? "quantize" : "dequantize"; }

Problem problem_of(Cast cast, const Call& call) {
  return cast == Cast::kQuantize ? quantize_problem(call) : dequantize_problem(call);
}

std::vector<bool> fields_of(const Options& options) {
  return {options.rowwise, options.colwise, options.block_2d, options.e5m2, options.floor, options.swizzled};
}

Struct divisor(const Expr& value) { return {{i64((int64_t{1} << 62) / max(value, 1) + 1), i32(value)}}; }

Struct quantized(const Plan& plan, const Problem& problem, const Side& side) {
  if (!problem.has(side)) return {{nullptr, nullptr, i64(0), i64(0)}};
  return {{plan.buffer(side.data), plan.buffer(side.scales), i64(problem.lines(side)), i64(problem.blocks(side))}};
}

/// Its argument is a QuantizeParams or a DequantizeParams.
Launch launch_of(Cast cast, const Problem& problem, const Tiling& tiling, const Binary& binary, const Plan& plan) {
  // Quantizing also writes the padding of the scales.
  const auto extent = [&](const Expr& size) { return cast == Cast::kQuantize ? problem.covered(size) : size; };
  const Expr across = ceil_div(extent(problem.n), tile_columns(tiling, problem));
  const Expr down = ceil_div(extent(problem.m), tile_rows(tiling));
  const Struct matrices{{i64(problem.m), i64(problem.n), i64(product(problem.shape)), divisor(across), divisor(down)}};
  const Struct params =
      cast == Cast::kQuantize
          ? Struct{{plan.buffer("x"), quantized(plan, problem, kRows), quantized(plan, problem, kColumns), matrices}}
          : Struct{{quantized(plan, problem, problem.dequantized_side()), plan.buffer("y"), matrices}};
  return {
      .kernel = binary.kernel(), .grid = {problem.batch * down * across}, .block = {threads(tiling)}, .args = {params}};
}

void plan_tuned(Cast cast, const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem = problem_of(cast, call);
  const Tiling tiling = tuned_tiling(cast, call, problem);
  for (const Buffer& buffer : plan.buffers()) {
    if (!tiling.aligned || buffer.dtype == DType::kFloat8E8m0) continue;
    plan.require_aligned(buffer, vector_length(problem) * item_bytes(buffer.dtype));
  }
  const std::vector<int> fields = {tiling.lanes_across, tiling.thread_rows,     tiling.warps_across,
                                   tiling.warps_down,   tiling.aligned ? 1 : 0, tiling.staged ? 1 : 0,
                                   tiling.load_hint,    tiling.store_hint};
  const char* half = problem.wide == DType::kBfloat16 ? "kBf16" : "kFp16";
  const Binary binary =
      tuned_binary("cubind/ops/mxfp8/tuned.cuh", concat("cubind::mxfp8::", kernel_name(cast), "<>"), gpu.arch,
                   {{"CUBIND_WIDE", problem.wide == DType::kFloat32 ? "kFp32" : half},
                    {"CUBIND_TILING", join(fields, ",")},
                    {"CUBIND_OPTIONS", join(fields_of(problem.options), ",")}});
  plan.launch(launch_of(cast, problem, tiling, binary, plan));
}

void plan_portable(Cast cast, const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem = problem_of(cast, call);
  const Binary binary = portable_binary("mxfp8", concat(kernel_name(cast), "_", problem.wide), gpu.arch);
  Launch launch = launch_of(cast, problem, kPortableTiling, binary, plan);
  Struct options;
  for (const bool field : fields_of(problem.options)) options.fields.emplace_back(Scalar{DType::kUint8, Expr(field)});
  launch.args.emplace_back(options);
  plan.launch(launch);
}

auto needs_sm(int lowest) {
  return [lowest](const Call& /*call*/, const DeviceInfo& gpu) -> std::optional<std::string> {
    if (gpu.arch.sm < lowest) return concat("needs sm_", lowest, " or later, found sm_", gpu.arch.sm);
    return std::nullopt;
  };
}

}  // namespace

std::vector<GpuBackend> gpu_backends(Cast cast) {
  return {{.name = "tuned", .why_not = needs_sm(89), .plan = std::bind_front(plan_tuned, cast)},
          {.name = "portable", .why_not = needs_sm(80), .plan = std::bind_front(plan_portable, cast)}};
}

}  // namespace cubind::mxfp8
