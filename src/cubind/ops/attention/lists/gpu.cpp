#include <algorithm>

#include "cubind/base/text.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/jit/module.h"
#include "cubind/ops/attention/lists/params.cuh"
#include "cubind/ops/attention/lists/problem.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention::lists {
namespace {

using ir::Id;
using ir::Kind;

std::vector<std::string> operand_names(const ir::Node& node) {
  std::vector<std::string> names;
  for (const Id operand : node.operands) names.push_back(concat("n", operand));
  return names;
}

std::string load_of(const ir::Node& node, DType dtype) {
  std::vector<std::string> arguments = operand_names(node);
  arguments.insert(arguments.begin(), concat(node.array));
  const auto as = [&](const char* element) { return concat("at.load<", element, ">(", join(arguments), ")"); };
  switch (dtype) {
    case DType::kInt8: return as("signed char");
    case DType::kInt16: return as("short");
    case DType::kInt32: return as("int");
    case DType::kInt64: return as("long long");
    case DType::kFloat16: return concat("Fp16::unpack(", as("unsigned short"), ").x");
    case DType::kBfloat16: return concat("Bf16::unpack(", as("unsigned short"), ").x");
    case DType::kFloat32: return as("float");
    default: return as("unsigned char");
  }
}

std::string value_source(const Functions& functions, const ir::Node& node) {
  switch (node.kind) {
    case Kind::kConstant: return concat(node.type == ir::Type::kFloat ? "__int_as_float(" : "(", node.bits, ")");
    case Kind::kBatch: return "at.batch";
    case Kind::kHead: return "at.head";
    case Kind::kQuery: return "query";
    case Kind::kKey: return "key";
    case Kind::kDiagonal: return "query - key";
    case Kind::kIndex: return concat("index_(n", node.operands[0], ", at.size(", node.array, ", ", node.axis, "))");
    case Kind::kLoad: return load_of(node, functions.arrays[node.array].dtype);
    default: return concat(ir::name_of(node.kind), "_(", join(operand_names(node)), ")");
  }
}

std::string values_source(const Functions& functions, std::span<const Id> roots) {
  std::string source;
  for (const Id id : functions.program.needed_by(roots)) {
    const ir::Node& node = functions.program[id];
    source += concat("    const ", ir::name_of(node.type), " n", id, " = ", value_source(functions, node), ";\n");
  }
  return source;
}

std::string bounds_source(const Problem& problem) {
  const ir::Program& program = problem.functions.program;
  std::string source;
  const auto define = [&](Id id, const auto&... parts) {
    source += concat("    const Bounds n", id, " = ", parts..., ";\n");
  };
  for (size_t at = 0; at < problem.measured.size(); ++at) {
    const Id id = problem.measured[at];
    define(id, program[id].label() == ir::Label::kColumn ? "of_keys[" : "of_queries[", at, "]");
  }
  for (const Id id : problem.steps) {
    const ir::Node& node = program[id];
    const bool is_bool = node.type == ir::Type::kBool;
    if (node.kind == Kind::kConstant) {
      define(id, "{int(", node.bits, "), int(", node.bits, ")}");
    } else if (node.kind == Kind::kDiagonal) {
      define(id, "diagonals");
    } else if (problem.is_opaque(id)) {
      define(id, "unbounded(", is_bool, ")");
    } else {
      define(id, problem.reads_longs(node) ? "bound_longs" : "ir::bound", "(Kind(", static_cast<int>(node.kind), "), ",
             is_bool, ", ", join(operand_names(node)), ")");
    }
  }
  return source;
}

Module module_of(const Problem& problem) {
  constexpr size_t kMostNodesToUnroll = 128;
  const Functions& functions = problem.functions;
  const std::span root(&functions.visible, 1);
  std::string measures;
  for (size_t at = 0; at < problem.measured.size(); ++at) {
    measures += concat("    values[", at, "] = saturated(n", problem.measured[at], ");\n");
  }
  const std::string text = concat(
      "#include \"cubind/ops/attention/lists/kernels.cuh\"\n"
      "namespace cubind::attention::lists {\nusing namespace ir;\nstruct Mask {\n"
      "  static constexpr int kBlockSize = ",
      problem.block_size, ", kMeasured = ", problem.measured.size(),
      ", kUnroll = ", functions.program.needed_by(root).size() <= kMostNodesToUnroll ? 16 : 1,
      ";\n"
      "  static __device__ __forceinline__ void measure(const Head& at, int query, int key, int* values) {\n",
      values_source(functions, problem.measured), measures,
      "  }\n"
      "  static __device__ __forceinline__ Bounds bound(const Bounds* of_queries, const Bounds* of_keys, Bounds "
      "diagonals) {\n",
      bounds_source(problem), "    return n", functions.visible,
      ";\n  }\n"
      "  static __device__ __forceinline__ bool visible(const Head& at, int query, int key) {\n",
      values_source(functions, root), "    return n", functions.visible, ";\n  }\n};\n}\n");
  return Module(Source{.text = text});
}

Fields<ListParams> params_of(const Call& call, const Problem& problem, const Expr& all_heads, Plan& plan) {
  const Expr measures = all_heads * (problem.q_blocks + problem.kv_blocks) * std::ssize(problem.measured);
  Fields<ListParams> params;
  params.set(params->measures, plan.add_scratch("measures", {{measures + 1, 2}, DType::kInt32}))
      .set(params->listed,
           plan.add_scratch("listed", {{all_heads * problem.q_blocks * problem.kv_words + 1}, DType::kInt32}))
      .set(params->whole, plan.buffer("whole_blocks"))
      .set(params->indices, plan.buffer("indices"))
      .set(params->counts, plan.buffer("counts"))
      .set(params->all_heads, all_heads)
      .set(params->batch, problem.batch)
      .set(params->heads, problem.heads)
      .set(params->q_len, problem.q_len)
      .set(params->kv_len, problem.kv_len)
      .set(params->q_blocks, problem.q_blocks)
      .set(params->kv_blocks, problem.kv_blocks)
      .set(params->kv_words, problem.kv_words)
      .set(params->max_count, problem.max_count);
  const auto entry = [](const Shape& shape, size_t at) { return at < shape.size() ? shape[at] : Expr(1); };
  for (int axis = 0; axis < kMaxBatchRank - 1; ++axis) params.set(params->mapped[axis], entry(problem.mapped, axis));
  for (size_t at = 0; at < kMaxArrays; ++at) {
    const ArrayParams& field = params->arrays[at];
    if (at >= problem.functions.arrays.size()) {
      params.clear(field);
      continue;
    }
    const Functions::Array& array = problem.functions.arrays[at];
    const Shape& shape = call.input(array.name).shape;
    const Shape strides = batch_strides({shape.begin(), shape.begin() + call.mapped_rank}, shape);
    params.set(field.data, plan.buffer(array.name));
    for (int axis = 0; axis < kMaxBatchRank - 1; ++axis) params.set(field.mapped_strides[axis], entry(strides, axis));
    for (int axis = 0; axis < ir::kMaxIndices; ++axis) params.set(field.shape[axis], entry(array.shape, axis));
  }
  return params;
}

}  // namespace

void plan_on_gpu(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Problem problem(call);
  const Module module = module_of(problem);
  const Expr all_heads = product(problem.mapped) * problem.batch * problem.heads;
  const Fields<ListParams> params = params_of(call, problem, all_heads, plan);
  const auto launch = [&](const char* kernel, const Expr& blocks) {
    const Binary binary = module.compile(concat("cubind::attention::lists::", kernel), gpu.arch, Author::kLibrary);
    plan.launch({.kernel = binary.kernel(), .grid = {blocks}, .block = {kWarps * 32}, .args = {params}});
  };
  if (!problem.measured.empty()) {
    const Expr blocks = select(problem.kv_len == 0, 0, max(problem.q_blocks, problem.kv_blocks));
    launch("measure<cubind::attention::lists::Mask>", ceil_div(all_heads * blocks, kWarps));
  }
  launch("classify<cubind::attention::lists::Mask>", all_heads * problem.q_blocks * problem.kv_words);
  launch("compact<0>", ceil_div(all_heads * problem.q_blocks, kWarps));
}

}  // namespace cubind::attention::lists
