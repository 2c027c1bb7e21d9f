// Declares attention and its gradient, and their typed entries.
#include "cubind/base/error.h"
#include "cubind/base/hash.h"
#include "cubind/dispatch/gradient.h"
#include "cubind/dispatch/tunings.h"
#include "cubind/ops/attention/shared/function/functions.h"
#include "cubind/ops/attention/shared/problem.h"
#include "cubind/ops/attention/sparse/api.h"
#include "cubind/ops/attention/sparse/backends.h"

namespace cubind::attention {
namespace {

std::vector<AttributeRule> attributes() {
  const std::vector<std::string> diagonals = {"top_left", "bottom_right"};
  return with_shared_attributes(with_function_attributes({
      AttributeRule::choice("causal", diagonals, AttributeRule::Kind::kFlagOrChoice),
      // False says that the caller named none. A stored call may lack it, and then has its window at the top left.
      AttributeRule::choice("align", diagonals, AttributeRule::Kind::kFlagOrChoice),
      AttributeRule::choice("layout", {"bshd", "bhsd"}),
      AttributeRule::flag("deterministic"),
      AttributeRule::flag("return_max_logit"),
  }));
}

OperandRules forward_operands(const Call& call) {
  const bool has_offsets = is_varlen(call) || call.has_input("kv_offsets");
  const std::string batch = has_offsets ? "" : "batch ";
  const auto rows = [&](std::string_view length, std::string_view heads, std::string_view dim) {
    return call.text("layout") == "bhsd" ? concat(batch, heads, " ", length, " ", dim)
                                         : concat(batch, length, " ", heads, " ", dim);
  };
  const auto ids = [&](const char* name, const char* axes) {
    return OperandRule{.name = name,
                       .axes = axes,
                       .dtypes = {DType::kInt32},
                       .optional = true,
                       .hint = "if the lengths differ, segment_ids is a pair, for q and for kv"};
  };
  OperandRules rules = {.inputs = with_shared_inputs(
                            call, {queries(rows("q_len", "heads", "dim")),
                                   {.name = "k", .axes = rows("kv_len", "kv_heads", "dim"), .dtype_of = "q"},
                                   {.name = "v", .axes = rows("kv_len", "kv_heads", "v_dim"), .dtype_of = "q"},
                                   {.name = "kv_lengths", .axes = "batch", .dtypes = {DType::kInt32}, .optional = true},
                                   ids("q_segment_ids", "batch q_len"),
                                   ids("kv_segment_ids", "batch kv_len")}),
                        .outputs = {{.name = "out", .axes = rows("q_len", "heads", "v_dim"), .dtype_of = "q"},
                                    {.name = "lse", .axes = batch + "heads q_len", .dtypes = {DType::kFloat32}}}};
  rules.inputs.push_back({.name = "q_offsets", .axes = "offsets", .dtypes = {DType::kInt32}, .optional = !has_offsets});
  rules.inputs.push_back({.name = "kv_offsets", .axes = "offsets", .dtypes = {DType::kInt32}, .optional = true});
  rules.inputs = with_function_inputs(call, std::move(rules.inputs));
  if (has_functions(call) && call.has_input("indices")) {
    rules.inputs.push_back({.name = "whole_blocks",
                            .axes = "mask_batch mask_heads q_blocks kv_words",
                            .dtypes = {DType::kInt32},
                            .optional = true});
  }
  if (call.flag("return_max_logit")) {
    rules.outputs.push_back({.name = "max_logit", .axes = batch + "heads", .dtypes = {DType::kFloat32}});
  }
  if (has_offsets)
    rules.inputs.front().hint = "with q_offsets, the tokens of all sequences lie on one axis, with no batch";
  return rules;
}

/// Views are read in place. With heads first, out lies as q does, since such callers mostly transpose both.
OperandRules strided_operands(const Call& call) {
  OperandRules rules = forward_operands(call);
  for (OperandRule& input : std::span(rules.inputs).first(3)) input.takes_strides = true;
  rules.outputs.front().takes_strides = true;  // As an input of the backward pass.
  if (call.text("layout") == "bhsd") rules.outputs.front().order_of = "q";
  return rules;
}

OperandRules backward_operands(const Call& call) {
  auto [inputs, results] = strided_operands(call);
  std::vector<OperandRule> gradients;
  for (const OperandRule& input : std::span(inputs).first(3)) {
    gradients.push_back({.name = "d" + input.name,
                         .axes = input.axes,
                         .dtype_of = "q",
                         .order_of = input.name,
                         .gradient_of = input.name});
  }
  if (call.has_input("sinks")) {
    gradients.push_back({.name = "d_sinks",
                         .axes = is_varlen(call) ? "heads" : "batch heads",
                         .dtypes = {DType::kFloat32},
                         .gradient_of = "sinks"});
  }
  for (OperandRule& result : std::span(results).first(2)) {
    inputs.push_back(result);
    result.optional = result.name == "lse";
    result.name.insert(0, "d_");
    inputs.push_back(result);
  }
  return {std::move(inputs), with_function_gradients(call, std::move(gradients))};
}

void check_diagonal(const Call& call, const Sizes& sizes, Guards& guards) {
  const std::string of_causal = call.text("causal");
  const std::string of_align = call.text("align");
  if (!of_causal.empty() && !of_align.empty() && of_causal != of_align) {
    throw InvalidArgument(call.op, ": causal and align name different diagonals; name the same, or only one");
  }
  const bool causal = call.flag("causal");
  const bool has_window = call.has("align") && (call.has("window_left") || call.has("window_right"));
  if (!of_causal.empty() || !of_align.empty() || !(causal || has_window)) return;
  guards.require(sizes["q_len"] == sizes["kv_len"],
                 concat(causal ? "causal=True" : "window", " is ambiguous when the lengths differ; as ",
                        causal ? "causal or align" : "align",
                        ", pass \"top_left\" to align the first query with the first key, or \"bottom_right\" to align "
                        "the last with the last"),
                 {{"q_len", sizes["q_len"]}, {"kv_len", sizes["kv_len"]}});
}

void check_offsets(const Call& call, const Sizes& sizes, Guards& guards) {
  for (const auto& [operand, name] :
       {std::pair("indices", "a mask"), {"kv_lengths", "kv_lengths"}, {"q_segment_ids", "segment_ids"}}) {
    if (!call.has_input(operand)) continue;
    throw InvalidArgument(call.op, ": q_offsets cannot be combined with ", name,
                          "; give q, k and v a batch of 1, and pass the sequences as segment_ids");
  }
  guards.require((sizes["offsets"] > 0) & (sizes["offsets"] < kMaxLength),
                 "q_offsets must have one entry more than there are sequences, and fewer than 2^29",
                 {{"entries", sizes["offsets"]}});
  if (call.has_input("kv_offsets")) return;
  guards.require(sizes["q_len"] == sizes["kv_len"], "q and k have different numbers of tokens; pass kv_offsets too",
                 {{"q_len", sizes["q_len"]}, {"kv_len", sizes["kv_len"]}});
}

void check(const Call& call, Sizes& sizes, Guards& guards) {
  if (is_varlen(call)) check_offsets(call, sizes, guards);
  const std::string_view batch = is_varlen(call) ? "" : "batch, ";
  check_shared(call, sizes, guards,
               call.text("layout") == "bhsd"
                   ? concat("q and k are read as [", batch, "heads, len, dim]")
                   : concat("q and k are read as [", batch, "len, heads, dim], unless you pass layout=\"bhsd\""));
  if (call.has_input("q_segment_ids") != call.has_input("kv_segment_ids")) {
    throw InvalidArgument(call.op, ": segment_ids has only one of its two arrays; pass those of both q and kv");
  }
  if (sizes.has("q_blocks")) {
    const int64_t block_size = call.integer("block_size", 128);
    guards.require(sizes["q_blocks"] == ceil_div(sizes["q_len"], block_size),
                   "indices must have one list for each of the ceil(q_len / block_size) query blocks",
                   {{"its lists", sizes["q_blocks"]}, {"q_len", sizes["q_len"]}, {"block_size", block_size}});
  }
  if (sizes.has("kv_words")) {
    guards.require(sizes["kv_words"] == ceil_div(sizes["kv_len"], 32 * call.integer("block_size", 128)),
                   "whole_blocks must have a bit for each KV block",
                   {{"its words", sizes["kv_words"]}, {"kv_len", sizes["kv_len"]}});
  }
  check_diagonal(call, sizes, guards);
  check_functions(call, sizes, guards);
}

/// Calls that run the same kernels share a key: the layout and the scale are left out, and the band has one spelling.
std::vector<std::string> tuning_key(const Call& call) {
  const Problem p = make_problem(call);
  std::vector<std::string> key = {concat(p.dtype),           concat("batch=", join(p.batch, "x")),
                                  concat("heads=", p.heads), concat("kv_heads=", p.kv_heads),
                                  concat("q_len=", p.q_len), concat("kv_len=", p.kv_len),
                                  concat("dim=", p.dim)};
  if (!p.v_dim.same_as(p.dim)) key.push_back(concat("v_dim=", p.v_dim));
  if (p.has_mask()) {
    key.push_back(concat("block_size=", p.block_size, ", mask_heads=", p.mask_heads, ", max_count=", p.max_count));
  }
  if (p.left) key.push_back(concat("left=", *p.left));
  if (p.right) key.push_back(concat("right=", *p.right));
  if (p.bottom_right) key.emplace_back("bottom_right");
  if (p.softcap) key.emplace_back("softcap");
  Attributes others = call.attributes;
  for (const char* name :
       {"layout", "scale", "softcap", "block_size", "causal", "align", "window_left", "window_right"}) {
    others.erase(name);
  }
  if (call.op == "attention") others.erase("gradients");
  for (const char* name : {"score_mod", "mask_mod"}) {
    if (call.has(name)) others[name] = to_hex(digest_of(std::get<std::string>(others[name]))).substr(0, 12);
  }
  std::ranges::move(attribute_key(others), std::back_inserter(key));
  for (const char* name :
       {"kv_block_sizes", "kv_lengths", "q_segment_ids", "sinks", "q_offsets", "kv_offsets", "bias"}) {
    if (call.has_input(name)) key.emplace_back(name);
  }
  return key;
}

bool register_pass(Op op) {
  op.attributes = attributes();
  op.check = check;
  op.broadcasts = true;
  op.independent = [](const Call& call, const Sizes& /*sizes*/) {
    return where_functions_allow(call,
                                 is_varlen(call) ? std::vector{head_axes()} : std::vector{batch_axes(), head_axes()});
  };
  op.knobs = sm90_knobs();
  op.tuning_key = tuning_key;
  return register_op(std::move(op));
}

const bool kRegistered = register_pass({.name = "attention",
                                        .operands = strided_operands,
                                        .backward = "attention.backward",
                                        .run_cpu = cpu_forward,
                                        .gpu_backends = {sm90_forward(), portable_forward()}}) &&
                         register_pass({.name = "attention.backward",
                                        .operands = backward_operands,
                                        .run_cpu = cpu_backward,
                                        .gpu_backends = {sm90_backward(), portable_backward()}});

Call forward_call(const Inputs& inputs, const Options& options) {
  Call call = make_call("attention", {{"q", inputs.q},
                                      {"k", inputs.k},
                                      {"v", inputs.v},
                                      {"sinks", inputs.sinks},
                                      {"indices", inputs.indices},
                                      {"counts", inputs.counts},
                                      {"kv_block_sizes", inputs.kv_block_sizes},
                                      {"kv_lengths", inputs.kv_lengths},
                                      {"q_segment_ids", inputs.q_segment_ids},
                                      {"kv_segment_ids", inputs.kv_segment_ids},
                                      {"q_offsets", inputs.q_offsets},
                                      {"kv_offsets", inputs.kv_offsets},
                                      {"bias", inputs.bias},
                                      {"seed", inputs.seed},
                                      {"whole_blocks", inputs.whole_blocks},
                                      {"q_sequences", inputs.q_sequences},
                                      {"q_positions", inputs.q_positions},
                                      {"kv_positions", inputs.kv_positions}});
  add_function(call, "score", options.score_mod, inputs.score_arrays);
  add_function(call, "mask", options.mask_mod, inputs.mask_arrays);
  if (options.dropout != 0) call.set("dropout", options.dropout);
  if (options.gradients != 0) call.set("gradients", int64_t{options.gradients});
  if (options.return_max_logit) call.set("return_max_logit", true);
  const auto diagonal = [](auto value) {
    return static_cast<int>(value) == 0 ? Attribute(false) : spell(value, {"", "top_left", "bottom_right"});
  };
  if (inputs.indices) call.set("block_size", int64_t{options.block_size});
  call.set("causal", diagonal(options.causal));
  call.set("align", diagonal(options.align));
  call.set("window_left", options.window_left);
  call.set("window_right", options.window_right);
  call.set("scale", options.scale);
  call.set("softcap", options.softcap);
  call.set("layout", spell(options.layout, {"bshd", "bhsd"}));
  call.set("deterministic", options.deterministic);
  return call;
}

}  // namespace

Operation forward(const Inputs& inputs, const Options& options) {
  return {forward_call(inputs, options), options.backend};
}

Operation backward(const Inputs& inputs, const Options& options, bool has_d_lse) {
  return {backward_call(forward_call(inputs, options), has_d_lse ? 2 : 1), options.backend};
}

}  // namespace cubind::attention
