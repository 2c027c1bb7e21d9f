// The steps of the portable Plans. portable.cmake lists the parts that the build has compiled.
#include <bit>

#include "cubind/base/text.h"
#include "cubind/ops/attention/sparse/backends.h"
#include "cubind/ops/attention/sparse/planner.h"

namespace cubind::attention {
namespace {

constexpr int kWarpThreads = 32;

/// The sizes that the kernels' headers derive from DIM.
class Tiling {
 public:
  explicit Tiling(const Problem& problem)
      : dim_(static_cast<int>(std::bit_ceil<uint64_t>(max(max(problem.dim, problem.v_dim), 64).evaluate({})))) {}

  [[nodiscard]] int dim() const { return dim_; }
  [[nodiscard]] int warp_tokens() const { return dim_ > 128 ? 16 : 32; }
  [[nodiscard]] int64_t forward_smem_bytes(int tile_tokens) const { return (2 * 64 + tile_tokens) * row_bytes() + 128; }
  [[nodiscard]] int64_t backward_smem_bytes(int tile_tokens) const {
    const int64_t step = dim_ > 128 ? 32 : 64;
    return 2 * (step + tile_tokens) * row_bytes() + 768 + 4 * step * tile_tokens;
  }

 private:
  [[nodiscard]] int64_t row_bytes() const { return int64_t{2} * dim_; }

  int dim_;
};

class PortablePlanner final : public Planner {
 public:
  PortablePlanner(const Call& call, const DeviceInfo& gpu, Plan& plan)
      : Planner(call, plan), gpu_(gpu), tiling_(problem()) {
    for (const char* name : {"q", "k", "v"}) plan.require_aligned(plan.buffer(name), 16);
    // The kernels count up to four steps for each entry, in 31 bits.
    plan.require(problem().max_count < 1 << 28, "lists must be shorter than 2^28",
                 {{"max_count", problem().max_count}});
    find_spans();
  }

  void launch(std::string_view file, const std::string& kernel, const Expr& grid, int threads,
              std::vector<Argument> args) override {
    plan().launch({.kernel = kernel_of(file, kernel), .grid = {grid}, .block = {threads}, .args = std::move(args)});
  }

  void add_forward() {
    const int tile_tokens = std::min(4 * tiling_.warp_tokens(), block());
    launch_on_rows("forward", "portable_forward", tile_tokens, 1, tiling_.forward_smem_bytes(tile_tokens),
                   {plan().buffer("out"), plan().buffer("lse")});
  }

  void add_backward() {
    const Problem& p = problem();
    const Argument statistics = add_statistics();
    const Argument dq_sums = p.deterministic ? nullptr : add_dq_sums(tiling_.dim());
    launch("dkv", "prepare_rows", row_tiles(), 256, {params(), statistics, dq_sums});
    sum_d_sinks(statistics);
    if (!p.kv_len.is(0)) add_key_gradients(statistics, dq_sums);
    if (p.deterministic) {
      const int tile_tokens = 2 * tiling_.warp_tokens();
      launch_on_rows("dq", "portable_backward_queries", tile_tokens, 2, tiling_.backward_smem_bytes(tile_tokens),
                     {statistics, plan().buffer("dq")});
    } else {
      launch("dkv", "round_dq", row_tiles(), 128, {params(), statistics, dq_sums, plan().buffer("dq")});
    }
  }

 private:
  [[nodiscard]] Kernel kernel_of(std::string_view file, const std::string& kernel) const {
    const bool is_generic = file == "rowwise" || file == "spans" || file == "transpose";
    const std::string part =
        is_generic ? "lists" : concat(file, problem().dtype == DType::kBfloat16 ? "_Bf16_" : "_Fp16_", tiling_.dim());
    return portable_binary("attention/" + part, "cubind::attention::" + kernel, gpu_.arch).kernel();
  }

  /// The build has compiled none with a function.
  [[nodiscard]] Kernel main_kernel(std::string_view file, const std::string& kernel) const {
    if (!runs_function(problem().call)) return kernel_of(file, kernel);
    return tuned_binary(concat("cubind/ops/attention/sparse/portable/", file, ".cuh"), "cubind::attention::" + kernel,
                        gpu_.arch, constants(tiling_.dim()), function().source({.has_aligned_keys = true}))
        .kernel();
  }

  /// One block for each tile of each head, with `roles` warps for each warp_tokens() of it.
  struct MainKernel {
    Kernel kernel;
    Expr heads;
    Expr length;
    Expr heads_together;
    int tile_tokens;
    int roles;
    int64_t smem_bytes;
  };

  void launch_main(const MainKernel& main, std::vector<Argument> args) {
    Fields<Grid> grid;
    grid.set(grid->tile_tokens, main.tile_tokens).set(grid->heads_together, main.heads_together);
    args.insert(args.begin(), {main_params(), grid});
    plan().launch({.kernel = main.kernel,
                   .grid = {batch() * main.heads * ceil_div(main.length, main.tile_tokens)},
                   .block = {main.tile_tokens / tiling_.warp_tokens() * main.roles * kWarpThreads},
                   .smem_bytes = main.smem_bytes,
                   .args = std::move(args)});
  }

  void launch_on_rows(std::string_view file, const std::string& kernel, int tile_tokens, int roles, int64_t smem_bytes,
                      std::vector<Argument> args) {
    const Problem& p = problem();
    launch_main({.kernel = main_kernel(file, kernel),
                 .heads = p.heads,
                 .length = p.q_len,
                 .heads_together = heads_together(p.heads, p.heads / p.kv_heads, 2 * p.kv_len * (p.dim + p.v_dim)),
                 .tile_tokens = tile_tokens,
                 .roles = roles,
                 .smem_bytes = smem_bytes},
                std::move(args));
  }

  void add_key_gradients(const Argument& statistics, const Argument& dq_sums) {
    const Problem& p = problem();
    // Four pairs of warps halve the atomic sums. Without those, two blocks of two pairs hide each other's loads.
    int tile_tokens = 4 * tiling_.warp_tokens();
    if (p.deterministic || tile_tokens > block() || tiling_.backward_smem_bytes(tile_tokens) > gpu_.smem_bytes) {
      tile_tokens /= 2;
    }
    // A KV head streams q and d_out of all its group, and perhaps the fp32 sums of dq.
    const Expr head_bytes = p.heads / p.kv_heads * p.q_len * (p.dim * (p.deterministic ? 2 : 6) + p.v_dim * 2);
    const Argument columns = transpose_mask();
    launch_main({.kernel = main_kernel("dkv", "portable_backward_keys"),
                 .heads = p.kv_heads,
                 .length = p.kv_len,
                 .heads_together = heads_together(p.kv_heads, 1, head_bytes),
                 .tile_tokens = tile_tokens,
                 .roles = 2,
                 .smem_bytes = tiling_.backward_smem_bytes(tile_tokens)},
                {columns, statistics, plan().buffer("dk"), plan().buffer("dv"), dq_sums});
  }

  const DeviceInfo& gpu_;
  Tiling tiling_;
};

std::optional<std::string> why_not(const Call& call, const DeviceInfo& gpu) {
  if (auto reason = why_too_old(gpu, 80)) return reason;
  const Problem problem = make_problem(call);
  if (auto reason = why_no_kernel_takes(problem)) return reason;
  return why_no_kernel_runs_function(problem);
}

void plan_forward(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  if (!fill_if_no_queries(call, plan)) PortablePlanner(call, gpu, plan).add_forward();
}

void plan_backward(const Call& call, const DeviceInfo& gpu, Plan& plan) {
  if (!fill_if_no_queries(call, plan)) PortablePlanner(call, gpu, plan).add_backward();
}

}  // namespace

GpuBackend portable_forward() { return {.name = "portable", .why_not = why_not, .plan = plan_forward}; }

GpuBackend portable_backward() { return {.name = "portable", .why_not = why_not, .plan = plan_backward}; }

}  // namespace cubind::attention
