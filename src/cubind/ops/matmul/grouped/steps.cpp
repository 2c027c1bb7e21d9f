#include "cubind/ops/matmul/grouped/steps.h"

#include "cubind/base/text.h"
#include "cubind/formats/operands.h"
#include "cubind/ops/matmul/shared/gpu.h"

namespace cubind::grouped {
namespace {

constexpr const char* kRowKernels = "cubind/ops/matmul/grouped/rows/tuned.cuh";

template <class Type, class Element>
void set_optional(Fields<Type>& to, Element* const& field, const std::optional<Pointer>& pointer) {
  pointer ? to.set(field, *pointer) : to.clear(field);
}

Fields<Forms> forms_fields(const Stored& stored) {
  const auto data_of = [](const std::optional<Factor>& form) {
    return form ? std::optional(form->data) : std::nullopt;
  };
  const auto scales_of = [](const std::optional<Factor>& form) { return form ? form->scales : std::nullopt; };
  Fields<Forms> to;
  set_optional(to, to->wide, stored.wide);
  set_optional(to, to->row_data, data_of(stored.rows));
  set_optional(to, to->row_scales, scales_of(stored.rows));
  set_optional(to, to->column_data, data_of(stored.columns));
  set_optional(to, to->column_scales, scales_of(stored.columns));
  return to;
}

Fields<Integers> integers_fields(const Pointer& data) {
  Fields<Integers> to;
  return to.set(to->data, data).set(to->are_int64, data.dtype == DType::kInt64);
}

/// Null gives a null pointer.
Fields<Floats> floats_fields(const Buffer* buffer) {
  Fields<Floats> to;
  return to.set(to->data, buffer)
      .set(to->type, mxfp8::packed_type(buffer != nullptr ? buffer->dtype : DType::kFloat32));
}

int flags_of(const Stored& stored) {
  return (stored.wide ? kWideForm : 0) | (stored.rows ? kRowForm : 0) | (stored.columns ? kColumnForm : 0) |
         (stored.columns && stored.shares_scales ? kSharesScales : 0);
}

KernelOptions<TileOptions> tile_options(const TileJob& job, bool aligned) {
  KernelOptions<TileOptions> options("Options");
  options.set<&TileOptions::result>(flags_of(job.result)).set<&TileOptions::weighted>(flags_of(job.weighted));
  return options.set<&TileOptions::activation>(job.activation).set<&TileOptions::aligned>(aligned);
}

/// The rows of a token lie far apart, and only a narrow band of all tokens stays in L2 between them.
Expr band_of(const TileJob& job) {
  constexpr int kMostBands = 65535;
  const Expr across = ceil_div(job.width, kSide);
  return job.source == Source::kRows && job.x_rows ? across / kMostBands + 1 : across;
}

/// A scratch size that is not known yet must stay simple.
Expr most_blocks(const Expr& m, const Expr& groups) {
  const Expr bound = m / kSide + groups;
  return bound.is_known() ? min(bound, m) : bound;
}

}  // namespace

Steps::Steps(const Call& call, const DeviceInfo& gpu, Plan& plan, bool tuned, Expr m, Expr groups)
    : call_(call),
      gpu_(gpu),
      plan_(plan),
      tuned_(tuned),
      m_(std::move(m)),
      groups_(std::move(groups)),
      blocks_(most_blocks(m_, groups_)),
      dtype_(call.input("x").dtype) {}

Pointer Steps::scratch(const std::string& name, const Spec& spec) {
  const Buffer* found = plan_.find(name);
  return pointer_to(found != nullptr ? *found : plan_.add_scratch(name, spec));
}

Pointer Steps::operand(std::string_view name, int64_t entry) const {
  const Buffer& buffer = plan_.buffer(name);
  return pointer_to(buffer, entry * cubind::product(std::span(buffer.shape).subspan(call_.mapped_rank)));
}

Factor Steps::weights(const std::string& name, int64_t entry) const {
  if (!call_.has_input(name + "_scales")) return {operand(name, entry)};
  return {operand(name, entry), operand(name + "_scales", entry)};
}

Stored Steps::stored(const std::string& name, const Expr& width, bool is_fp8, bool along_rows, bool down_columns) {
  Stored forms;
  if (!is_fp8 && (along_rows || down_columns)) forms.wide = scratch(name, {{m_, width}, dtype_});
  if (is_fp8 && along_rows) {
    forms.rows = {scratch(name + "_rows", {{m_, width}, DType::kFloat8E4m3}),
                  scratch(name + "_row_scales", {{m_, ceil_div(width, kSide)}, DType::kFloat32})};
  }
  if (is_fp8 && down_columns) {
    forms.columns = {scratch(name + "_columns", {{width, blocks_ * kSide}, DType::kFloat8E4m3}),
                     scratch(name + "_column_scales", {{blocks_, width}, DType::kFloat32})};
    plan_.require_aligned(plan_.buffer(forms.columns->data.buffer), 16);
  }
  return forms;
}

void Steps::lay_out(const Pointer& group_sizes) {
  Fields<LayoutParams> to;
  to.set(to->sizes, integers_fields(group_sizes)).set(to->m, m_).set(to->block_count, blocks_);
  to.set(to->starts, scratch("starts", {{groups_ + 1}, DType::kInt32}));
  to.set(to->block_starts, scratch("block_starts", {{groups_ + 1}, DType::kInt32}));
  to.set(to->blocks, scratch("blocks", {{blocks_}, DType::kInt64}));
  add_portable("lay_out_groups", {.grid = {groups_}, .block = {128}, .args = {to}});
}

void Steps::route(const Layer& layer, const std::optional<Pointer>& hidden) {
  const Expr chunks = ceil_div(m_, kChunkPairs);
  const Pointer counts = scratch("counts", {{groups_, chunks}, DType::kInt32});
  const bool scans = !(chunks == 1).surely();
  const Pointer sizes = scans ? scratch("sizes", {{groups_}, DType::kInt32}) : counts;
  Fields<RoutingParams> to;
  to.set(to->experts, integers_fields(operand("experts"))).set(to->counts, counts).set(to->sizes, sizes);
  to.set(to->starts, scratch("starts", {{groups_ + 1}, DType::kInt32}));
  to.set(to->pairs, scratch("pairs", {{m_}, DType::kInt32})).set(to->tokens, scratch("tokens", {{m_}, DType::kInt32}));
  to.set(to->rows, scratch("rows", {{m_}, DType::kInt32})).set(to->top_k, divisor_fields(layer.top_k));
  to.set(to->entry_pairs, divisor_fields(m_ / max(layer.entries, 1)));
  to.set(to->entry_groups, groups_ / max(layer.entries, 1)).set(to->pair_count, m_).set(to->groups, groups_);
  set_optional(to, to->hidden, hidden);
  to.set(to->chunks, chunks).set(to->hidden_width, 2 * layer.h);
  add_portable("rank_pairs", {.grid = {chunks, ceil_div(groups_, kWindowGroups)},
                              .block = {min(round_up(m_ + 1, kWindowGroups), kChunkPairs)},
                              .args = {to}});
  if (scans) add_portable("scan_chunks", {.grid = {groups_}, .block = {128}, .args = {to}});
  lay_out(sizes);
  add_portable("place_pairs", {.grid = {ceil_div(m_, kSumThreads)}, .block = {kSumThreads}, .args = {to}});
}

Fields<TileParams> Steps::tile_fields(const TileJob& job) {
  const auto row_data = job.result.rows ? std::optional(job.result.rows->data) : std::nullopt;
  align(job.width, {job.x, job.d, job.kept, job.result.wide, job.weighted.wide, row_data});
  Fields<TileParams> to;
  to.set(to->pairs, plan_.find("pairs")).set(to->weights, floats_fields(plan_.find("weights")));
  set_optional(to, to->x, job.x);
  set_optional(to, to->x_rows, job.x_rows);
  set_optional(to, to->d, job.d);
  set_optional(to, to->kept, job.kept);
  set_optional(to, to->dp_parts, job.dp_parts);
  to.set(to->result, forms_fields(job.result)).set(to->weighted, forms_fields(job.weighted));
  to.set(to->blocks, job.ungrouped_rows ? nullptr : plan_.find("blocks")).set(to->rows, job.ungrouped_rows.value_or(0));
  to.set(to->band, divisor_fields(band_of(job)));
  return to.set(to->tiles_across, divisor_fields(ceil_div(job.width, kSide)))
      .set(to->block_count, blocks_)
      .set(to->width, job.width);
}

void Steps::make_tiles(const TileJob& job) {
  const Expr down = job.ungrouped_rows ? ceil_div(*job.ungrouped_rows, kSide) : blocks_;
  const Expr across = ceil_div(job.width, kSide);
  const Expr band = band_of(job);
  const bool aligned = align(job.width, {});
  const auto options = tile_options(job, aligned);
  const bool is_gradient = job.source == Source::kGateGradient;
  int stages = job.weighted.columns ? 1 : 0;
  if (job.result.columns) stages = is_gradient ? 3 : 1;
  Launch launch{.grid = {down * band, ceil_div(across, band)},
                .block = {kTileThreads},
                .smem_bytes = stages * kTileBytes,
                .args = {tile_fields(job)}};
  if (!tuned_) {
    launch.args.emplace_back(options.fields());
    constexpr std::array kNames = {"rows_", "gate_", "gate_gradient_"};
    add_portable(concat(kNames.at(static_cast<size_t>(job.source)), name_of(dtype_)), launch);
    return;
  }
  // A tile that is transposed waits at a barrier, so an SM needs more of them.
  const int resident = is_gradient ? 2 : job.source == Source::kRows && job.result.columns && aligned ? 5 : 4;
  Constants config("Config");
  config.set("type", mxfp8::packed_type(dtype_)).set("source", job.source).set("resident", resident);
  add({kRowKernels, "cubind::grouped::tiles<>", {config, options.constants()}, launch});
}

Product Steps::product(Product::Kind kind, const Factor& a, const Factor& b, const std::optional<Pointer>& c,
                       const Expr& n, const Expr& k) const {
  return {.kind = kind,
          .m = m_,
          .n = n,
          .k = k,
          .groups = groups_,
          .blocks = blocks_,
          .a = a.data,
          .b = b.data,
          .c = c.value_or(Pointer{}),
          .a_scales = a.scales,
          .b_scales = b.scales,
          .starts = pointer_to(plan_.buffer("starts")),
          .block_starts = pointer_to(plan_.buffer("block_starts")),
          .zero_leftover = c && plan_.buffer(c->buffer).role == Buffer::Role::kOutput};
}

void Steps::multiply(const Product& product) {
  if (tuned_) {
    add_tuned_product(product, call_, gpu_, plan_, launches_);
  } else {
    launches_.push_back({.launch = portable_product(product, gpu_)});
  }
}

void Steps::sum_pairs(const Layer& layer, const Pointer& terms, bool weighted, const Pointer& sums) {
  const Expr across = ceil_div(layer.d, 8 * kSumThreads);
  const auto options = tile_options({}, align(layer.d, {terms, sums}));
  Fields<SumParams> to;
  to.set(to->terms, terms).set(to->rows, rows()).set(to->sums, sums).set(to->blocks_across, divisor_fields(across));
  to.set(to->weights, floats_fields(weighted ? plan_.find("weights") : nullptr));
  to.set(to->top_k, layer.top_k).set(to->width, layer.d);
  Launch launch{.grid = {layer.tokens * across}, .block = {round_up(ceil_div(layer.d, 8 * across), 32)}, .args = {to}};
  if (tuned_) {
    const Constants config = Constants("Config").set("type", mxfp8::packed_type(dtype_));
    add({kRowKernels, "cubind::grouped::sums<>", {config, options.constants()}, launch});
  } else {
    launch.args.emplace_back(options.fields());
    add_portable(concat("sum_", name_of(dtype_)), launch);
  }
}

void Steps::sum_dp(const Pointer& dp_parts, const Expr& parts) {
  Fields<WeightGradientParams> to;
  to.set(to->dp_parts, dp_parts).set(to->rows, rows()).set(to->dp, floats_fields(plan_.find("d_weights")));
  to.set(to->pairs, m_).set(to->parts, parts);
  add_portable("sum_dp", {.grid = {ceil_div(m_, kSumThreads / kPairLanes)}, .block = {kSumThreads}, .args = {to}});
}

void Steps::finish() { compile_and_launch(std::move(launches_), gpu_.arch, plan_); }

bool Steps::align(const Expr& width, std::initializer_list<std::optional<Pointer>> pointers) {
  if (!(width % 8 == 0).surely()) return false;
  for (const auto& pointer : pointers) {
    if (pointer) plan_.require_aligned(plan_.buffer(pointer->buffer), 16);
  }
  return true;
}

void Steps::add_portable(const std::string& kernel, Launch launch) {
  launch.kernel = portable_binary("matmul/grouped/rows", kernel, gpu_.arch).kernel();
  add({.launch = std::move(launch)});
}

void Steps::add(TunedLaunch step) {
  step.launch.programmatic = tuned_ && !launches_.empty();
  launches_.push_back(std::move(step));
}

std::vector<GpuBackend> backends_of(void (*plan)(const Call&, const DeviceInfo&, Plan&, bool)) {
  const auto planner = [plan](bool tuned) {
    return [=](const Call& call, const DeviceInfo& gpu, Plan& to) { plan(call, gpu, to, tuned); };
  };
  return mxfp8::product_backends(planner(true), planner(false));
}

}  // namespace cubind::grouped
