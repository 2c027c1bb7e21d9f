#include "cubind/ops/attention/sparse/function/planned.h"

#include "cubind/base/text.h"
#include "cubind/ops/attention/sparse/function/params.cuh"
#include "cubind/ops/attention/sparse/planner.h"

namespace cubind::attention {
namespace {

static_assert(kMostArrayAxes == ir::kMaxIndices && kMostArrays >= 2 * ir::kMaxCaptured + 8);

bool has_max_logit(const Call& call) { return call.flag("return_max_logit") && !call.has_input("d_out"); }

Fields<FunctionArray> array_fields(const Call& call, const Plan& plan, const Functions::Array& array) {
  const Buffer& buffer = plan.buffer(array.name);
  Fields<FunctionArray> fields;
  fields.set(fields->data, buffer)
      .set(fields->elements, product(array.shape))
      .set(fields->sums, array.has_gradient ? &plan.buffer("d_" + array.name) : nullptr);
  Shape batch(buffer.shape.begin(), buffer.shape.begin() + call.mapped_rank);
  batch.emplace_back(1);
  set_batch_strides<FunctionArray, void>(fields, *fields.operator->(), batch);
  for (size_t axis = 0; axis < kMostArrayAxes; ++axis) {
    fields.set(fields->sizes[axis], axis < array.shape.size() ? array.shape[axis] : 1);
  }
  return fields;
}

}  // namespace

bool runs_function(const Call& call) { return has_functions(call) || has_max_logit(call); }

std::optional<std::string> why_no_kernel_runs_function(const Problem& problem) {
  if (!problem.deterministic) return std::nullopt;
  const Functions functions = functions_of(problem.call);
  for (const auto& [load, slope] : functions.terms) {
    const Functions::Array& array = functions.arrays[functions.program[load].array];
    // Each element of a bias that nothing shares gets one addition.
    const Expr scores = problem.batch.back() * problem.heads * problem.q_len * problem.kv_len;
    if (array.name == "bias" && (product(array.shape) == scores).surely()) continue;
    return concat("adds up the gradient of ",
                  array.name == "bias" ? "a bias that is broadcast" : "an array that score_mod reads",
                  " in no fixed order; pass deterministic=False, or stop that gradient");
  }
  return std::nullopt;
}

PlannedFunction::PlannedFunction(const Problem& problem, Plan& plan)
    : problem_(problem),
      plan_(plan),
      functions_(functions_of(problem.call)),
      rule_(plan_rule(problem, false, functions_.score != ir::kNone)) {
  if (has_max_logit(problem.call)) plan.fill(plan.buffer("max_logit"), -INFINITY);
  for (const Functions::Array& array : functions_.arrays) {
    if (array.has_gradient) plan.fill(plan.buffer("d_" + array.name), Expr(0));
  }
}

std::string PlannedFunction::source(const KernelTraits& kernel) const {
  const Call& call = problem_.call;
  if (!runs_function(call)) return {};
  return print_function(functions_, kernel,
                        {.has_softcap = problem_.softcap.has_value(),
                         .has_whole_blocks = call.has_input("whole_blocks"),
                         .has_max_logit = has_max_logit(call)});
}

Argument PlannedFunction::with_params(const Fields<Params>& params, const std::optional<TensorMap>& staged) const {
  const Call& call = problem_.call;
  if (!runs_function(call)) return params;
  Fields<FunctionParams> own;
  for (size_t at = 0; at < kMostArrays; ++at) {
    if (at < functions_.arrays.size()) {
      own.set(own->arrays[at], array_fields(call, plan_, functions_.arrays[at]));
    } else {
      own.clear(own->arrays[at]);
    }
  }
  if (staged) {
    own.set(own->staged, *staged);
  } else {
    own.clear(own->staged);
  }
  const Buffer* whole_blocks = plan_.find("whole_blocks");
  set_batch_strides(own, own->whole_blocks, whole_blocks != nullptr ? batch_shape_of(call, "whole_blocks") : Shape());
  own.set(own->whole_blocks.data, whole_blocks)
      .set(own->max_logit, has_max_logit(call) ? &plan_.buffer("max_logit") : nullptr)
      .set(own->score_factor, rule_.score_factor)
      .set(own->kept_scale, functions_.kept_scale);
  Fields<ParamsWithFunction> both;
  return both.set(static_cast<const Params&>(*both.operator->()), params).set(both->function, own);
}

}  // namespace cubind::attention
