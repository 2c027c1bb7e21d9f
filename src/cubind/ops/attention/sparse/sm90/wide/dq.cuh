// dq of wide heads, in a pass of its own.
#pragma once

#include "cubind/ops/attention/sparse/function/weights.cuh"
#include "cubind/ops/attention/sparse/sm90/wide/key_stream.cuh"

namespace cubind::attention {

/// One of the row statistics, for this thread's two queries.
class OfRows {
 public:
  __device__ __forceinline__ OfRows(const float* values, int64_t first_row)
      : values_{__ldg(values + first_row + fragment_row()), __ldg(values + first_row + fragment_row() + 8)} {}
  __device__ __forceinline__ float operator()(int i) const { return values_[i / 2 % 2]; }

 private:
  float values_[2];
};

/// Turns dot products into the slopes of the weights by them, but for the scale.
__device__ __forceinline__ void find_slopes(const Params& params, const RowTask& task, const KeyStep& step,
                                            const OfRows& lse, float (&scores)[kStepScores]) {
  score_and_hide(params, task, step, scores);
  find_slopes<kStepTokens>(params, warp_place(task, step.first_key), scores, lse);
}

/// Each warpgroup has its own queries. v comes before k, which is kept longer: each then replaces the other in the ring
/// a step before it is needed.
class OwnQueries {
 public:
  using Smem = WideRowSmem<2, 1>;
  static constexpr int kWidth = kKeyColumns;

  class Order {
   public:
    using Smem = OwnQueries::Smem;
    __device__ __forceinline__ explicit Order(Smem& smem) : ring_(smem.rings[0]) {}
    template <class Load>
    __device__ __forceinline__ void send(const Load& k, const Load& v) {
      ring_.send<kValueColumns>(v);
      ring_.send<kKeyColumns>(k);
    }

   private:
    ChunkWriter<Smem::kSlots> ring_;
  };

  __device__ __forceinline__ OwnQueries(Smem& smem, int warpgroup)
      : smem_(smem), first_row_(warpgroup * kFragmentRows), ring_(smem.rings[0]) {}

  __device__ __forceinline__ void sum(const Params& params, const RowTask& task, const OfRows& lse,
                                      const OfRows& minus_delta, float (&dq)[kWidth / 2]) {
    sum_steps<true>(ring_, dq, [&](PackedScores& d_scores, PendingChunk<decltype(ring_)> after_earlier) CUBIND_INLINED {
      const KeyStep step = smem_.steps.receive(step_at_);
      float d_weights[kStepScores];
      float scores[kStepScores];
      ring_.start_scores<kValueColumns>(d_weights, smem_.queries[1], first_row_, 0, after_earlier);
      ring_.start_scores<kKeyColumns, true>(scores, smem_.queries[0], first_row_, 0, [&] { ring_.release(); });
      await_products<0>(scores, d_weights);
      find_slopes(params, task, step, lse, scores);
      find_d_scores<false, kStepTokens>(params, warp_place(task, step.first_key), scores, d_weights, lse, minus_delta);
      pack_fragment<Element>(d_scores, d_weights);
      return uniform(step.is_last) != 0;
    });
  }

 private:
  Smem& smem_;
  int first_row_;
  ChunkReader<Smem::kSlots> ring_;
  StepRing<KeyStep>::Position step_at_;
};

/// The first warpgroup finds the weights. The second makes the scores' gradients of them, and sends those back.
class SharedQueries {
 public:
  struct Smem : WideRowSmem<2, 2> {
    Mailbox<float, kStepScores> slopes;
    Mailbox<uint32_t, kStepScores / 2> d_scores;

    __device__ __forceinline__ void init_barriers() {
      WideRowSmem::init_barriers();
      slopes.init();
      d_scores.init();
    }
  };
  static constexpr int kWidth = kKeyHalf;

  class Order {
   public:
    using Smem = SharedQueries::Smem;
    __device__ __forceinline__ explicit Order(Smem& smem) : first_(smem.rings[0]), second_(smem.rings[1]) {}
    template <class Load>
    __device__ __forceinline__ void send(const Load& k, const Load& v) {
      send_side_by_side<kKeyColumns, kValueColumns>(first_, k, 0, second_, v, 0);
      send_side_by_side<kKeyHalf, kKeyHalf>(first_, k, 0, second_, k, kKeyHalf);
    }

   private:
    ChunkWriter<Smem::kSlots> first_, second_;
  };

  __device__ __forceinline__ SharedQueries(Smem& smem, int warpgroup)
      : smem_(smem), warpgroup_(warpgroup), ring_(smem.rings[warpgroup]) {}

  __device__ __forceinline__ void sum(const Params& params, const RowTask& task, const OfRows& lse,
                                      const OfRows& minus_delta, float (&dq)[kWidth / 2]) {
    if (warpgroup_ == 0) {
      sum_steps(ring_, dq, [&](PackedScores& d_scores, PendingChunk<decltype(ring_)> after_earlier) CUBIND_INLINED {
        float scores[kStepScores];
        const KeyStep step = multiply<kKeyColumns>(scores, smem_.queries[0], after_earlier);
        find_slopes(params, task, step, lse, scores);
        smem_.slopes.send(slopes_at_, scores);
        smem_.d_scores.receive(d_scores_at_, [&](int i, uint32_t pair) { d_scores[i] = pair; });
        return uniform(step.is_last) != 0;
      });
    } else {
      sum_steps(ring_, dq, [&](PackedScores& d_scores, PendingChunk<decltype(ring_)> after_earlier) CUBIND_INLINED {
        float values[kStepScores];
        const KeyStep step = multiply<kValueColumns>(values, smem_.queries[1], after_earlier);
        if constexpr (kWeighsByFunction) {
          float slopes[kStepScores];
          smem_.slopes.receive(slopes_at_, [&](int i, float slope) { slopes[i] = slope; });
          find_d_scores<false, kStepTokens>(params, warp_place(task, step.first_key), slopes, values, lse, minus_delta);
        } else {
          smem_.slopes.receive(slopes_at_,
                               [&](int i, float slope) { values[i] = (values[i] + minus_delta(i)) * slope; });
        }
        pack_fragment<Element>(d_scores, values);
        smem_.d_scores.send(d_scores_at_, d_scores);
        return uniform(step.is_last) != 0;
      });
    }
  }

 private:
  template <int kFeatures, class After>
  __device__ __forceinline__ KeyStep multiply(float (&products)[kStepScores], const QueryTile& tile,
                                              const After& after_earlier) {
    const KeyStep step = smem_.steps.receive(step_at_);
    ring_.template start_scores<kFeatures>(products, tile, 0, 0, after_earlier);
    await_products<0>(products);
    ring_.release();
    return step;
  }

  Smem& smem_;
  int warpgroup_;
  ChunkReader<Smem::kSlots> ring_;
  StepRing<KeyStep>::Position step_at_;
  RingPosition<1> slopes_at_, d_scores_at_;
};

template <class Math>
__device__ __forceinline__ void run_dq(const TensorMaps& maps, const Params& params, const Queue& queue,
                                       const RowStatistics& statistics, Element* dq) {
  using Smem = typename Math::Smem;
  const auto sum_and_store = [&](Smem& smem, int warpgroup) CUBIND_INLINED {
    Math math(smem, warpgroup);
    const int first = kSharesQueries ? warpgroup * Math::kWidth : 0;
    take_tasks(smem, kSharesQueries ? 0 : warpgroup, [&](const RowTask& task, bool is_busy) CUBIND_INLINED {
      float sums[Math::kWidth / 2];
      clear(sums);
      if (is_busy) {
        const int64_t row = statistics.offset(params, task.batch, task.head, task.first_query);
        math.sum(params, task, OfRows(statistics.lse, row), OfRows(statistics.minus_delta, row), sums);
        smem.resident_ring.release(0);
      }
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Element* row =
            query_row(params, dq + first, params.q_strides, task, task.first_query + fragment_row() + 8 * half);
        store_row(row, sums, half, params.rule.scale, params.dim - first);
      }
    });
  };
  using Loader = RowLoader<2, false, WideKeyStream<typename Math::Order>>;
  run_roles<Smem>([&](Smem& smem) { Loader(params, maps, smem).run(queue); }, sum_and_store);
}

__global__ void __launch_bounds__(kThreads, 1)
    wide_backward_queries(const __grid_constant__ TensorMaps maps, const __grid_constant__ KernelParams params,
                          const __grid_constant__ Queue queue, const __grid_constant__ RowStatistics statistics,
                          Element* dq) {
  if constexpr (kSharesQueries) {
    run_dq<SharedQueries>(maps, params, queue, statistics, dq);
  } else {
    run_dq<OwnQueries>(maps, params, queue, statistics, dq);
  }
}

}  // namespace cubind::attention
