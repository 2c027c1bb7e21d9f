// The launches of the kernels for latent attention.
#include "cubind/ops/attention/gather/planner.h"
#include "cubind/ops/attention/shared/latent.cuh"

namespace cubind::attention::gather {

bool is_latent(const Planner& planner) {
  const bool has_values = planner.v_dim == kLatentValues || planner.plan.find("weights") != nullptr;
  return planner.gpu.arch.sm == 90 && !planner.problem.has_v && has_values &&
         (planner.dim == kLatentValues || planner.dim == kLatentValues + 64);
}

void add_latent(Planner& planner, Pass pass) {
  const Expr tasks = planner.tasks_of(64);
  const auto launch_persistent = [&](std::string_view kernel, const Expr& count, std::vector<Argument> args) {
    planner.launch("latent/forward", kernel,
                   {.grid = {min(count, Expr::sm_count())},
                    .block = {kLatentThreads},
                    .smem_bytes = kLatentSmemBytes,
                    .args = std::move(args)});
  };
  if (pass == Pass::kForward) {
    planner.add_split_forward(tasks, 64, 1, [&](const Expr& count, const Argument& results) {
      launch_persistent("latent_forward<>", count, {planner.params, results});
    });
  } else if (pass == Pass::kBackward) {
    planner.add_backward(false, [&](const Argument& gradients) {
      planner.launch(
          "latent/backward", "latent_backward",
          {.grid = {tasks}, .block = {256}, .smem_bytes = kLatentSmemBytes, .args = {planner.params, gradients}});
    });
  } else {
    launch_persistent("latent_weights<>", tasks,
                      {planner.params, planner.plan.buffer("lse"), planner.plan.buffer("weights")});
  }
}

}  // namespace cubind::attention::gather
