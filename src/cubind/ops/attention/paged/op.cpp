// Declares paged_attention, and its typed entry.
#include "cubind/ops/attention/paged/api.h"
#include "cubind/ops/attention/paged/backends.h"
#include "cubind/ops/attention/paged/tuning.h"

namespace cubind::attention {
namespace paged {
namespace {

OperandRules operands(const Call& call) {
  const char* pages = "pages page_size kv_heads dim";
  OperandRules operands{
      .inputs = with_shared_inputs(call, {queries("batch q_len heads dim"),
                                          {.name = "k_pages", .axes = pages, .dtype_of = "q"},
                                          {.name = "v_pages", .axes = pages, .dtype_of = "q"},
                                          {.name = "page_table", .axes = "batch max_pages", .dtypes = {DType::kInt32}},
                                          {.name = "kv_lengths", .axes = "batch", .dtypes = {DType::kInt32}}}),
      .outputs = {{.name = "out", .axes = "batch q_len heads dim", .dtype_of = "q"}}};
  for (OperandRule& input : std::span(operands.inputs).first(3)) input.takes_strides = true;
  if (call.flag("return_lse")) operands.outputs.push_back({"lse", "batch heads q_len", {DType::kFloat32}});
  return operands;
}

void check(const Call& call, Sizes& sizes, Guards& guards) {
  sizes.set("kv_len", sizes["max_pages"] * sizes["page_size"]);
  sizes.set("v_dim", sizes["dim"]);
  guards.require(sizes["page_size"] > 0, "page_size must be at least 1", {{"page_size", sizes["page_size"]}});
  guards.require(sizes["kv_len"] < kMaxLength, "max_pages x page_size must be below 2^29",
                 {{"max_pages", sizes["max_pages"]}, {"page_size", sizes["page_size"]}});
  guards.require(sizes["q_len"] * sizes["heads"] < kMaxLength, "q_len x heads must be below 2^29",
                 {{"q_len", sizes["q_len"]}, {"heads", sizes["heads"]}});
  check_shared(call, sizes, guards,
               "q is read as [batch, q_len, heads, dim], and k_pages as [pages, page_size, kv_heads, dim]");
  if (!sizes.has("q_blocks")) return;
  guards.require(sizes["q_blocks"] == 1, "the mask must have one query block, as in [batch, kv_heads, 1, max_count]",
                 {{"its query blocks", sizes["q_blocks"]}});
}

/// An operand that one split cuts and another shares is copied for each shard, which the pages must never be. So the
/// batch is offered only where there is one KV head.
std::vector<Independent> independent(const Call& /*call*/, const Sizes& sizes) {
  return {sizes["kv_heads"].is(1) ? batch_axes() : head_axes()};
}

const bool kRegistered = register_op({
    .name = "paged_attention",
    .attributes = with_shared_attributes({AttributeRule::flag("return_lse")}),
    .operands = operands,
    .check = check,
    .broadcasts = true,
    .independent = independent,
    .run_cpu = run_on_cpu,
    .gpu_backends = gpu_backends(),
    .knobs = knobs(),
});

}  // namespace

Problem make_problem(const Call& call) {
  const Sizes sizes = sizes_of(call);
  Problem problem{attention::make_problem(call, sizes), sizes["pages"], sizes["page_size"], sizes["max_pages"]};
  problem.bottom_right = true;
  problem.right = 0;
  return problem;
}

}  // namespace paged

Operation paged_forward(const PagedInputs& inputs, const PagedOptions& options) {
  Call call = make_call("paged_attention", {{"q", inputs.q},
                                            {"k_pages", inputs.k_pages},
                                            {"v_pages", inputs.v_pages},
                                            {"page_table", inputs.page_table},
                                            {"kv_lengths", inputs.kv_lengths},
                                            {"sinks", inputs.sinks},
                                            {"indices", inputs.indices},
                                            {"counts", inputs.counts},
                                            {"kv_block_sizes", inputs.kv_block_sizes}});
  if (inputs.indices) call.set("block_size", int64_t{options.block_size});
  call.set("window_left", options.window_left);
  call.set("scale", options.scale);
  call.set("softcap", options.softcap);
  call.set("return_lse", options.return_lse);
  return {std::move(call), options.backend};
}

}  // namespace cubind::attention
