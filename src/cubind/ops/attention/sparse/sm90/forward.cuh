// The forward pass.
#pragma once

#include "cubind/device/latency.cuh"
#include "cubind/ops/attention/shared/sm90/attender.cuh"
#include "cubind/ops/attention/sparse/sm90/forward_epilogue.cuh"

namespace cubind::attention {

/// The widest sums leave no registers for the weights of the step before.
inline constexpr bool kValuesLag = kDim < 256;

template <bool kStagesOutput>
struct SmemWithOutput : RowSmem<1> {
  __device__ __forceinline__ OutputTile* output() { return nullptr; }
};
template <>
struct SmemWithOutput<true> : RowSmem<1> {
  OutputTile tile;

  __device__ __forceinline__ OutputTile* output() { return &tile; }
};
using ForwardSmem = SmemWithOutput<Config::stages_output>;

/// For Attender.
struct ForwardPass {
  using Element = attention::Element;
  using Smem = ForwardSmem;
  using Task = RowTask;
  using Step = RowStep;
  using Queries = QueryOperand<kKeyWidth>;
  static constexpr int kTileKv = attention::kTileKv;
  static constexpr int kValueWidth = attention::kValueWidth;
  static constexpr bool kValuesLag = attention::kValuesLag;
  static constexpr int kQueryStages = attention::kQueryStages;
  static constexpr bool kRunsFunction = Function::exists;
  static constexpr bool kScoresMayClimb = kHasScoreFunction;

  const Params& params;
  const ForwardResults& results;
  const TensorMap& out_map;
  Smem& own_smem;
  StepFunction<kBlock> functions[kBlocksPerStep];
  LargestScores largest;
  StagedReader staged;

  __device__ __forceinline__ Task take_task(Smem& smem, int warpgroup, RingPosition<kQueryStages>& at) const {
    return attention::take_task(smem, warpgroup, at);
  }
  __device__ __forceinline__ float exp2_scale() const { return params.rule.exp2_scale; }
  __device__ __forceinline__ void score_and_hide(const Task& task, const Step& step, float (&scores)[kTileKv / 2]) {
    params.rule.score(scores);
    staged.take(own_smem);
#pragma unroll
    for (int part = 0; part < kBlocksPerStep; ++part) {
      const KeyBlock block = step.blocks[part];
      const int tile = math_warp() / 4 * kBlocksPerStep + part;
      float* own = scores + part * kBlock / 2;
      functions[part].modify(params, own,
                             staged.values<Function::Score, false>(own_smem, tile, warp_row(), block.pad()));
      if (!block.partial()) continue;
      hide_keys<kBlock>(params, task, block.first_key(), block.pad(), own,
                        staged.values<Function::Visible, false>(own_smem, tile, warp_row(), block.pad()));
    }
    staged.release(own_smem);
    largest.watch(scores);
  }

  __device__ __forceinline__ void prepare(const Task& task, const Step& step) {
#pragma unroll
    for (int part = 0; part < kBlocksPerStep; ++part) {
      functions[part] = {params, warp_place(task, step.blocks[part].first_key())};
    }
  }
  __device__ __forceinline__ void drop(uint32_t (&weights)[kTileKv / 4]) const {
#pragma unroll
    for (int part = 0; part < kBlocksPerStep; ++part) functions[part].drop(params, weights + part * kBlock / 4);
  }
  __device__ __forceinline__ void skip_step() {
    staged.take(own_smem);
    staged.release(own_smem);
  }

  __device__ __forceinline__ void store(Smem& smem, const Task& task, int warpgroup, const Softmax& softmax,
                                        float (&sums)[kValueWidth / 2]) {
    finish_function(params, task, largest, sums);
    if (Config::stages_output && !(Config::may_split && results.of_splits.splits > 1)) {
      store_staged(params, out_map, results.lse, *smem.output(), task, warpgroup, softmax, sums);
    } else {
      store_results(params, results, task, warpgroup, softmax, sums);
    }
  }
};

__global__ void __launch_bounds__(kThreads, 1)
    forward(const __grid_constant__ TensorMaps maps, const __grid_constant__ KernelParams params,
            const __grid_constant__ Queue queue, Element* out, float* lse,
            const __grid_constant__ SplitResults split_results, const __grid_constant__ TensorMap out_map) {
  let_next_kernel_start();
  run_roles<ForwardSmem>(
      [&](ForwardSmem& smem) {
        prefetch_map(maps.k);
        prefetch_map(maps.q);
        prefetch_map(maps.v);
        wait_for_previous_kernel();
        RowLoader<1, kValuesLag>(params, maps, smem).run(queue, Config::may_split ? split_results.splits : 1);
      },
      [&](ForwardSmem& smem, int warpgroup) CUBIND_INLINED {
        wait_for_previous_kernel();
        const ForwardResults results = {out, lse, split_results};
        Attender<ForwardPass>({params, results, out_map, smem}, smem, warpgroup).run();
        if constexpr (Config::stages_output) wait_for_bulk_reads();
      });
}

}  // namespace cubind::attention
