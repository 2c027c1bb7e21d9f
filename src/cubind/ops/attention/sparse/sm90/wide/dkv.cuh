// dk and dv of wide heads. The sums of either, for 64 keys, fill a warpgroup's registers, so two share those keys. The
// first finds the weights and keeps dv. The second is sent the weights, finds the scores' gradients and keeps dk.
#pragma once

#include "cubind/ops/attention/sparse/sm90/column_sums.cuh"
#include "cubind/ops/attention/sparse/sm90/wide/chunks.cuh"

namespace cubind::attention {

/// Past dim 256 a warpgroup holds only half of the features, and each column is walked once for each half.
inline constexpr int kSlices = kDim > 256 ? 2 : 1;
inline constexpr int kKeySlice = whole_panels(kKeyColumns / kSlices);
inline constexpr int kValueSlice = whole_panels(kValueColumns / kSlices);
/// Both warpgroups read q from the first ring and d_out from the second. With slices, shared memory cannot keep them
/// so long: each warpgroup has a ring of its own, and its slice is loaded again.
inline constexpr bool kSharesRings = kSlices == 1;
inline constexpr int kSecondSlots =
    kSharesRings ? kStages * chunks_in(kValueColumns) / (chunks_in(kKeyColumns) + chunks_in(kValueColumns))
                 : kStages / 2;
inline constexpr int kFirstSlots = kStages - kSecondSlots;
static_assert(kFirstSlots > (kSharesRings ? chunks_in(kKeyColumns) : 1), "the warpgroups would wait for each other");
static_assert(kSecondSlots > (kSharesRings ? chunks_in(kValueColumns) : 1), "the warpgroups would wait for each other");

struct WideColumnSmem {
  OperandTile<Element, kStepTokens, kKeyColumns> k;
  OperandTile<Element, kStepTokens, kValueColumns> v;
  ChunkRing<kFirstSlots> first;
  ChunkRing<kSecondSlots> second;
  Mailbox<float, kStepScores> slopes;
  StepRing<ColumnStep> steps;
  ColumnTask task;
  OperandRing<1> resident_ring;

  __device__ __forceinline__ void init_barriers() {
    first.barriers.init(kSharesRings ? kMathThreads : kWarpgroupThreads);
    second.barriers.init(kSharesRings ? kMathThreads : kWarpgroupThreads);
    slopes.init();
    steps.init();
    resident_ring.init(kMathThreads);
  }
};

/// What the ColumnLoader streams to this kernel.
class WideQueryStream {
 public:
  using Smem = WideColumnSmem;
  static constexpr int kKeys = kStepTokens;
  static constexpr int kPassesPerKey = kSlices;

  __device__ __forceinline__ WideQueryStream(const Params& params, const TensorMaps& maps, const RowStatistics&,
                                             Smem& smem)
      : params_(params), maps_(maps), smem_(smem), first_(smem.first), second_(smem.second) {}

  __device__ __forceinline__ void send_queries(int batch, int head, const ColumnStep& step, int pass) {
    const auto loader = [&](const TensorMap& map, const Input<Element>& input) {
      return [&, entry = params_.entry_of(input, batch)](Chunk& chunk, OperandBarrier& done, int panels, int feature) {
        load_queries(chunk, map, done, entry, head, step.first_query, panels, feature);
      };
    };
    const auto q = loader(maps_.q, params_.q);
    const auto d_out = loader(maps_.d_out, params_.d_out);
    smem_.steps.send(step_at_, step);
    if constexpr (kSharesRings) {
      first_.send<kKeyColumns>(q);
      second_.send<kValueColumns>(d_out);
    } else {
      const int slice = pass % kSlices;
      send_side_by_side<kKeyColumns, kValueColumns>(first_, q, 0, second_, d_out, 0);
      send_side_by_side<kValueSlice, kKeySlice>(first_, d_out, slice * kValueSlice, second_, q, slice * kKeySlice);
    }
  }

 private:
  const Params& params_;
  const TensorMaps& maps_;
  Smem& smem_;
  ChunkWriter<kFirstSlots> first_;
  ChunkWriter<kSecondSlots> second_;
  StepRing<ColumnStep>::Position step_at_;
};

/// Two floats of global memory. A plain load would be moved down, past the products that are to hide it.
__device__ __forceinline__ float2 load_now(const float* pair) {
  float2 values;
  asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(values.x), "=f"(values.y) : "l"(pair) : "memory");
  return values;
}

template <bool kKeepsDv>
class WideColumnMath {
 public:
  __device__ __forceinline__ WideColumnMath(const Params& params, const RowStatistics& statistics,
                                            const Gradients& gradients, WideColumnSmem& smem)
      : params_(params),
        statistics_(statistics),
        gradients_(gradients),
        smem_(smem),
        first_(smem.first),
        second_(smem.second) {}

  __device__ __forceinline__ void run() {
    float sums[kSlice / 2];
    take_columns(
        smem_,
        [&](bool is_busy) CUBIND_INLINED {
          clear(sums);
          if (is_busy) sum_column(sums);
        },
        [&](const ColumnTask& task) {
          store_sums<kKeepsDv>(params_, gradients_, task, task.pass / kSlices * kStepTokens, sums,
                               task.pass % kSlices * kSlice);
        });
    gradient_sums_.flush();
  }

 private:
  static constexpr int kSlice = kKeepsDv ? kValueSlice : kKeySlice;

  __device__ __forceinline__ void sum_column(float (&sums)[kSlice / 2]) {
    if constexpr (kKeepsDv == kSharesRings) {
      sum_steps(second_, sums, [&](PackedScores& packed, PendingChunk<decltype(second_)> after) CUBIND_INLINED {
        return find(packed, after);
      });
    } else {
      sum_steps(first_, sums, [&](PackedScores& packed, PendingChunk<decltype(first_)> after) CUBIND_INLINED {
        return find(packed, after);
      });
    }
  }

  /// Gives the weights if this warpgroup keeps dv, and otherwise the scores' gradients.
  template <class After>
  __device__ __forceinline__ bool find(PackedScores& packed, const After& after_earlier) {
    const ColumnStep step = smem_.steps.receive(step_at_);
    // These come from L2, because TMA could refill a place that threads have read only after a fence.
    const float* row = (kKeepsDv ? statistics_.lse : statistics_.minus_delta) + int64_t{step.row_tile} * kFragmentRows;
    float2 of_queries[kStepScores / 4];
#pragma unroll
    for (int i = 0; i < kStepScores / 4; ++i) of_queries[i] = load_now(row + 8 * i + fragment_column());
    const auto of_query = [&](int i) { return i % 2 == 0 ? of_queries[i / 4].x : of_queries[i / 4].y; };
    const auto first_row = [&] { return smem_.task.pass / kSlices * kStepTokens; };
    float scores[kStepScores];
    if constexpr (kKeepsDv) {
      first_.start_scores<kKeyColumns>(scores, smem_.k, 0, 0, after_earlier);
      await_products<0>(scores);
      first_.release();
      params_.rule.score(scores);
      if (uniform(step.is_partial)) hide_in_step(params_, smem_.task, step, first_row(), 0, scores);
      float weights[kStepScores];
      Weigher<true, kStepTokens>(params_, step.warp_place(first_row())).weigh(params_, scores, weights, of_query);
      pack_fragment<Element>(packed, weights);
      smem_.slopes.send(mail_at_, scores);
    } else {
      second_.start_scores<kValueColumns>(scores, smem_.v, 0, 0, after_earlier);
      await_products<0>(scores);
      second_.release();
      if constexpr (kWeighsByFunction) {
        float slopes[kStepScores];
        smem_.slopes.receive(mail_at_, [&](int i, float slope) { slopes[i] = slope; });
        const float* lse = statistics_.lse + int64_t{step.row_tile} * kFragmentRows + fragment_column();
        const auto lse_of = [&](int i) { return __ldg(lse + i / 4 * 8 + i % 2); };
        const WarpPlace place = step.warp_place(first_row());
        const bool counts = kSlices == 1 || uniform(smem_.task.pass % kSlices == 0);
        const auto sums = find_d_scores<true, kStepTokens>(params_, place, slopes, scores, lse_of, of_query, counts);
        if (counts) gradient_sums_.add(params_, place, sums);
      } else {
        smem_.slopes.receive(mail_at_, [&](int i, float slope) { scores[i] = (scores[i] + of_query(i)) * slope; });
      }
      pack_fragment<Element>(packed, scores);
    }
    return uniform(step.is_last) != 0;
  }

  const Params& params_;
  const RowStatistics& statistics_;
  const Gradients& gradients_;
  WideColumnSmem& smem_;
  ChunkReader<kFirstSlots> first_;
  ChunkReader<kSecondSlots> second_;
  StepRing<ColumnStep>::Position step_at_;
  RingPosition<1> mail_at_;
  GradientSums gradient_sums_;
};

__global__ void __launch_bounds__(kThreads, 1)
    wide_backward_keys(const __grid_constant__ TensorMaps maps, const __grid_constant__ KernelParams params,
                       const __grid_constant__ Queue queue, const __grid_constant__ Columns columns,
                       const __grid_constant__ RowStatistics statistics, const __grid_constant__ Gradients gradients) {
  run_roles<WideColumnSmem>(
      [&](WideColumnSmem& smem) { ColumnLoader<WideQueryStream>(params, maps, statistics, smem).run(queue, columns); },
      [&](WideColumnSmem& smem, int warpgroup) CUBIND_INLINED {
        if (warpgroup == 0) {
          WideColumnMath<true>(params, statistics, gradients, smem).run();
        } else {
          WideColumnMath<false>(params, statistics, gradients, smem).run();
        }
      });
}

}  // namespace cubind::attention
