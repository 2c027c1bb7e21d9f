// A step of the portable backward kernels. Warps work in pairs that hold the same tokens, and each takes one Product:
//
//                  kOfScores                    kOfValues
//   dot products   q.k                          d_out.v
//   arithmetic     weights  ----- handed to --> d_scores
//   sums           dv                           dk or dq
//
// A warp thus keeps one set of sums where it would keep two, and has the registers for twice the tokens. That nearly
// halves what the products read from shared memory, which is what limits them. Both warps run the same code for them.
#pragma once

#include "cubind/device/barrier.cuh"
#include "cubind/ops/attention/sparse/function/weights.cuh"
#include "cubind/ops/attention/sparse/portable/walks.cuh"

namespace cubind::attention {

inline constexpr int kStep = kDim > 128 ? 32 : 64;
inline constexpr int kScores = kStep / 2;

/// What a pair holds, and hands over.
struct PairSmem {
  Element held[2][kWarpTokens][kDim];  ///< By Product.
  union {
    /// Each weight's slope by its score, in fp32: rounded twice, dq would be less accurate.
    float4 slopes[kStacked][kScores / 4][32];
    /// In the order of the registers, so that each 32 words are a matrix for ldmatrix.
    uint32_t d_scores[kStacked][kScores / 2][32];
  };
};

/// backend.cpp reserves its size. A PairSmem for each pair follows it.
template <class Task>
struct alignas(256) StepSmem {
  Element streamed[2][kStep][kDim];  ///< By Product.
  /// lse and minus delta, of the streamed queries or the held ones.
  float statistics[2][64];
  Task task;

  __device__ __forceinline__ PairSmem* pairs() {
    static_assert(sizeof(StepSmem) == 2 * kStep * kRowBytes + 768, "the Plan reserves a different size");
    return reinterpret_cast<PairSmem*>(this + 1);
  }
};

__device__ __forceinline__ int pair_count() { return blockDim.x / 64; }

template <class Task>
class PairedWarp {
  static constexpr bool kHoldsKeys = Task::kHoldsKeys;

 public:
  /// The first half of the warps take kOfScores. With four pairs, each scheduler then has one warp of either kind.
  __device__ __forceinline__ PairedWarp(const Params& params, StepSmem<Task>& smem)
      : params_(params),
        smem_(smem),
        product_(uniform(threadIdx.x >= blockDim.x / 2)),
        pair_(uniform(threadIdx.x / 32) - product_ * pair_count()) {
    clear_all(sums_);
  }

  [[nodiscard]] __device__ __forceinline__ int product() const { return product_; }

  __device__ __forceinline__ void copy_held(const Source& head) const {
    const Span held = smem_.task.held;
    copy_rows<kWarpTokens>(shared_address(own().held[product_]), 0, head.from(held.begin + first_row()),
                           held.end - held.begin - first_row());
  }

  /// Of `count` queries, from this RowStatistics::offset.
  __device__ __forceinline__ void copy_statistics(int product, const RowStatistics& statistics, int64_t row,
                                                  int count) const {
    const float* from = (product == kOfScores ? statistics.lse : statistics.minus_delta) + row;
    const int at = 4 * lane_index();
    if (pair_ == 0 && at < count) copy_async(shared_address(&smem_.statistics[product][at]), from + at);
  }

  /// One warp of each pair calls it.
  __device__ __forceinline__ void copy_step(int product, const Source& source, int count) const {
    constexpr int kRows = kStep / 4;
#pragma unroll 1
    for (int row = pair_ * kRows; row < kStep; row += pair_count() * kRows) {
      copy_rows<kRows>(shared_address(smem_.streamed[product]), row, source, count);
    }
  }

  /// Waits for the copies. A barrier must come between this and the next ones.
  __device__ __forceinline__ void take_step(int code, bool keeps_d_scores) {
    commit_copies();
    wait_for_copies<0>();
    // Named barriers could let the warps of kOfScores start early. That gains 2 to 5%, but compute-sanitizer objects.
    __syncthreads();
    WarpValues<kStep> dots;
    dot_products(dots, shared_address(own().held[product_]), shared_address(smem_.streamed[product_]),
                 width_of(product_));
    if (product_ == kOfScores) {
      score_and_hide<false>(params_, smem_.task, code, first_row(), dots);
      if constexpr (kWeighsByFunction) {
        weigh_by_function(code, dots);
      } else if (params_.rule.has_slope()) {
        weigh<true>(dots);
      } else {
        weigh<false>(dots);
      }
    } else if (!kWeighsByFunction) {
      subtract_delta(dots);
    }
    // The warps that hand over need only arrive, but with a named barrier here racecheck reports races that are none.
    __syncthreads();
    if (has_sums()) {
      if (product_ == kOfValues) apply_slopes(code, dots);
      WarpPairs<kStep> weights;
#pragma unroll
      for (int matrix = 0; matrix < kStacked; ++matrix) pack_fragment<Element>(weights[matrix], dots[matrix]);
      if (product_ == kOfValues && keeps_d_scores) keep(weights);
      add_weighted(sums_, weights, shared_address(smem_.streamed[1 - product_]), width_of(1 - product_));
    }
  }

  /// Follows the last step of a kernel that holds keys.
  __device__ __forceinline__ void finish_function() {
    gradient_sums_.flush();
    if (product_ != kOfScores) return;
#pragma unroll
    for (int matrix = 0; matrix < kStacked; ++matrix) make_up_for_dropout(params_, sums_[matrix]);
  }

  /// Writes the held tile's rows that lie below `length`.
  __device__ __forceinline__ void store(Element* tensor, const RowStrides& strides, int length) const {
    const Task& task = smem_.task;
    __syncwarp();
#pragma unroll
    for (int eight = 0; eight < 2 * kStacked; ++eight) {
      const int token = task.held.begin + first_row() + 8 * eight + lane_row();
      store_row(token < length ? tensor + strides.offset(task.batch, task.head, token) : nullptr, sums_[eight / 2],
                eight % 2, product_ == kOfScores ? 1 : params_.rule.scale, width_of(1 - product_));
    }
  }

  [[nodiscard]] __device__ __forceinline__ bool has_sums() const { return kHoldsKeys || product_ == kOfValues; }

 private:
  __device__ __forceinline__ PairSmem& own() const { return smem_.pairs()[pair_]; }
  __device__ __forceinline__ int first_row() const { return pair_ * kWarpTokens; }
  __device__ __forceinline__ int width_of(int product) const {
    return product == kOfScores ? params_.dim : params_.v_dim;
  }

  /// For values 4 * group to 4 * group + 3 of a matrix.
  __device__ __forceinline__ float4 statistics_of(Product product, int matrix, int group) const {
    const float* of_queries = smem_.statistics[product];
    if constexpr (kHoldsKeys) {
      const float2 columns = *reinterpret_cast<const float2*>(of_queries + 8 * group + fragment_column());
      return {columns.x, columns.y, columns.x, columns.y};
    } else {
      const float* row = of_queries + first_row() + 16 * matrix + lane_row();
      return {row[0], row[0], row[8], row[8]};
    }
  }

  /// Turns scores into weights, and hands over their slopes.
  template <bool kHasSlope>
  __device__ __forceinline__ void weigh(WarpValues<kStep>& scores) const {
    // Read before the stores below, past which the compiler may not move them.
    float4 lse[kStacked][kScores / 4];
#pragma unroll
    for (int at = 0; at < kStacked * kScores / 4; ++at) {
      lse[at % kStacked][at / kStacked] = statistics_of(kOfScores, at % kStacked, at / kStacked);
    }
#pragma unroll
    for (int at = 0; at < kStacked * kScores / 4; ++at) {
      const int matrix = at % kStacked;
      const int group = at / kStacked;
      float* score = scores[matrix] + 4 * group;
      const auto weight = [&](int i, float of_row) {
        return fast_exp2(fmaf(score[i], params_.rule.exp2_scale, -of_row));
      };
      const auto slope = [&](int i) { return kHasSlope ? params_.rule.slope(score[i]) : 1; };
      const float4 own_lse = lse[matrix][group];
      const float4 four = {weight(0, own_lse.x), weight(1, own_lse.y), weight(2, own_lse.z), weight(3, own_lse.w)};
      own().slopes[matrix][group][lane_index()] = {four.x * slope(0), four.y * slope(1), four.z * slope(2),
                                                   four.w * slope(3)};
      score[0] = four.x;
      score[1] = four.y;
      score[2] = four.z;
      score[3] = four.w;
    }
  }

  __device__ __forceinline__ float statistic_of(Product product, int matrix, int i) const {
    const float4 four = statistics_of(product, matrix, i / 4);
    return i % 4 < 2 ? (i % 2 == 0 ? four.x : four.y) : (i % 2 == 0 ? four.z : four.w);
  }

  __device__ __forceinline__ void weigh_by_function(int code, WarpValues<kStep>& scores) const {
#pragma unroll
    for (int matrix = 0; matrix < kStacked; ++matrix) {
      float left[kScores];
#pragma unroll
      for (int i = 0; i < kScores; ++i) left[i] = scores[matrix][i];
      Weigher<kHoldsKeys, kStep>(params_, smem_.task.place(params_, code, first_row() + 16 * matrix))
          .weigh(params_, left, scores[matrix], [&](int i) { return statistic_of(kOfScores, matrix, i); });
#pragma unroll
      for (int i = 0; i < kScores; i += 4) {
        own().slopes[matrix][i / 4][lane_index()] = {left[i], left[i + 1], left[i + 2], left[i + 3]};
      }
    }
  }

  __device__ __forceinline__ void apply_function(int code, int matrix, float (&d_weights)[kScores]) {
    float left[kScores];
#pragma unroll
    for (int i = 0; i < kScores; i += 4) {
      const float4 four = own().slopes[matrix][i / 4][lane_index()];
      left[i] = four.x;
      left[i + 1] = four.y;
      left[i + 2] = four.z;
      left[i + 3] = four.w;
    }
    const WarpPlace place = smem_.task.place(params_, code, first_row() + 16 * matrix);
    const auto sums = find_d_scores<kHoldsKeys, kStep>(
        params_, place, left, d_weights, [&](int i) { return statistic_of(kOfScores, matrix, i); },
        [&](int i) { return statistic_of(kOfValues, matrix, i); });
    if constexpr (kHoldsKeys) gradient_sums_.add(params_, place, sums);
  }

  __device__ __forceinline__ void subtract_delta(WarpValues<kStep>& d_weights) const {
#pragma unroll
    for (int at = 0; at < kStacked * kScores / 4; ++at) {
      float* four = d_weights[at % kStacked] + at / kStacked * 4;
      const float4 minus_delta = statistics_of(kOfValues, at % kStacked, at / kStacked);
      four[0] += minus_delta.x;
      four[1] += minus_delta.y;
      four[2] += minus_delta.z;
      four[3] += minus_delta.w;
    }
  }

  /// That makes them d_scores.
  __device__ __forceinline__ void apply_slopes(int code, WarpValues<kStep>& d_weights) {
    if constexpr (kWeighsByFunction) {
#pragma unroll
      for (int matrix = 0; matrix < kStacked; ++matrix) apply_function(code, matrix, d_weights[matrix]);
      return;
    }
#pragma unroll
    for (int at = 0; at < kStacked * kScores / 4; ++at) {
      float* four = d_weights[at % kStacked] + at / kStacked * 4;
      const float4 slope = own().slopes[at % kStacked][at / kStacked][lane_index()];
      four[0] *= slope.x;
      four[1] *= slope.y;
      four[2] *= slope.z;
      four[3] *= slope.w;
    }
  }

  __device__ __forceinline__ void keep(const WarpPairs<kStep>& d_scores) const {
    __syncwarp();  // They take the place of the slopes.
#pragma unroll
    for (int at = 0; at < kStacked * kScores / 2; ++at) {
      own().d_scores[at % kStacked][at / kStacked][lane_index()] = d_scores[at % kStacked][at / kStacked];
    }
  }

  const Params& params_;
  StepSmem<Task>& smem_;
  int product_;
  int pair_;
  GradientSums gradient_sums_;
  WarpValues<kDim> sums_;
};

}  // namespace cubind::attention
