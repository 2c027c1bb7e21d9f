#include "cubind/ops/matmul/shared/sm90/planner.h"

#include "cubind/base/error.h"

namespace cubind::mxfp8::sm90 {

int stage_count(const Call& call, int wanted, int fixed_bytes, int stage_bytes) {
  const int most = (kHopperSmemBytes - fixed_bytes) / stage_bytes;
  const int stages = knob(call, "stages", std::min(wanted, most));
  if (stages <= most) return stages;
  throw InvalidArgument(call.op, ": config sets stages to ", stages, ", but shared memory holds only ", most);
}

Planner::Planner(const Product& problem, Plan& plan) : problem_(problem), plan_(plan) {
  plan.require(problem.k > 0, "k is 0, but the Plan was made for any k; plan again for this shape");
  // m may have taken in a batch whose size is not known yet.
  const Expr tiles = problem.batch * ceil_div(problem.m, gemm::kTileRows) * ceil_div(problem.n, gemm::kTileRows);
  plan.require(max(problem.m, tiles) < kMaxProductSize,
               "m and the number of 128 x 128 tiles must stay below 2^31 - 1024; split the product");
}

void Planner::add(std::string_view header, std::string_view kernel, Constants config, Launch launch) {
  // Unless the first launch is programmatic, the others may read the inputs before they wait.
  launch.programmatic |= !pending_.empty();
  pending_.push_back({.header = concat("cubind/ops/matmul/", header),
                      .kernel = concat("cubind::mxfp8::sm90::", kernel, "<cubind::generated::Config>"),
                      .constants = {std::move(config)},
                      .launch = std::move(launch)});
}

Widened Planner::widened() {
  const Product& p = problem_;
  Source a = as_given(p.a);
  Source b = as_given(p.b);
  if (p.a.scales || p.b.scales) widen_operands(a, b);
  const auto for_loop = [](const Factor& factor, const Source& source) {
    return gemm::Operand{.data = pointer_to(*source.buffer),
                         .batch = source.batch,
                         .lines = factor.lines,
                         .colwise = factor.colwise,
                         .stride = source.stride};
  };
  Fields<Widening> to;
  to.set(to->operands, operands(a, b)).set(to->extremes, plan_.find("states"));
  return {{.a = for_loop(p.a, a), .b = for_loop(p.b, b), .k = p.k, .entries = p.batch}, to};
}

Source Planner::as_given(const Factor& factor) const {
  return {&plan_.buffer(factor.data.name), factor.data, factor.lines, problem_.k, problem_.k};
}

/// One matrix if the whole batch shares it, and else one for each entry.
BatchedInput Planner::batch_of_copy(const Factor& factor) const {
  const Expr count = factor.is_shared() ? min(problem_.batch, 1) : problem_.batch;
  return {.matrices = count, .inner = {.count = max(count, 1)}};
}

Source Planner::add_copy(const Factor& factor, const Expr& rows, const Expr& columns) {
  const BatchedInput batch = batch_of_copy(factor);
  const Expr stride = round_up(columns, 8);
  const Spec spec{{batch.matrices, rows, stride}, DType::kBfloat16};
  return {&plan_.add_scratch(factor.data.name + "_widened", spec), batch, rows, columns, stride};
}

Fields<Operand> Planner::operand(const Factor& factor, const Source& source) const {
  Fields<Operand> to;
  to.set(to->factor, factor_fields(factor, plan_)).set(to->tile_batch, batch_fields(source.batch));
  return source.states ? to.set(to->states, *source.states) : to.clear(to->states);
}

Fields<Operands> Planner::operands(const Source& a, const Source& b) const {
  Fields<Operands> to;
  return to.set(to->a, operand(problem_.a, a)).set(to->b, operand(problem_.b, b)).set(to->k, problem_.k);
}

/// The scratch "states" has the extremes, and then the states of the lines.
void Planner::widen_operands(Source& a, Source& b) {
  const Product& p = problem_;
  const std::array sides = {std::pair(&p.a, &a), std::pair(&p.b, &b)};
  const auto lines_of = [&](const Factor& factor) {
    return factor.scales ? batch_of_copy(factor).matrices * factor.lines : 0;
  };
  const Buffer& states = plan_.add_scratch("states", {{1 + lines_of(p.a) + lines_of(p.b), 2}, DType::kInt32});
  plan_.fill(states, Expr(0));
  Expr lines_before = 1;
  Expr patches = 0;
  for (const auto& [factor, source] : sides) {
    if (!factor->scales) continue;
    *source = add_copy(*factor, factor->colwise ? p.k : factor->lines, factor->colwise ? factor->lines : p.k);
    source->states = Pointer{.buffer = states.index, .offset_bytes = lines_before * int64_t{sizeof(LineState)}};
    lines_before = lines_before + lines_of(*factor);
    patches = max(patches, source->batch.matrices * ceil_div(factor->lines, kSurveySide));
  }
  add("shared/sm90/widen.cuh", "survey_codes", Constants("Config"),
      {.grid = {ceil_div(patches * ceil_div(p.k, kSurveySide * kBlock), kSurveyThreads / 32), 2},
       .block = {kSurveyThreads},
       .args = {operands(a, b), states, a.batch.matrices, b.batch.matrices}});
  if (p.a.scales) widen(p.a, a, true);
  if (p.b.scales) widen(p.b, b, !p.a.scales);
}

void Planner::widen(const Factor& factor, const Source& source, bool is_first) {
  const bool aligned = (source.columns % 8 == 0).surely();
  if (aligned) plan_.require_aligned(plan_.buffer(factor.data.name), 8);
  if (aligned && factor.colwise && factor.scales) plan_.require_aligned(plan_.buffer(factor.scales->name), 8);
  Constants config("Config");
  config.set("colwise", factor.colwise).set("format", format_of(factor.dtype)).set("is_first", is_first);
  add("shared/sm90/widen.cuh", "widen", config.set("swizzled", factor.swizzled).set("aligned", aligned),
      {.grid = {source.batch.matrices * ceil_div(source.rows, kWidenRows) * ceil_div(source.columns, kWidenColumns)},
       .block = {kWidenThreads},
       .args = {operand(factor, source), problem_.k, *source.buffer, plan_.buffer("states")}});
}

}  // namespace cubind::mxfp8::sm90
