#include "cubind/ops/matmul/shared/gemm/plan.h"

#include "cubind/ops/matmul/shared/gpu.h"

namespace cubind::gemm {
namespace {

constexpr int kPanelLines = 64;

/// `header` is a file of this folder. The first launch of a Plan waits for all earlier work.
void add_launch(std::vector<TunedLaunch>& launches, std::string_view header, std::string_view kernel,
                Constants constants, Launch launch) {
  launch.programmatic = !launches.empty();
  launches.push_back({.header = concat("cubind/ops/matmul/shared/gemm/", header),
                      .kernel = concat("cubind::gemm::", kernel, "<cubind::generated::Config>"),
                      .constants = {std::move(constants)},
                      .launch = std::move(launch)});
}

/// A Plan may hold several products.
Pointer add_copy(Plan& plan, std::string_view name, const Spec& spec) {
  return pointer_to(plan.add_scratch(concat(name, "_", plan.buffers().size()), spec));
}

void pad_rows(Operand& operand, const Expr& k, Plan& plan, std::vector<TunedLaunch>& launches) {
  const Expr columns = operand.colwise ? operand.lines : k;
  const DType dtype = operand.data.dtype;
  if (operand.gathered || operand.stride || has_aligned_rows(dtype, columns)) return;
  const Expr rows = operand.batch.matrices * (operand.colwise ? k : operand.lines);
  operand.stride = round_up(columns, kStepBytes / item_bytes(dtype));
  const Pointer padded = add_copy(plan, "padded", {{rows, *operand.stride}, dtype});
  Fields<PaddingParams> to;
  to.set(to->from, operand.data).set(to->to, padded).set(to->rows, rows);
  to.set(to->row_bytes, columns * item_bytes(dtype));
  const Expr vectors = rows * *operand.stride * item_bytes(dtype) / 16;
  add_launch(launches, "copies.cuh", "pad_rows", Constants("Config"),
             {.grid = {ceil_div(vectors, kPaddingThreads)}, .block = {kPaddingThreads}, .args = {to}});
  operand.data = padded;
}

/// A step reads one scale of each line of b, and memory is slow to give so little at a time.
void transpose_scales(Scales& scales, const Expr& lines, Plan& plan, std::vector<TunedLaunch>& launches) {
  if (scales.block_2d || !scales.block_stride.is(1) || scales.line_stride.is(1)) return;
  const Expr blocks = scales.line_stride;
  const Pointer transposed =
      add_copy(plan, "transposed_scales", {{scales.batch.matrices, blocks, lines}, DType::kFloat32});
  add_launch(launches, "copies.cuh", "transpose_scales", Constants("Config"),
             {.grid = {scales.batch.matrices * ceil_div(lines, kTransposedSide) * ceil_div(blocks, kTransposedSide)},
              .block = {kTransposedSide * 8},
              .args = {scales.data, transposed, lines, blocks}});
  scales.data = transposed;
  scales.line_stride = 1;
  scales.block_stride = lines;
}

/// Adds the launches that copy what the loop cannot read well in place.
Problem made_readable(Problem problem, Plan& plan, std::vector<TunedLaunch>& launches) {
  if (problem.b.scales) transpose_scales(*problem.b.scales, problem.b.lines, plan, launches);
  pad_rows(problem.a, problem.k, plan, launches);
  pad_rows(problem.b, problem.k, plan, launches);
  return problem;
}

/// A map cannot be empty, but no tile reads an operand that is.
Argument operand_map(const Problem& problem, const Operand& operand, int tile_lines) {
  const Expr rows = operand.colwise ? problem.k : operand.lines;
  const Expr columns = operand.colwise ? operand.lines : problem.k;
  if (operand.gathered || (operand.batch.matrices * rows * columns).is(0)) return PackedArgument{kTensorMapBytes};
  const int64_t item = item_bytes(operand.data.dtype);
  const Expr stride_bytes = operand.stride.value_or(columns) * item;
  TensorMap map{.base = operand.data,
                .shape = {operand.batch.matrices, rows, columns},
                .strides_bytes = {rows * stride_bytes, stride_bytes},
                .box = {1, operand.colwise ? kPanelLines : tile_lines / 2, kStepBytes / item},
                .swizzle_bytes = 128,
                .l2_promotion_bytes = 256};
  if (problem.grouping == Grouping::kTerms && !operand.scales) {
    // See Stage::load.
    map.shape = {rows, kPanelLines, columns};
    map.strides_bytes = {stride_bytes, stride_bytes};
    map.overhangs = true;
  }
  return map;
}

Fields<OperandParams> operand_fields(const Operand& operand, Plan& plan) {
  Fields<OperandParams> to;
  to.set(to->batch, mxfp8::batch_fields(operand.batch)).set(to->lines, operand.lines);
  if (!operand.scales) return to.clear(to->scales);
  const Scales& scales = *operand.scales;
  plan.require(product(plan.buffer(scales.data.buffer).shape) < mxfp8::kMaxProductSize,
               "an operand must have fewer than 2^31 - 1024 scales; split the product");
  to.set(to->scales.data, scales.data).set(to->scales.batch, mxfp8::batch_fields(scales.batch));
  to.set(to->scales.matrix_stride, scales.matrix_stride).set(to->scales.line_stride, scales.line_stride);
  return to.set(to->scales.block_stride, scales.block_stride).set(to->scales.line_shift, scales.block_2d ? 7 : 0);
}

Expr matrices_of_result(const Problem& problem) { return problem.grouping == Grouping::kRows ? 1 : problem.entries; }

}  // namespace

Scales Scales::dense(Pointer data, mxfp8::BatchedInput batch, const Expr& lines, const Expr& k, bool block_2d) {
  const Expr blocks = ceil_div(k, kBlockTerms);
  return {.data = std::move(data),
          .batch = std::move(batch),
          .matrix_stride = (block_2d ? ceil_div(lines, kBlockTerms) : lines) * blocks,
          .line_stride = blocks,
          .block_stride = 1,
          .block_2d = block_2d};
}

Launch mainloop_launch(const Problem& problem, const Config& config, Plan& plan) {
  const Expr down = ceil_div(problem.a.lines, kTileRows);
  const Expr across = ceil_div(problem.b.lines, config.columns);
  const Expr turns = problem.grouping == Grouping::kRows ? (down + problem.entries) * ceil_div(across, config.cluster)
                                                         : problem.entries * ceil_div(down * across, config.cluster);
  plan.require(max(problem.a.lines, turns * config.cluster) < mxfp8::kMaxProductSize,
               "m and the number of tiles must stay below 2^31 - 1024; split the product");
  Fields<Params> to;
  to.set(to->a, operand_fields(problem.a, plan)).set(to->b, operand_fields(problem.b, plan));
  const auto set_optional = [&](const int* const& field, const std::optional<Pointer>& pointer) {
    pointer ? to.set(field, *pointer) : to.clear(field);
  };
  set_optional(to->starts, problem.starts);
  set_optional(to->block_starts, problem.block_starts);
  set_optional(to->a_rows, problem.a_rows);
  to.set(to->k, problem.k).set(to->entries, problem.entries).set(to->band, config.band);
  to.set(to->clears_leftover, problem.clears_leftover);
  return {.grid = {min(turns * min(down, 1), Expr::sm_count() / config.cluster) * config.cluster},
          .block = {kBlockThreads},
          .cluster = {config.cluster},
          .smem_bytes = config.smem_bytes,
          .args = {operand_map(problem, problem.a, kTileRows), operand_map(problem, problem.b, config.columns), to}};
}

Fields<Result> result_fields(const Pointer& data, const Expr& matrices, const Expr& rows, const Expr& columns) {
  Fields<Result> to;
  to.set(to->data, data).set(to->rows, rows).set(to->columns, columns);
  if (!has_aligned_rows(data.dtype, columns)) return to.clear(to->map);
  return to.set(to->map, TensorMap{.base = data,
                                   .shape = {matrices, rows, columns},
                                   .box = {1, 16, kPieceRowBytes / item_bytes(data.dtype)},
                                   .swizzle_bytes = 128});
}

void add_result(const Problem& problem, const Pointer& c, Config& config, Launch& launch) {
  launch.args.emplace_back(result_fields(c, matrices_of_result(problem), problem.a.lines, problem.b.lines).packed());
  config.constants.set("type", mxfp8::packed_type(c.dtype)).set("aligned", has_aligned_rows(c.dtype, problem.b.lines));
}

void plan_product(const Call& call, const Problem& problem, const Pointer& c, const DeviceInfo& gpu, Plan& plan,
                  std::vector<TunedLaunch>& launches) {
  if ((matrices_of_result(problem) * problem.a.lines * problem.b.lines).is(0)) return;
  const Problem readable = made_readable(problem, plan, launches);
  Config config =
      choose_config(call, readable, gpu, {.columns = {256, 192, 128, 64}, .can_defer = c.dtype != DType::kFloat32});
  Launch launch = mainloop_launch(readable, config, plan);
  add_result(problem, c, config, launch);
  add_launch(launches, "product.cuh", "product", config.constants, launch);
}

}  // namespace cubind::gemm
