// The tiles and the launches of the plain kernels.
#include "cubind/ops/attention/gather/planner.h"

namespace cubind::attention::gather {
namespace {

struct PlainTiling {
  int64_t head_warps, slices, slice_columns, keys, smem_bytes;
};

/// The most heads that the group has and that fit, since each tile of heads reads the keys again.
PlainTiling plain_tiling(const Planner& planner, Pass pass) {
  const auto row_bytes = [](int64_t dim) { return 2 * (padded_width(dim) + 8); };
  const int64_t key_bytes = row_bytes(planner.dim) + (planner.problem.has_v ? row_bytes(planner.v_dim) : 0);
  const int64_t columns = pass == Pass::kBackward ? planner.dim : (pass == Pass::kForward ? planner.v_dim : 1);
  const int64_t widest = pass == Pass::kBackward ? 192 : 288;
  const int64_t slices = (columns + widest - 1) / widest;
  PlainTiling tiling{.slices = slices, .slice_columns = padded_width((columns + slices - 1) / slices)};
  for (const int64_t head_warps : {4, 2, 1}) {
    if (head_warps > 1 && (head_warps * slices > 8 || (planner.problem.group() <= 8 * head_warps).surely())) continue;
    for (const int64_t keys : {head_warps * slices == 1 ? 16 : 32, 16}) {
      const int64_t heads = 16 * head_warps;
      tiling.head_warps = head_warps;
      tiling.keys = keys;
      tiling.smem_bytes =
          heads * row_bytes(planner.dim) + keys * key_bytes +
          (pass == Pass::kBackward ? heads * (row_bytes(planner.v_dim) + 4 * (keys + 8)) : keys * key_bytes);
      if (tiling.smem_bytes <= planner.gpu.smem_bytes) return tiling;
    }
  }
  return tiling;
}

}  // namespace

void add_plain(Planner& planner, Pass pass) {
  const PlainTiling tiling = plain_tiling(planner, pass);
  const int64_t warps = tiling.head_warps * tiling.slices;
  const Expr tasks = planner.tasks_of(16 * tiling.head_warps);
  const auto launch = [&](const char* header, const char* kernel, const Expr& grid, std::vector<Argument> args) {
    planner.launch(header, kernel,
                   {.grid = {grid}, .block = {32 * warps}, .smem_bytes = tiling.smem_bytes, .args = std::move(args)},
                   {Constants("Tiling")
                        .set("head_warps", tiling.head_warps)
                        .set("slices", tiling.slices)
                        .set("slice_columns", tiling.slice_columns)
                        .set("keys", tiling.keys)
                        .set("smem_bytes", tiling.smem_bytes)});
  };
  if (pass == Pass::kForward) {
    const int64_t on_one_sm = std::max<int64_t>(std::min(planner.gpu.smem_bytes / tiling.smem_bytes, 8 / warps), 1);
    planner.add_split_forward(tasks, 16 * tiling.head_warps, on_one_sm, [&](const Expr& grid, const Argument& results) {
      launch("plain/forward", "plain_forward<>", grid, {planner.params, results});
    });
  } else if (pass == Pass::kBackward) {
    planner.add_backward(false, [&](const Argument& gradients) {
      launch("plain/backward", "plain_backward", tasks, {planner.params, gradients});
    });
  } else {
    launch("plain/forward", "plain_weights<>", tasks,
           {planner.params, planner.plan.buffer("lse"), planner.plan.buffer("weights")});
  }
}

}  // namespace cubind::attention::gather
