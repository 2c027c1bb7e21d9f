#include "cubind/ops/attention/sm90_planner.h"

#include <cmath>
#include <numbers>

#include "cubind/base/parallel.h"
#include "cubind/base/text.h"
#include "cubind/jit/library_kernels.h"

namespace cubind::attention {
namespace {

constexpr int kSegmentTokens = 64;

double scale_of(const Problem& problem, const Sm90Config& config) {
  return problem.scale.value_or(1 / std::sqrt(config.dim));
}

/// A scale that fp32 would flush to zero cannot fold into the exponent either.
bool scales_first(double scale) { return scale < 1e-30; }

}  // namespace

Planner::Planner(const Call& call, Plan& plan)
    : call_(call), plan_(plan), problem_(make_problem(call)), config_(make_config(call, problem_)) {
  // The kernels count tiles, and the steps of one column, in 30 bits.
  const Expr tiles = batch() * problem_.heads * ceil_div(max(problem_.q_len, problem_.kv_len), 64);
  plan.require(tiles < 1 << 29, "batch x heads x length must stay below 2^35; split the batch",
               {{"tiles of 64", tiles}});
  for (const char* name : {"out", "d_out", "dq", "dk", "dv"}) {
    if (const Buffer* buffer = plan.find(name)) plan.require_aligned(*buffer, 16);
  }
  params_ = make_params();
  if (call.find("q_segment_ids") == nullptr) return;
  launch("rowwise", "find_segment_ranges<false>", batch() * ceil_div(problem_.q_len, kSegmentTokens), 32, {params_});
  launch("rowwise", "find_segment_ranges<true>", batch() * ceil_div(problem_.kv_len, kSegmentTokens), 32, {params_});
}

Planner::Defines Planner::problem_defines() const {
  const auto has = [&](std::string_view name) { return concat(call_.find(name) != nullptr); };
  return {{"ELEMENT", problem_.dtype == DType::kBfloat16 ? "Bf16" : "Fp16"},
          {"DIM", concat(config_.dim)},
          {"BLOCK", concat(config_.block)},
          {"BATCH_RANK", concat(problem_.batch.size())},
          {"HAS_MASK", concat(has_mask())},
          {"HAS_BLOCK_SIZES", has("kv_block_sizes")},
          {"HAS_LENGTHS", has("kv_lengths")},
          {"HAS_SEGMENTS", has("q_segment_ids")},
          {"HAS_SINKS", has("sinks")},
          {"HAS_LEFT", concat(problem_.left.has_value())},
          {"HAS_RIGHT", concat(problem_.right.has_value())},
          {"BOTTOM_RIGHT", concat(problem_.bottom_right)},
          {"HAS_SOFTCAP", concat(problem_.softcap.has_value())},
          {"SCALE_FIRST", concat(scales_first(scale_of(problem_, config_)))}};
}

Struct Planner::input(std::string_view name) const {
  const bool given = call_.find(name) != nullptr;
  Struct input{{given ? Argument(plan_.buffer(name)) : Argument(nullptr)}};
  const Shape shape = given ? batch_shape_of(call_, name) : Shape();
  for (size_t axis = 0; axis < kMaxBatchRank; ++axis) {
    const Expr stride =
        axis < shape.size() ? select(shape[axis] == 1, 0, product(std::span(shape).subspan(axis + 1))) : 0;
    input.fields.emplace_back(i32(stride));
  }
  return input;
}

Struct Planner::row_strides(const Expr& heads, const Expr& length) const {
  const Expr dim = config_.dim;
  return {{i64(heads * length * dim), i64(problem_.heads_first ? length * dim : dim),
           i64(problem_.heads_first ? dim : heads * dim)}};
}

Struct Planner::make_params() {
  const Problem& p = problem_;
  Struct params;
  std::vector<Argument>& fields = params.fields;
  for (size_t axis = 0; axis < kMaxBatchRank; ++axis)
    fields.emplace_back(i32(axis < p.batch.size() ? p.batch[axis] : 1));
  const Expr mask_heads = has_mask() ? p.mask_heads : 1;
  for (const Expr& size :
       {batch(), p.heads, p.kv_heads, p.heads / p.kv_heads, p.q_len, p.kv_len, kv_blocks(), mask_heads,
        p.heads / mask_heads, p.max_count, Expr(p.left.value_or(0)), Expr(p.right.value_or(0))}) {
    fields.emplace_back(i32(size));
  }
  const double scale = scale_of(p, config_);
  const double after_shaping = p.softcap.value_or(scales_first(scale) ? 1 : scale);
  for (const double factor : {scale, scale / p.softcap.value_or(1), after_shaping * std::numbers::log2e}) {
    fields.emplace_back(f32(factor));
  }
  fields.emplace_back(row_strides(p.heads, p.q_len));
  fields.emplace_back(row_strides(p.kv_heads, p.kv_len));
  for (const char* name : {"q", "k", "v", "out", "d_out", "lse", "d_lse", "sinks", "indices", "counts",
                           "kv_block_sizes", "kv_lengths", "q_segment_ids", "kv_segment_ids"}) {
    fields.emplace_back(input(name));
  }
  for (const auto& [name, length] : {std::pair("q_segment_ranges", p.q_len), {"kv_segment_ranges", p.kv_len}}) {
    if (call_.find("q_segment_ids") == nullptr) {
      fields.emplace_back(nullptr);
      continue;
    }
    const Buffer& ranges = plan_.add_scratch(name, {{batch(), ceil_div(length, kSegmentTokens)}, DType::kInt64});
    fields.emplace_back(ranges);
  }
  return params;
}

Argument Planner::tensor_map(std::string_view name, const Expr& heads, const Expr& length, int box_tokens,
                             bool by_block) const {
  // Nothing is loaded from a tensor that is absent or empty, but its parameter must still be there.
  if (call_.find(name) == nullptr || length.known() == 0)
    return Struct{std::vector<Argument>(kTensorMapBytes / 8, nullptr)};
  const Expr row_bytes = 2 * config_.dim;
  const Expr token_bytes = problem_.heads_first ? row_bytes : heads * row_bytes;
  TensorMap map{
      .base = pointer_to(plan_.buffer(name)),
      .shape = {product(batch_shape_of(call_, name)), heads, length, config_.dim},
      .strides_bytes = {heads * length * row_bytes, problem_.heads_first ? length * row_bytes : row_bytes, token_bytes},
      .box = {1, 1, box_tokens, 64},
      .swizzle_bytes = 128,
      .overhangs = by_block};
  if (by_block) {
    map.shape[2] = box_tokens;
    map.shape.insert(map.shape.begin() + 2, kv_blocks());
    map.strides_bytes.insert(map.strides_bytes.begin() + 2, token_bytes * box_tokens);
    map.box.insert(map.box.begin() + 2, 1);
  }
  return map;
}

Planner::Queue Planner::add_queue(const std::string& name, const Expr& heads, const Expr& tiles, const Expr& sharing,
                                  const Expr& head_bytes, const std::optional<Expr>& slots) {
  const Expr items = batch() * heads * tiles;
  const Buffer& counters = plan_.add_scratch(name + "_counters", {{2}, DType::kInt32});
  Argument works = nullptr;
  if (slots) {
    const Buffer& buffer = plan_.add_scratch(name + "_works", {{items + *slots, 4}, DType::kInt32});
    plan_.require_aligned(buffer, 16);
    works = buffer;
  } else {
    plan_.fill(counters, Expr(0));
  }
  const Expr together = max(1, config_.l2_bytes / max(1, head_bytes) * sharing);
  return {{{counters, pointer_to(counters, 1), works, i32(items), i32(min(together, batch() * heads))}},
          items + slots.value_or(0)};
}

void Planner::launch(std::string_view file, const std::string& kernel, const Expr& grid, int threads,
                     std::vector<Argument> args) {
  Defines defines = problem_defines();
  // These files apply no rule, so one compilation of them serves every set of rules.
  if (file == "rowwise" || file == "transpose") {
    for (auto& [name, value] : defines) {
      if (name.starts_with("HAS_") || name == "BOTTOM_RIGHT" || name == "SCALE_FIRST") value = "0";
    }
  }
  pending_.push_back({.header = concat("cubind/ops/attention/sm90_", file, ".cuh"),
                      .kernel = "cubind::attention::" + kernel,
                      .defines = std::move(defines),
                      .launch = {.grid = {grid}, .block = {threads}, .args = std::move(args)}});
}

void Planner::launch_persistent(std::string_view file, const std::string& kernel, const BlockConfig& config,
                                Defines defines, int tile_q, const Queue& queue, const std::vector<Argument>& args) {
  const Problem& p = problem_;
  const Struct maps{{tensor_map("q", p.heads, p.q_len, tile_q, false),
                     tensor_map("k", p.kv_heads, p.kv_len, config_.block, true),
                     tensor_map("v", p.kv_heads, p.kv_len, config_.block, true),
                     tensor_map("d_out", p.heads, p.q_len, tile_q, false)}};
  std::vector<Argument> all = {maps, params_, queue.argument};
  all.insert(all.end(), args.begin(), args.end());
  launch(file, kernel, min(queue.most_works, Expr::sm_count()), config.threads(), std::move(all));
  Pending& added = pending_.back();
  added.launch.smem_bytes = config.smem_bytes;
  added.defines.merge(defines);
  added.defines.insert({{"WARPGROUPS", concat(config.warpgroups)},
                        {"STAGES", concat(config.stages)},
                        {"LOADER_REGISTERS", concat(config.loader_registers)},
                        {"SMEM_BYTES", concat(config.smem_bytes)}});
}

void Planner::launch_on_rows(std::string_view file, const std::string& kernel, const RowConfig& config,
                             const std::vector<Argument>& args) {
  const int tile_q = 64 * config.warpgroups;
  const Queue queue =
      add_queue("rows", problem_.heads, ceil_div(problem_.q_len, tile_q), problem_.heads / problem_.kv_heads,
                problem_.kv_len * config_.dim * 4, has_mask() ? std::optional<Expr>(0) : std::nullopt);
  if (has_mask()) launch("schedule", "schedule_rows", 1, 1024, {params_, queue.argument});
  launch_persistent(file, kernel, config,
                    {{"BLOCKS_PER_STEP", concat(config.blocks_per_step)},
                     {"QUERIES_IN_REGISTERS", concat(config.queries_in_registers)},
                     {"TAKE_TURNS", concat(config.take_turns)},
                     {"OVERLAP_SOFTMAX", concat(config.overlap_softmax)}},
                    tile_q, queue, args);
}

void Planner::finish() {
  parallel_for(static_cast<int64_t>(pending_.size()), [&](int64_t index) {
    Pending& step = pending_[index];
    step.launch.kernel = tuned_binary(step.header, step.kernel, Arch::of_card(90), step.defines).kernel();
  });
  for (const Pending& step : pending_) plan_.launch(step.launch);
}

}  // namespace cubind::attention
