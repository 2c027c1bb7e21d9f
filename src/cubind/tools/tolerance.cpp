#include "cubind/tools/tolerance.h"

#include <algorithm>

#include "cubind/dispatch/op.h"

namespace cubind {
namespace {

struct OutputFormat {
  std::optional<size_t> scales;
  bool is_exact = false;
  bool is_scales = false;
  bool sums_fp8 = false;
};

bool is_fp8(DType dtype) { return item_bytes(dtype) == 1 && !is_integer(dtype); }

OutputFormat format_of(const std::optional<Call>& call, std::span<const Tensor> outputs, size_t at) {
  if (!call) {
    const bool has_scales = at + 1 < outputs.size() && outputs[at + 1].dtype == DType::kFloat8E8m0 &&
                            outputs[at].dtype != DType::kFloat8E8m0;
    return {has_scales ? std::optional(at + 1) : std::nullopt, is_fp8(outputs[at].dtype)};
  }
  const std::vector<OperandRule> rules = operands_of(*call).outputs;
  const auto scales = std::ranges::find(rules, rules.at(at).scales, &OperandRule::name);
  return {scales == rules.end() ? std::nullopt : std::optional<size_t>(scales - rules.begin()), rules[at].is_exact,
          std::ranges::count(rules, rules[at].name, &OperandRule::scales) > 0, rules[at].sums_fp8};
}

/// Below the normal numbers there are fewer bits, and in any type but fp16 a GPU may flush to zero.
double underflow_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat16: return 0x1p-24;
    case DType::kFloat8E4m3: return 0x1p-6;
    case DType::kFloat8E5m2: return 0x1p-14;
    case DType::kFloat8E8m0: return 0x1p-127;
    case DType::kFloat64:
    case DType::kComplex128: return 0x1p-1022;
    default: return 0x1p-126;
  }
}

}  // namespace

double rounding_error_of(DType dtype) {
  if (is_integer(dtype)) return 0;
  // Tensor cores round the sums of narrow inputs more coarsely than fp32 does.
  if (is_fp8(dtype)) return 0x1p-9;
  if (dtype == DType::kBfloat16) return 0x1p-5;
  if (dtype == DType::kFloat16) return 0x1p-8;
  return dtype == DType::kFloat64 || dtype == DType::kComplex128 ? 0x1p-30 : 0x1p-13;
}

std::vector<Tolerance> tuning_tolerances(const std::optional<Call>& call, std::span<const Tensor> inputs,
                                         std::span<const Tensor> outputs, std::optional<double> relative) {
  const bool has_narrow_input = std::ranges::any_of(
      inputs, [](const Tensor& input) { return !is_integer(input.dtype) && item_bytes(input.dtype) < 4; });
  std::vector<Tolerance> tolerances;
  for (const Tensor& output : outputs) {
    const OutputFormat format = format_of(call, outputs, tolerances.size());
    const DType dtype = output.dtype;
    if (relative || format.is_exact) {
      tolerances.push_back({.relative = relative.value_or(0)});
    } else if (is_fp8(dtype) || format.is_scales) {
      const int64_t size = output.spec().size().evaluate({});
      // The shares are those of the fused casts' contract. Beside a block's largest value, the smallest codes of E5M2
      // are finer than the rounding of a sum in fp32. A value that saturates under one scale does not under the next.
      tolerances.push_back(
          {.negligible = dtype == DType::kFloat8E5m2 ? 0.125 : 0,
           .adjacent_codes = dtype == DType::kFloat8E8m0 || format.is_scales ? 1 + size / 5000 : 2 + size / 500,
           .scales = format.scales,
           .rescaled_steps = 2});
    } else {
      const bool is_coarse = has_narrow_input && (dtype == DType::kFloat32 || dtype == DType::kComplex64);
      tolerances.push_back({.relative = rounding_error_of(is_coarse ? DType::kFloat8E4m3 : dtype)});
    }
  }
  return tolerances;
}

std::vector<Tolerance> checking_tolerances(const std::optional<Call>& call, std::span<const Tensor> outputs,
                                           std::optional<double> relative, std::optional<double> absolute,
                                           double floor) {
  std::vector<Tolerance> tolerances;
  for (const Tensor& output : outputs) {
    const OutputFormat format = format_of(call, outputs, tolerances.size());
    if ((is_fp8(output.dtype) || format.is_scales) && !relative && !absolute) {
      tolerances.push_back({.adjacent_codes = 1 + output.spec().size().evaluate({}) / 100, .scales = format.scales});
    } else {
      // A step of E4M3 is up to an eighth of a term, and a term may be above the typical sum.
      const double usual = format.sums_fp8 ? 0.25 : rounding_error_of(output.dtype);
      tolerances.push_back({.relative = relative.value_or(std::max(floor, usual)),
                            .absolute = absolute,
                            .negligible = absolute || relative == 0.0 ? 0 : underflow_of(output.dtype)});
    }
  }
  return tolerances;
}

}  // namespace cubind
