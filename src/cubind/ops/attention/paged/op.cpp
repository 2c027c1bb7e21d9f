// Declares paged_attention, and its typed entry.
#include "cubind/base/error.h"
#include "cubind/ops/attention/paged/api.h"
#include "cubind/ops/attention/paged/backends.h"
#include "cubind/ops/attention/paged/tuning.h"

namespace cubind::attention {
namespace paged {
namespace {

OperandRules operands(const Call& call) {
  const std::string batch = is_varlen(call) ? "" : "batch ";
  const std::vector floats = {DType::kBfloat16, DType::kFloat16, DType::kFloat32, DType::kFloat8E4m3};
  OperandRules operands{
      .inputs = with_shared_inputs(
          call, {queries(batch + "q_len heads dim"),
                 {.name = "k_pages", .axes = "pages page_size kv_heads dim", .dtypes = floats},
                 {.name = "v_pages", .axes = "pages page_size kv_heads v_dim", .dtype_of = "k_pages", .optional = true},
                 {.name = "page_table", .axes = "batch max_pages", .dtypes = {DType::kInt32}},
                 {.name = "kv_lengths", .axes = "batch", .dtypes = {DType::kInt32}}}),
      .outputs = {{.name = "out", .axes = batch + "q_len heads v_dim", .dtype_of = "q"}}};
  operands.inputs.insert(operands.inputs.end(),
                         {{.name = "q_offsets", .axes = "offsets", .dtypes = {DType::kInt32}, .optional = true},
                          {.name = "k_scales", .axes = "kv_heads", .dtypes = {DType::kFloat32}, .optional = true},
                          {.name = "v_scales", .axes = "kv_heads", .dtypes = {DType::kFloat32}, .optional = true}});
  for (OperandRule& input : std::span(operands.inputs).first(3)) input.takes_strides = true;
  if (call.flag("return_lse")) operands.outputs.push_back({"lse", batch + "heads q_len", {DType::kFloat32}});
  return operands;
}

void check_pools(const Call& call, Sizes& sizes, Guards& guards) {
  const DType dtype = call.input("k_pages").dtype;
  if (dtype != DType::kFloat8E4m3) {
    if (dtype != call.input("q").dtype) {
      throw InvalidArgument(call.op, ": k_pages is ", dtype, ", but q is ", call.input("q").dtype,
                            "; pass pages of q's type, or of ", DType::kFloat8E4m3);
    }
    for (const char* name : {"k_scales", "v_scales"}) {
      if (!call.has_input(name)) continue;
      throw InvalidArgument(call.op, ": ", name, " is for pages of ", DType::kFloat8E4m3, ", but k_pages is ", dtype,
                            "; leave it out");
    }
  }
  if (call.has_input("v_pages")) {
    if (!call.has("v_dim")) return;
    guards.require(sizes["v_dim"] == call.integer("v_dim", 0), "v_dim must be the last axis of v_pages, or None",
                   {{"v_dim", call.integer("v_dim", 0)}, {"that axis", sizes["v_dim"]}});
    return;
  }
  if (!call.has("v_dim")) {
    throw InvalidArgument(call.op,
                          ": v_pages is None; pass it, or pass v_dim for values that are k_pages[..., :v_dim]");
  }
  if (call.has_input("v_scales")) {
    throw InvalidArgument(call.op, ": v_pages is None, so k_scales serves the values too; leave v_scales out");
  }
  sizes.set("v_dim", call.integer("v_dim", 0));
  guards.require(sizes["v_dim"] <= sizes["dim"], "v_dim must be at most dim",
                 {{"v_dim", sizes["v_dim"]}, {"dim", sizes["dim"]}});
}

void check(const Call& call, Sizes& sizes, Guards& guards) {
  sizes.set("kv_len", sizes["max_pages"] * sizes["page_size"]);
  check_pools(call, sizes, guards);
  if (is_varlen(call)) {
    guards.require((sizes["offsets"] == sizes["batch"] + 1) & (sizes["batch"] > 0),
                   "q_offsets must have batch + 1 entries, for a batch of at least 1",
                   {{"its size", sizes["offsets"]}, {"batch", sizes["batch"]}});
  }
  guards.require(sizes["page_size"] > 0, "page_size must be at least 1", {{"page_size", sizes["page_size"]}});
  guards.require(sizes["kv_len"] < kMaxLength, "max_pages x page_size must be below 2^29",
                 {{"max_pages", sizes["max_pages"]}, {"page_size", sizes["page_size"]}});
  guards.require(sizes["q_len"] * sizes["heads"] < kMaxLength, "q_len x heads must be below 2^29",
                 {{"q_len", sizes["q_len"]}, {"heads", sizes["heads"]}});
  check_shared(call, sizes, guards,
               concat("q is read as [", is_varlen(call) ? "tokens" : "batch, q_len",
                      ", heads, dim], and k_pages as [pages, page_size, kv_heads, dim]"));
  if (!sizes.has("q_blocks")) return;
  guards.require(sizes["q_blocks"] == 1, "the mask must have one query block, as in [batch, kv_heads, 1, max_count]",
                 {{"its query blocks", sizes["q_blocks"]}});
}

/// An operand that one split cuts and another shares is copied for each shard, which the pages must never be. So the
/// batch is offered only where there is one KV head, and q has that axis.
std::vector<Independent> independent(const Call& call, const Sizes& sizes) {
  return {sizes["kv_heads"].is(1) && !is_varlen(call) ? batch_axes() : head_axes()};
}

const bool kRegistered = register_op({
    .name = "paged_attention",
    .attributes = with_shared_attributes(
        {AttributeRule::flag("return_lse"), AttributeRule::integer("v_dim", 1, kMaxLength, "1 or more")}),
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
  problem.batch.back() = sizes["batch"];
  problem.bottom_right = true;
  problem.right = 0;
  return problem;
}

}  // namespace paged

Operation paged_forward(const PagedInputs& inputs, const PagedOptions& options) {
  Call call = make_call("paged_attention", {{"q", inputs.q},
                                            {"k_pages", inputs.k_pages},
                                            {"v_pages", options.v_dim ? std::nullopt : std::optional(inputs.v_pages)},
                                            {"page_table", inputs.page_table},
                                            {"kv_lengths", inputs.kv_lengths},
                                            {"sinks", inputs.sinks},
                                            {"indices", inputs.indices},
                                            {"counts", inputs.counts},
                                            {"kv_block_sizes", inputs.kv_block_sizes},
                                            {"q_offsets", inputs.q_offsets},
                                            {"k_scales", inputs.k_scales},
                                            {"v_scales", inputs.v_scales}});
  if (inputs.indices) call.set("block_size", int64_t{options.block_size});
  call.set("window_left", options.window_left);
  call.set("scale", options.scale);
  call.set("softcap", options.softcap);
  call.set("v_dim", options.v_dim);
  call.set("return_lse", options.return_lse);
  return {std::move(call), options.backend};
}

}  // namespace cubind::attention
