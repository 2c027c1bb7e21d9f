// The scratch and the launches of spans.cuh.
#include "cubind/base/text.h"
#include "cubind/ops/attention/sparse/planner.h"

namespace cubind::attention {

void Planner::set_segments() {
  const Problem& p = problem_;
  const bool has_ids = p.call.has_input("q_segment_ids");
  const Buffer* runs = nullptr;
  if (has_ids) {
    runs = &plan_.add_scratch("segment_runs", {{batch(), p.q_len + p.kv_len, 3}, DType::kInt32});
    plan_.fill(*runs, Expr(0));
  }
  const auto set_side = [&](const Segments& side, std::string_view name, const Expr& length, const Expr& runs_before) {
    const auto add = [&](bool wanted, std::string_view what, const Expr& count, int words) {
      return wanted ? &add_vector_scratch(concat(name, what), {batch(), count, words}, DType::kInt32) : nullptr;
    };
    const Expr stretches = ceil_div(length, kSegmentTokens);
    params_.set(side.spans, add(p.has_segments(), "_spans", length, 2))
        .set(side.reaches, add(p.has_segments(), "_reaches", stretches, 4))
        .set(side.ranges, add(has_ids, "_segment_ranges", stretches, 2));
    if (has_ids) {
      params_.set(side.runs, pointer_to(*runs, 3 * runs_before));
    } else {
      params_.clear(side.runs);
    }
  };
  set_side(params_->q_segments, "q", p.q_len, 0);
  set_side(params_->kv_segments, "kv", p.kv_len, batch() * p.q_len);
  if (!p.has_offsets()) return;
  // The last offset of the keys serves as their length, so those past it are never read.
  const Buffer& ends = plan_.add_scratch("last_offsets", {{2, batch()}, DType::kInt32});
  params_.set(params_->kv_lengths.data, pointer_to(ends, batch()));
  set_batch_strides(params_, params_->kv_lengths, p.batch);
}

void Planner::find_spans() {
  const Problem& p = problem_;
  if (!p.has_segments()) return;
  const Expr stretches = batch() * (ceil_div(p.q_len, kSegmentTokens) + ceil_div(p.kv_len, kSegmentTokens));
  const Expr blocks = ceil_div(stretches, kSpanThreads / 32);
  Fields<Offsets> offsets;
  if (p.has_offsets()) {
    const Expr count = p.call.input("q_offsets").shape.back();
    const auto set_offsets = [&](const Input<int>& input, std::string_view name) {
      offsets.set(input.data, plan_.buffer(name));
      set_batch_strides(offsets, input, batch_shape_of(p.call, name));
    };
    set_offsets(offsets->of_queries, "q_offsets");
    set_offsets(offsets->of_keys, p.call.has_input("kv_offsets") ? "kv_offsets" : "q_offsets");
    offsets.set(offsets->ordered, plan_.add_scratch("ordered_offsets", {{batch(), 2, count}, DType::kInt32}))
        .set(offsets->ends, plan_.buffer("last_offsets"))
        .set(offsets->count, count);
    launch("spans", "order_offsets", 2 * batch(), 1024, {params_, offsets});
  } else {
    offsets.clear(offsets->of_queries).clear(offsets->of_keys).clear(offsets->ordered).clear(offsets->ends);
    offsets.clear(offsets->count);
    launch("spans", "find_runs", blocks, kSpanThreads, {params_});
  }
  launch("spans", "find_spans", blocks, kSpanThreads, {params_, offsets, plan_rule(p, true).fields});
}

}  // namespace cubind::attention
