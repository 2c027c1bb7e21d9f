#include "cubind/ops/attention/sparse/function/planned.h"

#include <algorithm>

#include "cubind/base/text.h"
#include "cubind/ops/attention/sparse/function/params.cuh"
#include "cubind/ops/attention/sparse/function/printer.h"
#include "cubind/ops/attention/sparse/planner.h"

namespace cubind::attention {
namespace {

static_assert(kMostArrayAxes == ir::kMaxIndices);

bool has_max_logit(const Call& call) { return call.flag("return_max_logit") && !call.has_input("d_out"); }

/// True if the load reads element [query, key] of a matrix that only the batch entry and the head choose.
bool reads_score_matrix(const Problem& problem, const Functions& functions, ir::Id id) {
  const ir::Program& program = functions.program;
  const ir::Node& load = program[id];
  if (load.kind != ir::Kind::kLoad || load.operands.size() < 2) return false;
  const auto indexed_by = [&](size_t from_end) { return program[program[load.operands.rbegin()[from_end]].operands[0]].kind; };
  const auto is_of_head = [&](ir::Id index) { return program[index].label() == ir::Label::kHead; };
  const auto sizes = functions.arrays[load.array].shape.rbegin();
  return indexed_by(0) == ir::Kind::kKey && indexed_by(1) == ir::Kind::kQuery &&
         std::all_of(load.operands.begin(), load.operands.end() - 2, is_of_head) &&
         ((sizes[0] >= problem.kv_len) & (sizes[1] >= problem.q_len)).surely();
}

ir::Id staged_load(const Problem& problem, const Functions& functions) {
  for (const ir::Id id : functions.program.needed_by(std::array{functions.score, functions.visible})) {
    if (!reads_score_matrix(problem, functions, id) || functions.program[id].type == ir::Type::kInt) continue;
    const Spec& spec = problem.call.input(functions.arrays[functions.program[id].array].name);
    if (((spec.shape.back() * item_bytes(spec.dtype) % 16 == 0) & (spec.size() > 0)).surely()) return id;
  }
  return ir::kNone;
}

TensorMap staged_map(const Buffer& buffer) {
  const Shape& shape = buffer.shape;
  Pointer base = pointer_to(buffer);
  if (buffer.dtype == DType::kBool) base.dtype = DType::kUint8;
  return {.base = base,
          .shape = {product(std::span(shape).first(shape.size() - 2)), shape.rbegin()[1], shape.back()},
          .box = {1, 64, 128 / item_bytes(buffer.dtype)},
          .swizzle_bytes = 128};
}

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
    return concat("adds up the gradient of ", array.name == "bias" ? "a bias that is broadcast" : "an array that score_mod reads",
                  " in no fixed order; pass deterministic=False, or stop that gradient");
  }
  return std::nullopt;
}

int staged_item_bytes(const Problem& problem) {
  const Functions functions = functions_of(problem.call);
  const ir::Id load = staged_load(problem, functions);
  return load == ir::kNone ? 0 : static_cast<int>(item_bytes(functions.arrays[functions.program[load].array].dtype));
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

std::string PlannedFunction::source(Use use) const {
  const Call& call = problem_.call;
  if (!runs_function(call)) return {};
  return print_function(functions_, {.has_softcap = problem_.softcap.has_value(),
                                     .has_whole_blocks = call.has_input("whole_blocks"),
                                     .has_max_logit = has_max_logit(call),
                                     .has_aligned_keys = use.has_aligned_keys,
                                     .staged = use.stages ? staged_load(problem_, functions_) : ir::kNone,
                                     .experiment = static_cast<int>(call.knob("experiment", 0))});
}

Argument PlannedFunction::with_params(const Fields<Params>& params, Use use) const {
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
  if (use.stages) {
    const int array = functions_.program[staged_load(problem_, functions_)].array;
    own.set(own->staged, staged_map(plan_.buffer(functions_.arrays[array].name)));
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
