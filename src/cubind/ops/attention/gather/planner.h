// What the Plans of the three families of kernels share. docs/internals/gather-kernels.md describes them.
#pragma once

#include "cubind/jit/tuned_launches.h"
#include "cubind/ops/attention/gather/params.cuh"
#include "cubind/ops/attention/gather/problem.h"

namespace cubind::attention::gather {

class Planner {
 public:
  Planner(const Call& call, const DeviceInfo& device, Plan& steps);

  /// Queues a kernel of a header in this folder. Its first argument is not implied.
  void launch(std::string_view header, std::string_view kernel, Launch launch, std::vector<Constants> constants = {});
  /// Compiles the queued kernels and adds them to the Plan, after any fills.
  void finish();

  const Buffer& add_scratch(std::string name, Shape shape, DType dtype);
  /// For kernels with `tasks` of `tile_heads` rows, of which an SM runs `on_one_sm` at once. If that leaves SMs idle,
  /// lists are split. `add_main` gets the number of tasks after that, and the Results.
  void add_split_forward(const Expr& tasks, int64_t tile_heads, int64_t on_one_sm,
                         const std::function<void(const Expr&, const Argument&)>& add_main);
  [[nodiscard]] Fields<Results> whole_results() const;
  /// The steps before and after the main backward kernel, which `add_main` adds with its Gradients.
  void add_backward(bool sums_dq, const std::function<void(const Argument&)>& add_main);

  [[nodiscard]] Expr tasks_of(int64_t tile_heads) const { return groups * ceil_div(problem.group(), tile_heads); }

  const Problem problem;
  const DeviceInfo& gpu;
  Plan& plan;
  const int64_t dim, v_dim;
  const Expr groups;
  const Argument params;

 private:
  [[nodiscard]] Argument make_params() const;

  std::vector<TunedLaunch> pending_;
};

inline int64_t padded_width(int64_t dim) { return (dim + 31) / 32 * 32; }

enum class Pass : uint8_t { kForward, kBackward, kWeights };

/// Any shape, from sm_80 on.
void add_plain(Planner& planner, Pass pass);

/// Hopper, where the values are the first 512 features of the keys.
bool is_latent(const Planner& planner);
void add_latent(Planner& planner, Pass pass);

/// Hopper, for small groups whose lists name whole tiles of keys. It has no kernel for the weights.
bool can_invert(const Planner& planner);
bool pays_to_invert(const Planner& planner, Pass pass);
void add_inverted(Planner& planner, Pass pass);

}  // namespace cubind::attention::gather
