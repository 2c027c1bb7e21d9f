// The CPU backends of grouped.matmul and grouped.outer.
#include <algorithm>

#include "cubind/base/parallel.h"
#include "cubind/dispatch/op_shapes.h"
#include "cubind/ops/matmul/grouped/cpu/matrix.h"
#include "cubind/ops/matmul/grouped/problem.h"

namespace cubind::grouped {
namespace {

/// The rows of every group of every entry of vmap.
std::vector<std::vector<int64_t>> rows_of_groups(const Call& call, const HostTensors& tensors) {
  const Sizes sizes = sizes_of(call);
  const int64_t m = value_of(sizes["m"]);
  const int64_t count = value_of(sizes["e"]);
  std::vector<std::vector<int64_t>> groups;
  for (int64_t entry = 0; entry < value_of(product(sizes.leading())); ++entry) {
    for (int64_t group = 0, start = 0; group < count; ++group) {
      const int64_t size =
          std::clamp<int64_t>(host_integer(call, tensors, "group_sizes", entry * count + group), 0, m - start);
      groups.push_back(run_of_rows(entry * m + start, size));
      start += size;
    }
  }
  return groups;
}

}  // namespace

void matmul_on_cpu(const Call& call, const HostTensors& tensors) {
  const Sizes sizes = sizes_of(call);
  const HostRows x = host_rows(call, tensors, "x");
  const HostRows y{tensors.get("y"), x.dtype, value_of(sizes["n"])};
  const auto groups = rows_of_groups(call, tensors);
  y.clear(0, value_of(product(sizes.leading()) * sizes["m"]));
  parallel_for(std::ssize(groups), [&](int64_t group) {
    if (groups[group].empty()) return;
    HostMatrix w = HostMatrix::weights(call, tensors, "w", group);
    if (call.flag("transposed")) w = w.transposed();
    HostMatrix::gather(x, groups[group]).quantized(call.has_input("w_scales")).times(w).scatter(y, groups[group]);
  });
}

void outer_on_cpu(const Call& call, const HostTensors& tensors) {
  const Sizes sizes = sizes_of(call);
  const int64_t n = value_of(sizes["n"]);
  const HostRows d_w{tensors.get("d_w"), operands_of(call).outputs[0].dtypes[0], value_of(sizes["k"])};
  const auto groups = rows_of_groups(call, tensors);
  parallel_for(std::ssize(groups), [&](int64_t group) {
    const auto factor = [&](const char* name, bool shares) {
      return HostMatrix::gather(host_rows(call, tensors, name), groups[group])
          .transposed()
          .quantized(call.flag("fp8"), shares);
    };
    factor("d_y", false).times(factor("x", true)).scatter(d_w, run_of_rows(group * n, n));
  });
}

}  // namespace cubind::grouped
