// Registers attention and its gradient.
#include "cubind/dispatch/op.h"

#include "cubind/ops/attention/cpu.h"
#include "cubind/ops/attention/problem.h"

namespace cubind::attention {
namespace {

/// The whole batch, and then `dims`.
Spec batched(const Problem& problem, std::span<const Expr> dims, DType dtype) {
  Spec spec{.shape = problem.batch, .dtype = dtype};
  spec.shape.insert(spec.shape.end(), dims.begin(), dims.end());
  return spec;
}

Spec batched_like(const Problem& problem, const Spec& tokens) {
  return batched(problem, std::span(tokens.shape).last(3), tokens.dtype);
}

void require_operands(const Call& call, std::initializer_list<std::string_view> names) {
  for (const std::string_view name : names) static_cast<void>(call.input(name));
}

std::vector<Operand> infer_forward(const Call& call, Guards& guards) {
  require_operands(call, {"q", "k", "v"});
  const Problem problem = make_problem(call, guards);
  return {{"out", batched_like(problem, call.input("q"))},
          {"lse", batched(problem, Shape{problem.heads, problem.q_len}, DType::kFloat32)}};
}

std::vector<Operand> infer_backward(const Call& call, Guards& guards) {
  require_operands(call, {"q", "k", "v", "out", "lse", "d_out"});
  const Problem problem = make_problem(call, guards);
  std::vector<Operand> outputs = {{"dq", batched_like(problem, call.input("q"))},
                                  {"dk", batched_like(problem, call.input("k"))},
                                  {"dv", batched_like(problem, call.input("v"))}};
  if (call.find("sinks") != nullptr) {
    outputs.push_back({"d_sinks", batched(problem, Shape{problem.heads}, DType::kFloat32)});
  }
  return outputs;
}

const bool kForwardIsRegistered = register_op({
    .name = "attention",
    .infer = infer_forward,
    .run_cpu = cpu_forward,
    .gpu_backends = {},
    .knobs = {},
    .broadcasts = true,
});

const bool kBackwardIsRegistered = register_op({
    .name = "attention.backward",
    .infer = infer_backward,
    .run_cpu = cpu_backward,
    .gpu_backends = {},
    .knobs = {},
    .broadcasts = true,
});

}  // namespace
}  // namespace cubind::attention
