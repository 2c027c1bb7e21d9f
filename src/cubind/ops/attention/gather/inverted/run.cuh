// A block's run of steps over inverted lists (Hopper): which keys it holds, and which rows of queries it gathers.
//
// A block is one warpgroup, and several share an SM, so one's loads and stores go on beside another's products.
#pragma once

#include "cubind/device/wgmma.cuh"
#include "cubind/ops/attention/gather/inverted/tables.cuh"
#include "cubind/ops/attention/shared/gathered_rows.cuh"

namespace cubind::attention::gather {

using Rows = GatheredRows<4>;

/// Shared memory answers sooner than L2, and every step starts with these.
struct RunSmem {
  int2 steps[kMostRun];
  int pairs[kMostRun * kStepQueries];
};

class Run {
 public:
  /// The grid has a block for each run that a table may have, for the tables from `first_table` on.
  __device__ __forceinline__ Run(const Params& params, const Tables& tables, int first_table, RunSmem& smem)
      : params_(params),
        tables_(tables),
        smem_(smem),
        index_(first_table + blockIdx.x / ceil_div(tables.most_steps, tables.run)),
        table_(params, tables, index_) {
    const int first = blockIdx.x % ceil_div(tables.most_steps, tables.run) * tables.run;
    steps_ = uniform(min(tables.run, __ldg(tables.step_counts + index_) - first));
    const int64_t start = int64_t{index_} * tables.most_steps + first;
    if (static_cast<int>(threadIdx.x) < steps_) smem.steps[threadIdx.x] = __ldg(tables.steps + start + threadIdx.x);
    for (int at = threadIdx.x; at < steps_ * kStepQueries; at += kWarpgroupThreads) {
      smem.pairs[at] = __ldg(tables.pairs + start * kStepQueries + at);
    }
    __syncthreads();
  }

  /// It may be 0 or less.
  __device__ __forceinline__ int steps() const { return steps_; }
  __device__ __forceinline__ int table() const { return index_; }
  /// True if a step is the last, or the next has other keys.
  __device__ __forceinline__ bool ends_tile(int step) const {
    return uniform(step + 1 == steps_ || smem_.steps[step + 1].x != smem_.steps[step].x) != 0;
  }

  /// Of one of a step's 64 rows. Each is -1 for padding.
  __device__ __forceinline__ int pair(int step, uint32_t place) const {
    return place % kQueryRows < params_.group_heads ? smem_.pairs[step * kStepQueries + place / kQueryRows] : -1;
  }
  __device__ __forceinline__ int query_row(int step, uint32_t place) const {
    const int own = pair(step, place);
    return own < 0 ? -1 : row_of(params_, table_.group(params_, query_of(own)), place % kQueryRows);
  }
  /// It is -1 for a key that none of the table's queries sees.
  __device__ __forceinline__ int key_row(int step, int place) const {
    const int2 tile = smem_.steps[step];
    return place < tile.y ? first_key_row(params_, table_.first_group) + (64 * tile.x + place) * params_.kv_heads : -1;
  }

  template <class Keys, class Values>
  __device__ __forceinline__ void load_keys(int step, Keys& k, Values& v) const {
    const int row = key_row(step, Rows::own_row());
    Rows(row_in<kDim>(params_.k, row)).copy<Keys::kPanels>(k, 0);
    Rows(row_in<kValueDim>(params_.v, row)).copy<Values::kPanels>(v, 0);
  }

  /// Applies the scale, the end of the keys and the causal edge.
  __device__ __forceinline__ void score(int step, float (&scores)[32]) const {
    params_.rule.score(scores);
    const int2 tile = smem_.steps[step];
    int ends[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = query_of(max(pair(step, fragment_row() + 8 * half), 0));
      ends[half] = min(tile.y, table_.first_token + query + params_.shift + 1 - 64 * tile.x);
    }
    if (!__any_sync(kWholeWarp, min(ends[0], ends[1]) < 64)) return;
    hide_scores<64>(scores, 0, {}, [&](int row) { return Span{0, ends[row / 8]}; });
  }

 private:
  __device__ __forceinline__ int query_of(uint32_t pair) const { return tables_.list_tiles.quotient(pair); }

  const Params& params_;
  const Tables& tables_;
  RunSmem& smem_;
  int index_;
  Table table_;
  int steps_;
};

}  // namespace cubind::attention::gather
