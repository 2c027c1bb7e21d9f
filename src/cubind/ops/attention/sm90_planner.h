// What the forward and backward Plans share: the kernels' macros and arguments, as sm90_params.cuh and
// sm90_queue.cuh declare them.
#pragma once

#include <map>

#include "cubind/ops/attention/sm90_config.h"
#include "cubind/plan/plan.h"

namespace cubind::attention {

class Planner {
 public:
  using Defines = std::map<std::string, std::string>;

  /// Also adds the steps that every pass starts with.
  Planner(const Call& call, Plan& plan);

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Sm90Config& config() const { return config_; }
  [[nodiscard]] const Struct& params() const { return params_; }
  [[nodiscard]] Expr batch() const { return product(problem_.batch); }
  [[nodiscard]] Expr kv_blocks() const { return ceil_div(problem_.kv_len, config_.block); }
  [[nodiscard]] bool has_mask() const { return problem_.block_size != 0; }

  struct Queue {
    Struct argument;
    Expr most_works;
  };
  /// For `tiles` in each of `heads` heads, of which `sharing` read the same `head_bytes`. `slots` is how many pieces
  /// a schedule may cut items into, or nothing if there is no schedule.
  Queue add_queue(const std::string& name, const Expr& heads, const Expr& tiles, const Expr& sharing,
                  const Expr& head_bytes, const std::optional<Expr>& slots);

  /// Launches a kernel of sm90_<file>.cuh.
  void launch(std::string_view file, const std::string& kernel, const Expr& grid, int threads,
              std::vector<Argument> args);
  /// A main kernel, on as many blocks as the card holds at once. Its first three arguments are added here.
  void launch_persistent(std::string_view file, const std::string& kernel, const BlockConfig& config, Defines defines,
                         int tile_q, const Queue& queue, const std::vector<Argument>& args);
  /// A main kernel that holds queries, after its schedule.
  void launch_on_rows(std::string_view file, const std::string& kernel, const RowConfig& config,
                      const std::vector<Argument>& args);

  /// Compiles the kernels side by side, and adds the launches to the Plan. Fills come before them all.
  void finish();

 private:
  struct Pending {
    std::string header;
    std::string kernel;
    Defines defines;
    Launch launch;
  };

  [[nodiscard]] Defines problem_defines() const;
  [[nodiscard]] Struct input(std::string_view name) const;
  [[nodiscard]] Struct row_strides(const Expr& heads, const Expr& length) const;
  [[nodiscard]] Struct make_params();
  [[nodiscard]] Argument tensor_map(std::string_view name, const Expr& heads, const Expr& length, int box_tokens,
                                    bool by_block) const;

  const Call& call_;
  Plan& plan_;
  Problem problem_;
  Sm90Config config_;
  Struct params_;
  std::vector<Pending> pending_;
};

}  // namespace cubind::attention
