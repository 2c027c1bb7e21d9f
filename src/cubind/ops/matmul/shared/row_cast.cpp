#include "cubind/ops/matmul/shared/row_cast.h"

#include <algorithm>
#include <cmath>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/ops/matmul/shared/cpu.h"

namespace cubind::mxfp8 {
namespace {

constexpr const char* kCastData = "a_data";
constexpr const char* kCastScales = "a_scales";

int terms_of_block(Scaling scaling) { return scaling == Scaling::kMx ? kBlock : kWideBlock; }

void point_to_cast(Factor& a) {
  a.data.name = kCastData;
  a.dtype = DType::kFloat8E4m3;
}

}  // namespace

OperandRule wide_rule(const std::string& hint) {
  return {.name = "a", .axes = "... m k", .dtypes = {DType::kBfloat16, DType::kFloat32, DType::kFloat16}, .hint = hint};
}

Factor wide_factor(const Call& call, const Sizes& sizes, Scaling scaling) {
  Factor a{.name = "a",
           .data = batched_input(call, sizes, "a"),
           .dtype = call.input("a").dtype,
           .scaling = scaling,
           .lines = sizes["m"],
           .grid = {sizes["m"], ceil_div(sizes["k"], terms_of_block(scaling))}};
  a.scales = a.data;
  a.scales->name = kCastScales;
  return a;
}

Fields<RowCast> cast_into_scratch(Product& problem, Plan& plan) {
  Factor& a = problem.a;
  const Expr rows = a.data.matrices * a.lines;
  const DType scale_dtype = a.scaling == Scaling::kMx ? DType::kFloat8E8m0 : DType::kFloat32;
  Fields<RowCast> to;
  to.set(to->from, plan.buffer(a.data.name)).set(to->type, packed_type(a.dtype));
  to.set(to->data, plan.add_scratch(kCastData, {{rows, problem.k}, DType::kFloat8E4m3}));
  to.set(to->scales, plan.add_scratch(kCastScales, {{rows, a.grid.blocks}, scale_dtype}));
  point_to_cast(a);
  return to.set(to->rows, rows).set(to->k, problem.k);
}

void launch_cast(Product& problem, const DeviceInfo& gpu, Plan& plan, bool programmatic) {
  const Factor& a = problem.a;
  const Expr runs = a.data.matrices * a.lines * a.grid.blocks * (terms_of_block(a.scaling) / kCastRun);
  const char* kernel = a.scaling == Scaling::kMx ? "cast_rows_to_mxfp8" : "cast_rows_to_fp8";
  plan.launch({.kernel = portable_binary("matmul/shared", kernel, gpu.arch).kernel(),
               .grid = {ceil_div(runs, kCastThreads)},
               .block = {kCastThreads},
               .programmatic = programmatic,
               .args = {cast_into_scratch(problem, plan)}});
}

void cast_and_multiply_on_cpu(Product problem, HostTensors tensors) {
  Factor& a = problem.a;
  if (!a.is_wide()) return multiply_on_cpu(problem, tensors);
  const Index rows = value_of(a.data.matrices * a.lines);
  const Index k = value_of(problem.k);
  const Index blocks = value_of(a.grid.blocks);
  const int terms = terms_of_block(a.scaling);
  const void* wide = tensors.get(a.data.name);
  // None is empty, since scales at a null pointer would mean bf16 data.
  std::vector<uint8_t> data(rows * k + 1);
  std::vector<uint8_t> codes(rows * blocks + 1);
  std::vector<float> scales(rows * blocks + 1);
  parallel_for(rows, [&](Index row) {
    std::array<float, kWideBlock> values{};
    for (Index block = 0; block < blocks; ++block) {
      const Index start = row * k + block * terms;
      const Index count = std::min<Index>(terms, k - block * terms);
      float largest = 0;
      for (Index at = 0; at < count; ++at) {
        values[at] = float_at(wide, a.dtype, start + at);
        largest = std::max(largest, std::abs(values[at]));
      }
      const cubind::fp8::Scale scale = scale_of_cast(largest, terms);
      for (Index at = 0; at < count; ++at) {
        data[start + at] = static_cast<uint8_t>(encode(values[at] * scale.inverse, Format::kE4m3));
      }
      codes[row * blocks + block] = static_cast<uint8_t>(scale_code(largest, Format::kE4m3));
      scales[row * blocks + block] = scale.value;
    }
  });
  tensors.add(kCastData, data.data());
  tensors.add(kCastScales, a.scaling == Scaling::kMx ? static_cast<void*>(codes.data()) : scales.data());
  point_to_cast(a);
  multiply_on_cpu(problem, tensors);
}

}  // namespace cubind::mxfp8
