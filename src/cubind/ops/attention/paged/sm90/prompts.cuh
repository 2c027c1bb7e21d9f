// Prompts and chunks on Hopper: the forward pass of attention, with a loader of pages.
#pragma once

#include "cubind/ops/attention/paged/sm90/prompt_loader.cuh"
#include "cubind/ops/attention/shared/sm90/attender.cuh"

namespace cubind::attention::paged {

/// For Attender.
struct PromptPass {
  struct Task {
    Status status;
    int slot;
    const Piece* piece;
    static constexpr int first_query = 0;
  };
  using Element = paged::Element;
  using Smem = PromptSmem;
  using Step = PromptStep;
  using Queries = HeldRows<Element, product_width(Params::dim), false, Smem::QueryTile>;
  static constexpr int kTileKv = kStepKeys;
  static constexpr int kValueWidth = product_width(Params::v_dim);
  static constexpr bool kValuesLag = paged::kValuesLag;
  static constexpr int kQueryStages = paged::kQueryStages;

  const Params& params;
  const Partials& partials;
  int first_row;
  uint32_t taken = 0;

  __device__ __forceinline__ Task take_task(Smem& smem, int /*warpgroup*/, RingPosition<kQueryStages>& at) {
    const uint32_t slot = smem.resident_ring.take(at);
    const Piece& piece = smem.pieces[taken++ % kKeptPieces];
    const int steps = uniform(piece.steps);
    if (steps == 0) smem.resident_ring.release(slot);
    const Status status = steps > 0 ? Status::kBusy : (steps == 0 ? Status::kEmpty : Status::kFinished);
    return {status, kQueryStages == 1 ? 0 : int(slot), &piece};
  }

  __device__ __forceinline__ float exp2_scale() const { return params.rule.exp2_scale; }

  __device__ __forceinline__ void score_and_hide(const Task& task, const Step& step, float (&scores)[kTileKv / 2]) {
    if constexpr (Config::element_bytes == 1) {
      const float k_scale = task.piece->k_scale;
#pragma unroll
      for (int at = 0; at < kTileKv / 2; ++at) scores[at] *= k_scale;
    }
    params.rule.score(scores);
    if (step.is_partial) hide_keys(params, *task.piece, first_row, step.first_key, step.holes, scores);
  }

  __device__ __forceinline__ void store(Smem& /*smem*/, const Task& task, int /*warpgroup*/, const Softmax& softmax,
                                        const float (&sums)[kValueWidth / 2]) {
    store_piece(params, partials, *task.piece, first_row, 0, softmax, sums);
  }
};

__global__ void __launch_bounds__(kThreads, 1)
    attend_prompts(const __grid_constant__ Params params, const __grid_constant__ Partials partials,
                   const __grid_constant__ PoolMaps maps) {
  run_roles<PromptSmem>([&](PromptSmem& smem) { send_pieces(params, partials, smem); },
                        [&](PromptSmem& smem, int warpgroup) {
                          Attender<PromptPass>({params, partials, warpgroup * kFragmentRows}, smem, warpgroup).run();
                        },
                        [&](PromptSmem& smem, int warp) { PageLoader(params, maps, smem, warp - 1).run(); });
}

}  // namespace cubind::attention::paged
