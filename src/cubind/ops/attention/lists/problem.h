// A validated call of attention.lists, and how its mask is bounded over a block.
//
// A node that depends on one side's tokens alone is *measured*: computed for each token, to give its exact bounds in
// each block. Interval arithmetic then takes those through the rest. Only the blocks that this leaves undecided are
// computed pair by pair.
#pragma once

#include "cubind/ops/attention/shared/function/functions.h"

namespace cubind::attention::lists {

struct Problem {
  explicit Problem(const Call& call);

  /// True if the bounds of a step say nothing, since it is a load or has float operands.
  [[nodiscard]] bool is_opaque(ir::Id step) const;
  [[nodiscard]] bool reads_longs(const ir::Node& step) const {
    return functions.program[step.operands.back()].type == ir::Type::kLong;
  }

  Functions functions;
  std::vector<ir::Id> measured;
  std::vector<ir::Id> steps;  ///< The other nodes that the bounds need, in order.

  Shape mapped;  ///< The dimensions that vmap has added.
  Expr batch, heads, q_len, kv_len, q_blocks, kv_blocks, kv_words, max_count;
  int block_size;
};

void run_on_cpu(const Call& call, const HostTensors& tensors);
void plan_on_gpu(const Call& call, const DeviceInfo& gpu, Plan& plan);

}  // namespace cubind::attention::lists
