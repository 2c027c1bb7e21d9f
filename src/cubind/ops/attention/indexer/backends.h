// A validated call of one of the indexer's ops, and their backends.
#pragma once

#include "cubind/dispatch/op.h"

namespace cubind::attention::indexer {

struct Problem {
  DType dtype = DType::kBfloat16;
  Expr batch;  ///< With the dimensions that vmap has added.
  Expr q_len;
  Expr kv_len;
  Expr heads;
  Expr dim;
  Expr top_k;
};

Problem make_problem(const Call& call);

void top_k_on_cpu(const Call& call, const HostTensors& tensors);
void scores_on_cpu(const Call& call, const HostTensors& tensors);
void gradients_on_cpu(const Call& call, const HostTensors& tensors);

std::vector<GpuBackend> top_k_backends();
std::vector<GpuBackend> scores_backends();
std::vector<GpuBackend> gradients_backends();

}  // namespace cubind::attention::indexer
