#include "cubind/ops/attention/shared/cpu/problem.h"

#include <cmath>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/dispatch.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/attention/shared/function/functions.h"

namespace cubind::attention {

HostProblem::HostProblem(const Problem& validated, const HostTensors& tensors)
    : problem(validated),
      entries(value_of(product(problem.batch))),
      heads(value_of(problem.heads)),
      kv_heads(value_of(problem.kv_heads)),
      group(heads / std::max<int64_t>(kv_heads, 1)),
      q_len(value_of(problem.q_len)),
      kv_len(value_of(problem.kv_len)),
      dim(value_of(problem.dim)),
      v_dim(value_of(problem.v_dim)),
      scale(static_cast<float>(problem.logit_scale())),
      softcap(static_cast<float>(problem.softcap.value_or(0))) {
  const Call& call = problem.call;
  for (const Operand& input : call.inputs) place(tensors, input, batch_shape_of(call, input.name));
  for (const Operand& output : infer_outputs(call)) {
    Shape batch = problem.batch;
    if (problem.has_offsets() || is_read_by_functions(output.name)) batch.back() = 1;
    place(tensors, output, batch);
  }
}

void HostProblem::place(const HostTensors& tensors, const Operand& operand, const Shape& batch) {
  Placement placement{.data = tensors.get<std::byte>(operand.name)};
  for (const Expr& stride : batch_strides(batch, operand.spec.shape)) {
    placement.batch_strides_bytes.push_back(value_of(stride) * item_bytes(operand.spec.dtype));
  }
  placements_.emplace(operand.name, std::move(placement));
}

std::byte* HostProblem::address(std::string_view name, int64_t entry) const {
  const auto found = placements_.find(name);
  if (found == placements_.end()) return nullptr;
  std::byte* data = found->second.data;
  for (size_t axis = problem.batch.size(); entry > 0 && axis-- > 0;) {
    const int64_t size = value_of(problem.batch[axis]);
    data += entry % size * found->second.batch_strides_bytes[axis];
    entry /= size;
  }
  return data;
}

Tokens HostProblem::tokens(std::string_view name, int64_t entry, int64_t head, int64_t head_count, int64_t len) const {
  std::byte* data = address(name, entry);
  const int64_t width = name == "q" || name == "k" || name == "dq" || name == "dk" ? dim : v_dim;
  const int64_t vector_bytes = width * item_bytes(problem.dtype);
  if (problem.heads_first) return {data + head * len * vector_bytes, vector_bytes, width, vector_bytes};
  return {data + head * vector_bytes, head_count * vector_bytes, width, vector_bytes};
}

Tokens HostProblem::queries(std::string_view name, int64_t entry, int64_t head) const {
  return tokens(name, entry, head, heads, q_len);
}

Tokens HostProblem::keys(std::string_view name, int64_t entry, int64_t kv_head) const {
  return tokens(name, entry, kv_head, kv_heads, kv_len);
}

float* HostProblem::per_query(std::string_view name, int64_t entry, int64_t head) const {
  auto* data = find<float>(name, entry);
  return data == nullptr ? nullptr : data + head * q_len;
}

Lists HostProblem::lists(int64_t entry, int64_t head) const {
  const int64_t max_count = value_of(problem.max_count);
  const int64_t first_list =
      head / (heads / value_of(problem.mask_heads)) * value_of(problem.call.input("counts").shape.back());
  return {.indices = find<int32_t>("indices", entry) + first_list * max_count,
          .counts = find<int32_t>("counts", entry) + first_list,
          .max_count = max_count,
          .kv_blocks = value_of(ceil_div(kv_len, problem.block_size))};
}

void HostProblem::store_sink_gradient(int64_t entry, int64_t head, const float* deltas) const {
  const double sink = find<float>("sinks", entry)[head];
  const float* lse = per_query("lse", entry, head);
  double sum = 0;
  for (int64_t query = 0; query < q_len && sink != -INFINITY; ++query) {
    const double weight = sink == lse[query] ? 1 : std::exp(sink - lse[query]);  // Both may be +inf.
    sum -= weight * deltas[query];
  }
  find<float>("d_sinks", entry)[head] = static_cast<float>(sum);
}

std::vector<int64_t> HostProblem::ordered_offsets(std::string_view name, int64_t entry, int64_t len) const {
  std::vector<int64_t> offsets;
  for (const int64_t offset : std::span(find<int32_t>(name, entry), value_of(problem.call.input(name).shape.back()))) {
    offsets.push_back(std::clamp<int64_t>(offset, offsets.empty() ? 0 : offsets.back(), len));
  }
  return offsets;
}

std::vector<Sequence> HostProblem::sequences(int64_t entry) const {
  if (!problem.has_offsets()) return {{.queries = {0, q_len}, .keys = {0, kv_len}}};
  const std::vector of_q = ordered_offsets("q_offsets", entry, q_len);
  const std::vector of_kv = problem.call.has_input("kv_offsets") ? ordered_offsets("kv_offsets", entry, kv_len) : of_q;
  std::vector<Sequence> all = {{.queries = {0, of_q.front()}},
                               {.queries = {of_q.back(), q_len}},
                               {.keys = {0, of_kv.front()}},
                               {.keys = {of_kv.back(), kv_len}}};
  for (size_t next = 1; next < of_q.size(); ++next) {
    all.push_back({.queries = {of_q[next - 1], of_q[next]}, .keys = {of_kv[next - 1], of_kv[next]}});
  }
  return all;
}

std::vector<Share> HostProblem::shares(Held held, int64_t head_count, int64_t len) const {
  std::vector<Share> tiles;
  for (int64_t entry = 0; entry < entries; ++entry) {
    for (const Sequence& sequence : sequences(entry)) {
      const Range own = held == Held::kKeys ? sequence.keys : sequence.queries;
      (problem.has_offsets() ? own : Range{0, len}).for_each_tile([&](Range tokens) {
        tiles.push_back({.entry = entry, .head = 0, .tokens = tokens, .sequence = sequence});
      });
    }
  }
  std::vector<Share> all;
  for (int64_t head = 0; head < head_count; ++head) {
    for (const Share& tile : tiles) all.emplace_back(tile).head = head;
  }
  return all;
}

void HostProblem::for_each_share(Held held, int64_t head_count, int64_t len,
                                 const std::function<void(const Share&)>& task) const {
  const std::vector<Share> all = shares(held, head_count, len);
  parallel_for(std::ssize(all), [&](int64_t index) { task(all[index]); });
}

}  // namespace cubind::attention
