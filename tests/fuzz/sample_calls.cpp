#include "sample_calls.h"

#include <algorithm>
#include <cstring>
#include <random>

#include "cubind/dispatch/dispatch.h"

namespace cubind::fuzz {
namespace {

using enum DType;
using namespace std::string_literals;

/// The call of `op` that takes what `first` gives, after the inputs of `before`.
Call following(const Call& first, std::string op, std::vector<Operand> before) {
  Call call{.op = std::move(op), .inputs = std::move(before), .attributes = first.attributes};
  for (const Operand& output : infer_outputs(first)) call.inputs.push_back(output);
  return call;
}

void add_attention(std::vector<Call>& calls) {
  const Spec kv{{1, 67, 1, 5}, kBfloat16};
  const Call forward{.op = "attention",
                     .inputs = {{"q", {{1, 66, 2, 5}, kBfloat16}},
                                {"k", kv},
                                {"v", kv},
                                {"sinks", {{2}}},
                                {"indices", {{1, 1, 2, 3}, kInt32}},
                                {"counts", {{1, 1, 2}, kInt32}},
                                {"q_segment_ids", {{1, 66}, kInt32}},
                                {"kv_segment_ids", {{1, 67}, kInt32}}},
                     .attributes = {{"block_size", int64_t{64}},
                                    {"causal", "bottom_right"s},
                                    {"window_left", int64_t{40}},
                                    {"softcap", 3.0},
                                    {"deterministic", true}}};
  const Spec head{{2, 2, 9, 17}, kFloat16};
  const Call dense{.op = "attention",
                   .inputs = {{"q", head}, {"k", head}, {"v", head}, {"kv_lengths", {{2}, kInt32}}},
                   .attributes = {{"layout", "bhsd"s}, {"scale", 0.5}, {"window_right", int64_t{2}}}};
  for (const Call& call : {forward, dense}) {
    calls.push_back(call);
    calls.push_back(following(call, "attention.backward", call.inputs));
    calls.back().inputs.push_back({"d_out", calls.back().input("out")});
  }
  const Call gathered{.op = "gather_attention",
                      .inputs = {{"q", {{2, 3, 2, 5}, kBfloat16}}, {"k", kv}, {"indices", {{2, 3, 1, 4}, kInt32}}},
                      .attributes = {{"block_size", int64_t{3}}, {"v_dim", int64_t{4}}, {"causal", "bottom_right"s}}};
  calls.push_back(gathered);
  calls.push_back(following(gathered, "gather_attention.backward", gathered.inputs));
  calls.back().inputs.push_back({"d_out", calls.back().input("out")});
  const Spec pages{{3, 5, 2, 7}, kFloat16};
  calls.push_back({.op = "paged_attention",
                   .inputs = {{"q", {{3, 2, 4, 7}, kFloat16}},
                              {"k_pages", pages},
                              {"v_pages", pages},
                              {"page_table", {{3, 4}, kInt32}},
                              {"kv_lengths", {{3}, kInt32}}},
                   .attributes = {{"return_lse", true}, {"window_left", int64_t{6}}}});
}

void add_casts(std::vector<Call>& calls) {
  const Spec x{{2, 35, 38}, kBfloat16};
  const Spec matrix{{35, 38}};
  for (const auto& [direction, layout] : {std::pair("rowwise"s, "swizzled"s), {"colwise", "padded"}}) {
    const Call cast{.op = "mxfp8.quantize",
                    .inputs = {{"x", x}},
                    .attributes = {{"direction", direction}, {"scale_layout", layout}}};
    const std::vector<Operand> pair = infer_outputs(cast);
    calls.push_back(cast);
    calls.push_back({"mxfp8.dequantize", {{"data", pair[0].spec}, {"scales", pair[1].spec}}, cast.attributes});
  }
  calls.push_back({.op = "mxfp8.quantize",
                   .inputs = {{"x", matrix}},
                   .attributes = {{"direction", "both"s}, {"block_2d", true}, {"format", "e5m2"s}}});
  calls.push_back(
      {.op = "mxfp8.quantize_gradient",
       .inputs = {{"g", {{35, 19}}}, {"x", matrix}, {"group_sizes", {{3}, kInt32}}},
       .attributes = {{"direction", "both"s}, {"activation", "silu"s}, {"gated", true}, {"return_dbias", true}}});
  calls.push_back({.op = "mxfp8.quantize_norm",
                   .inputs = {{"x", matrix}, {"gamma", {{38}}}, {"beta", {{38}}}},
                   .attributes = {{"kind", "layer"s}, {"epsilon", 1e-5}, {"return_stats", true}}});
}

void add_products(std::vector<Call>& calls) {
  calls.push_back({.op = "mxfp8.matmul",
                   .inputs = {{"a_data", {{2, 7, 37}, kFloat8E4m3}},
                              {"a_scales", {{2, 7, 2}, kFloat8E8m0}},
                              {"b_data", {{2, 37, 19}, kFloat8E5m2}},
                              {"b_scales", {{2, 2, 19}, kFloat8E8m0}}},
                   .attributes = {{"b_direction", "colwise"s}, {"dtype", "float32"s}}});
  calls.push_back({.op = "fp8.matmul",
                   .inputs = {{"a_data", {{2, 7, 137}, kFloat8E4m3}},
                              {"a_scales", {{2, 7, 2}, kFloat32}},
                              {"b_data", {{19, 137}, kFloat8E4m3}},
                              {"b_scales", {{1, 2}, kFloat32}}},
                   .attributes = {{"b_block_2d", true}}});
  calls.push_back(
      {.op = "grouped.matmul",
       .inputs = {{"x", {{9, 7}, kBfloat16}}, {"w", {{3, 5, 7}, kBfloat16}}, {"group_sizes", {{3}, kInt32}}}});
  calls.push_back({.op = "moe",
                   .inputs = {{"x", {{9, 7}, kBfloat16}},
                              {"w_in", {{3, 10, 7}, kBfloat16}},
                              {"w_out", {{3, 7, 5}, kBfloat16}},
                              {"experts", {{9, 2}, kInt32}},
                              {"weights", {{9, 2}, kFloat32}}},
                   .attributes = {{"return_hidden", true}}});
  const Spec table{{3, 64}};
  calls.push_back(
      {.op = "mxfp8.mla_q_projection",
       .inputs = {{"x", {{3, 32}, kBfloat16}}, {"w", {{192, 32}, kBfloat16}}, {"cos", table}, {"sin", table}}});
}

/// Floats are of a moderate size, so that results are numbers.
void fill_input(const std::string& name, DType dtype, std::vector<uint8_t>& bytes) {
  std::minstd_rand generator(name.size() + bytes.size());
  const auto width = static_cast<size_t>(item_bytes(dtype));
  for (size_t at = 0; at < bytes.size(); at += width) {
    const auto bits = static_cast<uint32_t>(generator());
    std::memcpy(&bytes[at], &bits, width);
    if (dtype == kInt32) {
      constexpr std::array<int32_t, 8> kIntegers = {0, 1, 1, 2, 3, 13, -1, INT32_MAX};
      std::memcpy(&bytes[at], &kIntegers[bits / 64 % kIntegers.size()], width);
    } else {
      uint8_t& top = bytes[at + width - 1];
      top = dtype == kFloat8E8m0 ? 125 + top % 4 : (bits >> 9 & 0x81) | 0x3E;
    }
  }
}

}  // namespace

std::vector<Call> sample_calls() {
  std::vector<Call> calls;
  add_attention(calls);
  add_casts(calls);
  add_products(calls);
  return calls;
}

std::vector<std::string> outputs_on_cpu(const Call& call, uint8_t poison) {
  std::vector<Operand> operands = call.inputs;
  for (const Operand& output : infer_outputs(call)) operands.push_back(output);
  std::vector<std::vector<int64_t>> shapes(operands.size());
  std::vector<std::vector<uint8_t>> memory(operands.size());
  std::vector<Tensor> tensors;
  for (size_t at = 0; at < operands.size(); ++at) {
    const auto& [name, spec] = operands[at];
    for (const Expr& size : spec.shape) shapes[at].push_back(size.evaluate({}));
    memory[at].assign(spec.bytes().evaluate({}), poison);
    if (at < call.inputs.size()) fill_input(name, spec.dtype, memory[at]);
    tensors.push_back({memory[at].data(), spec.dtype, shapes[at]});
  }
  run_on_cpu(call, tensors);
  std::vector<std::string> outputs;
  for (const auto& bytes : std::span(memory).subspan(call.inputs.size()))
    outputs.emplace_back(bytes.begin(), bytes.end());
  return outputs;
}

}  // namespace cubind::fuzz
