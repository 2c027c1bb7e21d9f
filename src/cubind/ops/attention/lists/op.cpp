// Declares attention.lists, which finds the blocks in which a mask function shows any key, and those where it shows
// all.
#include <algorithm>

#include "cubind/base/error.h"
#include "cubind/ops/attention/lists/api.h"
#include "cubind/ops/attention/lists/problem.h"
#include "cubind/ops/attention/shared/problem.h"

namespace cubind::attention::lists {
namespace {

OperandRules list_operands(const Call& call) {
  const auto output = [](const char* name, const char* last_axis) {
    return OperandRule{
        .name = name, .axes = concat("batch heads q_blocks ", last_axis), .dtypes = {DType::kInt32}, .is_exact = true};
  };
  return {.inputs = with_function_inputs(call, {{"extent", "batch heads q_len kv_len 0", {DType::kInt32}}}),
          .outputs = {output("indices", "max_count"), output("counts", ""), output("whole_blocks", "kv_words")}};
}

void check_lists(const Call& call, Sizes& sizes, Guards& guards) {
  const int64_t block_size = call.integer("block_size", 128);
  if (block_size != 64 && block_size != 128) {
    throw InvalidArgument(call.op, ": block_size is ", block_size, "; pass 64 or 128");
  }
  if (call.mapped_rank >= kMaxBatchRank) {
    throw InvalidArgument(call.op, ": vmap is nested ", call.mapped_rank, " deep, and the limit is ",
                          kMaxBatchRank - 1);
  }
  guards.require((sizes["q_len"] < kMaxLength) & (sizes["kv_len"] < kMaxLength), "lengths must be below 2^29",
                 {{"q_len", sizes["q_len"]}, {"kv_len", sizes["kv_len"]}});
  check_functions(call, sizes, guards);
  if (functions_of(call).visible == ir::kNone) throw InvalidArgument(call.op, ": it needs mask_mod or a bias of bools");
  sizes.set("q_blocks", ceil_div(sizes["q_len"], block_size));
  sizes.set("kv_blocks", ceil_div(sizes["kv_len"], block_size));
  sizes.set("kv_words", ceil_div(sizes["kv_len"], 32 * block_size));
  sizes.set("max_count", call.has("max_count") ? Expr(call.integer("max_count", 0)) : sizes["kv_blocks"]);
}

std::optional<std::string> why_no_lists(const Call& /*call*/, const DeviceInfo& gpu) { return why_too_old(gpu, 80); }

// A function is always compiled at run time, so both backends have the same kernels.
const bool kListsRegistered = register_op({
    .name = "attention.lists",
    .attributes = {AttributeRule::choice("mask_mod", {}), AttributeRule::integer("block_size", 64, 128, "64 or 128"),
                   AttributeRule::integer("max_count", 0, kMaxLength - 1, "a count below 2^29")},
    .operands = list_operands,
    .check = check_lists,
    .broadcasts = true,
    .run_cpu = run_on_cpu,
    .gpu_backends = {{"tuned", why_no_lists, plan_on_gpu}, {"portable", why_no_lists, plan_on_gpu}},
});

}  // namespace

Problem::Problem(const Call& call)
    : functions(functions_of(call)), block_size(static_cast<int>(call.integer("block_size", 128))) {
  const Sizes sizes = sizes_of(call);
  mapped = sizes.leading();
  batch = sizes["batch"];
  heads = sizes["heads"];
  q_len = sizes["q_len"];
  kv_len = sizes["kv_len"];
  q_blocks = sizes["q_blocks"];
  kv_blocks = sizes["kv_blocks"];
  kv_words = sizes["kv_words"];
  max_count = sizes["max_count"];

  const ir::Program& program = functions.program;
  std::vector<bool> is_needed(program.size());
  is_needed[functions.visible] = true;
  for (ir::Id id = functions.visible; id >= 0; --id) {
    if (!is_needed[id]) continue;
    const bool is_measured = program[id].label() <= ir::Label::kColumn && program[id].kind != ir::Kind::kConstant;
    (is_measured ? measured : steps).push_back(id);
    if (is_measured || is_opaque(id)) continue;
    for (const ir::Id operand : program[id].operands) is_needed[operand] = true;
  }
  std::ranges::reverse(steps);
}

bool Problem::is_opaque(ir::Id step) const {
  const ir::Node& node = functions.program[step];
  const auto is_float = [&](ir::Id operand) { return functions.program[operand].type == ir::Type::kFloat; };
  return node.kind == ir::Kind::kLoad || std::ranges::any_of(node.operands, is_float);
}

}  // namespace cubind::attention::lists

namespace cubind::attention {

Operation block_lists(const Spec& extent, const std::vector<Spec>& mask_arrays, const ListOptions& options) {
  Call call = make_call("attention.lists", {{"extent", extent}});
  add_function(call, "mask", options.mask_mod, mask_arrays);
  call.set("block_size", int64_t{options.block_size});
  call.set("max_count", options.max_count);
  return {std::move(call), options.backend};
}

}  // namespace cubind::attention
