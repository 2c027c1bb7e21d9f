#include "cubind/ops/cast/cpu/tiles.h"

#include "cubind/base/parallel.h"

namespace cubind::mxfp8::cpu {

std::vector<Strip> find_strips(const Problem& problem, const Call& call, const HostTensors& tensors) {
  if (!problem.options.grouped) return {};
  const Index m = value_of(problem.m);
  const Index groups = value_of(problem.groups);
  const Index down = value_of(problem.strips());
  const Index batch = value_of(problem.batch);
  const bool are_int64 = call.input("group_sizes").dtype == DType::kInt64;
  const auto size_at = [&, sizes = tensors.get("group_sizes")](Index at) -> Index {
    return are_int64 ? static_cast<const int64_t*>(sizes)[at] : static_cast<const int32_t*>(sizes)[at];
  };
  std::vector<Strip> strips(batch * down);
  for (Index matrix = 0; matrix < batch; ++matrix) {
    Index next = matrix * down;
    for (Index group = 0, first = 0; group <= groups; ++group) {
      const Index end = first + std::clamp<Index>(group < groups ? size_at(matrix * groups + group) : m, 0, m - first);
      for (Index row = first; row < end; row += kBlock) {
        strips[next++] = {.row = row, .rows = static_cast<int>(std::min<Index>(kBlock, end - row)), .group = group};
      }
      first = end;
    }
  }
  return strips;
}

void for_each_tile(const Problem& problem, const std::vector<Strip>& strips,
                   const std::function<void(const Tile&)>& visit) {
  const Index m = value_of(problem.m);
  const Index n = value_of(problem.n);
  if (m == 0 || n == 0) return;
  const Index down = value_of(problem.strips());
  const Index across = value_of(ceil_div(n, kTileColumns));
  const Index count = value_of(problem.batch) * down * across;
  const Index height = problem.block();
  const Index per_task = height * kTileColumns / (std::min(m, height) * std::min(n, kTileColumns));
  parallel_for(value_of(ceil_div(count, per_task)), [&](Index task) {
    for (Index index = task * per_task; index < std::min(count, (task + 1) * per_task); ++index) {
      const Index matrix = index / across / down;
      const Index number = index / across % down;
      const Index column = index % across * kTileColumns;
      const Index top = number * height;
      const Strip strip = strips.empty() ? Strip{.row = top, .rows = static_cast<int>(std::min(height, m - top))}
                                         : strips[index / across];
      if (strip.rows == 0) continue;
      visit({.matrix = matrix,
             .row = strip.row,
             .column = column,
             .strip = number,
             .start = (matrix * m + strip.row) * n + column,
             .stride = n,
             .rows = strip.rows,
             .columns = static_cast<int>(std::min(kTileColumns, n - column))});
    }
  });
}

}  // namespace cubind::mxfp8::cpu
