// Declares write_pages, with its backends and its typed entry.
#include "cubind/dispatch/op.h"

#include <cstring>

#include "cubind/base/error.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/jit/library_kernels.h"
#include "cubind/ops/attention/write_pages/api.h"
#include "cubind/ops/attention/write_pages/write.cuh"

namespace cubind::attention {
namespace write {
namespace {

OperandRules operands(const Call& /*call*/) {
  const char* pool = "pages page_size kv_heads dim";
  const std::vector floats = {DType::kBfloat16, DType::kFloat16, DType::kFloat32};
  std::vector stored = floats;
  stored.push_back(DType::kFloat8E4m3);
  return {.inputs = {{.name = "pages", .axes = pool, .dtypes = stored, .takes_strides = true},
                     {.name = "new", .axes = "tokens kv_heads dim", .dtypes = floats, .takes_strides = true},
                     {.name = "slots", .axes = "tokens", .dtypes = {DType::kInt32}},
                     {.name = "scales", .axes = "kv_heads", .dtypes = {DType::kFloat32}, .optional = true}},
          .outputs = {{.name = "written", .axes = pool, .dtype_of = "pages", .is_exact = true}}};
}

void check(const Call& call, Sizes& /*sizes*/, Guards& guards) {
  const Spec& rows = call.input("new");
  guards.require(rows.size() < int64_t{1} << 31, "new must have fewer than 2^31 elements; write it in parts",
                 {{"its size", rows.size()}});
  guards.require(call.input("pages").shape.rbegin()[2] < int64_t{1} << 31, "page_size must be below 2^31");
  const DType dtype = call.input("pages").dtype;
  if (dtype == DType::kFloat8E4m3) return;
  if (rows.dtype != dtype) {
    throw InvalidArgument(call.op, ": new is ", rows.dtype, ", but pages is ", dtype, "; convert new to that type");
  }
  if (call.has_input("scales")) {
    throw InvalidArgument(call.op, ": scales is for pages of ", DType::kFloat8E4m3, ", but pages is ", dtype,
                          "; leave it out");
  }
}

/// Calls `set(member, value)` with each number of Params.
template <class Set>
void set_sizes(const Call& call, const Set& set) {
  const Sizes sizes = sizes_of(call);
  const Shape& shape = call.input("pages").shape;
  const Shape of_pages = call.strides_of("pages", shape);
  const Shape of_rows = call.strides_of("new", call.input("new").shape);
  set(&Params::entry_stride, product(std::span(shape).last(4)));
  set(&Params::page_stride, of_pages.rbegin()[3]);
  set(&Params::place_stride, of_pages.rbegin()[2]);
  set(&Params::head_stride, of_pages.rbegin()[1]);
  set(&Params::row_stride, of_rows.rbegin()[2]);
  set(&Params::row_head_stride, of_rows.rbegin()[1]);
  set(&Params::slot_count, sizes["pages"] * sizes["page_size"]);
  set(&Params::tokens, sizes["tokens"]);
  set(&Params::page_size, sizes["page_size"]);
  set(&Params::kv_heads, sizes["kv_heads"]);
  set(&Params::dim, sizes["dim"]);
}

void run_on_cpu(const Call& call, const HostTensors& tensors) {
  const Spec& pages = call.input("pages");
  Params params{.pages = {tensors.get<char>("written"), any_type(pages.dtype)},
                .rows = {tensors.get<char>("new"), any_type(call.input("new").dtype)},
                .slots = tensors.get<int>("slots"),
                .scales = tensors.get<float>("scales")};
  set_sizes(call, [&](auto member, const Expr& value) { params.*member = value_of(value); });
  if (const char* given = tensors.get<char>("pages"); given != params.pages.data) {
    std::memcpy(params.pages.data, given, value_of(pages.bytes()));
  }
  const int64_t tokens = value_of(call.input("slots").size());
  for (unsigned token = 0; token < tokens; ++token) {
    for (unsigned head = 0; head < params.kv_heads; ++head) {
      for (unsigned column = 0; column < params.dim; ++column) write_run<1>(params, token, head, column);
    }
  }
}

void plan_write(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  const Spec& rows = call.input("new");
  const Condition is_even = rows.shape.back() % kRunElements == 0;
  Fields<Params> params;
  for (const auto& [array, name] : {std::pair(&params->pages, "written"), {&params->rows, "new"}}) {
    const Buffer& buffer = plan.buffer(name);
    if (!is_even.surely_not()) plan.require_aligned(buffer, 16);
    params.set(array->data, buffer).set(array->type, any_type(buffer.dtype));
  }
  if (!is_even.surely_not()) plan.require_aligned(plan.buffer("pages"), 16);
  // The strides of a view are multiples of 16 bytes, so its runs are aligned too.
  params.set(params->slots, plan.buffer("slots")).set(params->scales, plan.find("scales"));
  set_sizes(call, [&](auto member, const Expr& value) { params.set(params.operator->()->*member, value); });
  const Expr runs = rows.size() / select(is_even, kRunElements, 1);
  plan.launch({.kernel = portable_binary("attention/write_pages", "write_pages", gpu.arch).kernel(),
               .grid = {ceil_div(runs, kThreads)},
               .block = {kThreads},
               .programmatic = gpu.arch.sm >= 90,
               .args = {params, i32(runs)}});
}

std::optional<std::string> why_not(const Call& /*call*/, const DeviceInfo& gpu) { return why_too_old(gpu, 80); }

const bool kRegistered = register_op({
    .name = "write_pages",
    .operands = operands,
    .check = check,
    .independent = [](const Call&, const Sizes&) { return std::vector<Independent>{{{"kv_heads"}}}; },
    .run_cpu = run_on_cpu,
    .gpu_backends = {{.name = "tuned", .why_not = why_not, .plan = plan_write},
                     {.name = "portable", .why_not = why_not, .plan = plan_write}},
    .in_place = true,
});

}  // namespace
}  // namespace write

Operation write_pages(const WritePagesInputs& inputs, const BackendOptions& backend) {
  return {
      make_call("write_pages",
                {{"pages", inputs.pages}, {"new", inputs.rows}, {"slots", inputs.slots}, {"scales", inputs.scales}}),
      backend};
}

}  // namespace cubind::attention
