#include "cubind/ops/attention/shared/problem.h"

#include <algorithm>
#include <cmath>

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/shared/function/functions.h"

namespace cubind::attention {
namespace {

void check_mask(const Call& call, const Sizes& sizes, Guards& guards) {
  const int64_t block_size = call.integer("block_size", 128);
  if (block_size != 64 && block_size != 128) {
    throw InvalidArgument(call.op, ": block_size is ", block_size, "; pass 64 or 128");
  }
  for (const auto& [axis, operand] : {std::pair("mask_batch", "indices"), {"sizes_batch", "kv_block_sizes"}}) {
    if (!sizes.has(axis)) continue;
    guards.require((sizes[axis] == sizes["batch"]) | (sizes[axis] == 1),
                   concat(operand, " must have the batch of q, or 1"),
                   {{"its batch", sizes[axis]}, {"batch", sizes["batch"]}});
  }
  const Expr& heads = sizes["mask_heads"];
  guards.require((heads == 1) | (heads == sizes["kv_heads"]) | (heads == sizes["heads"]),
                 "axis 1 of indices must be 1, kv_heads or heads",
                 {{"its size", heads}, {"kv_heads", sizes["kv_heads"]}, {"heads", sizes["heads"]}});
  guards.require(sizes["max_count"] < kMaxLength, "lists must be shorter than 2^29",
                 {{"max_count", sizes["max_count"]}});
  if (!sizes.has("kv_blocks")) return;
  guards.require(sizes["kv_blocks"] == ceil_div(sizes["kv_len"], block_size),
                 "the last axis of kv_block_sizes must be ceil(kv_len / block_size)",
                 {{"its size", sizes["kv_blocks"]}, {"kv_len", sizes["kv_len"]}, {"block_size", block_size}});
}

}  // namespace

std::vector<AttributeRule> with_shared_attributes(std::vector<AttributeRule> own) {
  using Floats = std::numeric_limits<float>;
  own.insert(own.end(),
             {AttributeRule::integer("block_size", 64, 128, "64 or 128"),
              AttributeRule::integer("window_left", 0, INFINITY, "0 or more, or None for no limit"),
              AttributeRule::integer("window_right", 0, INFINITY, "0 or more, or None for no limit"),
              AttributeRule::real("scale", Floats::lowest(), Floats::max(), "a number that is finite in float32"),
              AttributeRule::real("softcap", Floats::min(), Floats::max(),
                                  "a number that is above 0 and finite in float32, or None for no cap")});
  return own;
}

std::vector<OperandRule> with_shared_inputs(const Call& call, std::vector<OperandRule> own) {
  const bool is_dense = !call.has("block_size") && !call.has_input("indices") && !call.has_input("counts") &&
                        !call.has_input("kv_block_sizes");
  own.insert(
      own.end(),
      {{.name = "sinks", .axes = "heads", .dtypes = {DType::kFloat32}, .optional = true},
       {.name = "indices",
        .axes = "mask_batch mask_heads q_blocks max_count",
        .dtypes = {DType::kInt32},
        .optional = is_dense},
       {.name = "counts", .axes = "mask_batch mask_heads q_blocks", .dtypes = {DType::kInt32}, .optional = is_dense},
       {.name = "kv_block_sizes", .axes = "sizes_batch? kv_blocks", .dtypes = {DType::kInt32}, .optional = true}});
  return own;
}

OperandRule queries(std::string axes) {
  return {"q", std::move(axes), {DType::kBfloat16, DType::kFloat16, DType::kFloat32}};
}

void check_shared(const Call& call, const Sizes& sizes, Guards& guards, std::string_view layout) {
  if (call.mapped_rank >= kMaxBatchRank) {
    throw InvalidArgument(call.op, ": vmap is nested ", call.mapped_rank, " deep, and the limit is ", kMaxBatchRank - 1,
                          "; fold some of the mapped axes into one");
  }
  const Expr& heads = sizes["heads"];
  const Expr& kv_heads = sizes["kv_heads"];
  guards.require((heads == kv_heads) | ((heads > 0) & (kv_heads > 0) & (heads % max(kv_heads, 1) == 0)),
                 concat("heads must be a multiple of kv_heads; ", layout), {{"heads", heads}, {"kv_heads", kv_heads}});
  guards.require(sizes["dim"] > 0, "dim must be at least 1", {{"dim", sizes["dim"]}});
  guards.require(sizes["v_dim"] > 0, "the dim of v must be at least 1", {{"v_dim", sizes["v_dim"]}});
  guards.require((sizes["q_len"] < kMaxLength) & (sizes["kv_len"] < kMaxLength), "lengths must be below 2^29",
                 {{"q_len", sizes["q_len"]}, {"kv_len", sizes["kv_len"]}});
  if (sizes.has("max_count")) check_mask(call, sizes, guards);
}

double Problem::logit_scale() const { return scale.value_or(1 / std::sqrt(static_cast<double>(value_of(dim)))); }

Shape batch_shape_of(const Call& call, std::string_view operand) {
  const Shape& shape = call.input(operand).shape;
  const bool is_packed = is_varlen(call) && (!call.has_input("page_table") || operand == "q" || operand == "q_offsets");
  const bool lacks_batch = is_packed || is_read_by_functions(operand) || operand == "sinks" ||
                           operand.ends_with("_pages") || operand.ends_with("_scales") ||
                           (operand == "kv_block_sizes" && std::ssize(shape) == call.mapped_rank + 1);
  Shape batch(shape.begin(), shape.begin() + call.mapped_rank);
  batch.push_back(lacks_batch ? Expr(1) : shape[call.mapped_rank]);
  return batch;
}

Shape batch_strides(const Shape& batch, std::span<const Expr> shape) {
  Shape strides;
  for (size_t axis = 0; axis < batch.size(); ++axis) {
    strides.push_back(select(batch[axis] == 1, 0, product(shape.subspan(std::min(axis + 1, shape.size())))));
  }
  return strides;
}

std::optional<std::string> why_no_kernel_takes(const Problem& problem, int64_t widest_dim) {
  if (problem.dtype != DType::kBfloat16 && problem.dtype != DType::kFloat16) {
    return concat("needs bfloat16 or float16, found ", problem.dtype, "; convert the queries, keys and values");
  }
  for (const auto& [name, dim] : {std::pair("dim", problem.dim), {"the dim of v", problem.v_dim}}) {
    const std::optional<int64_t> size = dim.known();
    if (!size) return concat("needs ", name, " to be a fixed number, found ", dim);
    if (*size > widest_dim) return concat("needs ", name, " to be at most ", widest_dim, ", found ", dim);
    if (*size % 8 != 0) {
      return concat("needs ", name, " to be a multiple of 8, found ", dim, "; pad with zeros, and pass scale");
    }
  }
  return std::nullopt;
}

Problem make_problem(const Call& call, const Sizes& sizes) {
  Problem problem{.call = call,
                  .dtype = call.input("q").dtype,
                  .heads_first = call.text("layout") == "bhsd",
                  .batch = sizes.leading(),
                  .heads = sizes["heads"],
                  .kv_heads = sizes["kv_heads"],
                  .q_len = sizes["q_len"],
                  .kv_len = sizes["kv_len"],
                  .dim = sizes["dim"],
                  .v_dim = sizes["v_dim"],
                  .deterministic = call.flag("deterministic")};
  problem.batch.push_back(is_varlen(call) ? Expr(1) : sizes["batch"]);
  if (sizes.has("max_count")) {
    problem.block_size = static_cast<int>(call.integer("block_size", 128));
    problem.mask_heads = sizes["mask_heads"];
    problem.max_count = sizes["max_count"];
  }
  if (call.has("window_left")) problem.left = std::min(call.integer("window_left", 0), 2 * kMaxLength);
  if (call.has("window_right")) problem.right = std::min(call.integer("window_right", 0), 2 * kMaxLength);
  if (call.flag("causal") || !call.text("causal").empty()) problem.right = 0;
  const auto is_named = [&](std::string_view diagonal) {
    return call.text("causal") == diagonal || call.text("align") == diagonal;
  };
  // As in FlashAttention, whose offsets these are.
  const bool by_default = call.has_input("kv_offsets") && !is_named("top_left");
  const bool diagonals_differ = !is_varlen(call) || call.has_input("kv_offsets");
  problem.bottom_right =
      (problem.left || problem.right) && diagonals_differ && (is_named("bottom_right") || by_default);
  if (call.has("scale")) problem.scale = call.real("scale", 0);
  if (call.has("softcap")) problem.softcap = call.real("softcap", 0);
  return problem;
}

}  // namespace cubind::attention
