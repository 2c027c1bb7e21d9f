// The main loop of every large product on Hopper: in 16 bits or blockwise fp8, over a batch or over groups.
//
// A warp finds the tiles, another loads their operands by TMA, and two copiers bring what TMA cannot. Two warpgroups
// sum 64 rows of each tile.
#pragma once

#include "cubind/device/cluster.cuh"
#include "cubind/ops/matmul/shared/gemm/scales.cuh"
#include "cubind/ops/matmul/shared/gemm/stage.cuh"

namespace cubind::gemm {

struct Nothing {
  template <class... Arguments>
  __device__ __forceinline__ void operator()(const Arguments&...) const {}
};

/// It lies in shared memory.
template <class Config>
class Mainloop {
 public:
  /// Of 64 rows of a tile.
  using Sums = float[Config::columns / 2];

  /// All threads of the cluster call it, and may then touch global memory. `more_readers` further threads will call
  /// for_each_work.
  __device__ __forceinline__ void start(int more_readers = 0) {
    if (threadIdx.x == 0) {
      ring_.init(kMathWarps * kCluster, 1 + kCopiers);
      queue_.init(32 + kCopiers + kMathWarps * 32 + more_readers);
    }
    sync_cluster<kCluster>();
    wait_for_previous_kernel();
    let_next_kernel_start();
  }

  /// The first warpgroup calls it. If the Config gathers an operand, the copiers run `gather(work)` for each tile. It
  /// gives a function of (stage, step), which starts cp.async into that stage.
  template <class Gather = int>
  __device__ __forceinline__ void produce(const TensorMap& a, const TensorMap& b, const Params& params,
                                          Gather gather = {}) {
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) {
      load(a, b, params);
    } else if (warp == 1) {
      schedule(params);
    } else if constexpr (kGathers) {
      copy(gather);
    } else if constexpr (Config::column_scales) {
      copy_scales(params.b);
    }
  }

  /// The next two call it. It runs `epilogue(work, first_row, sums)` for each 64 rows, if the first of them exists.
  /// In 16 bits, it runs `meanwhile()` beside each step of a tile but the first.
  template <class Epilogue, class Meanwhile = Nothing>
  __device__ __forceinline__ void sum(const Params& params, Epilogue epilogue, Meanwhile meanwhile = {}) {
    const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads) - 1;
    if constexpr (Config::scaled) {
      sum_scaled(params, warpgroup, epilogue);
    } else {
      Position at;
      for_each_work([&](const Work& work) {
        const int steps = steps_of(work);
        if (!has_rows(work, warpgroup)) return skip(at, steps);
        Sums sums;
        multiply(sums, at, steps, warpgroup, meanwhile);
        epilogue(work, work.row + warpgroup * kFragmentRows, sums);
      });
    }
  }

  /// Whole warps call it.
  template <class Body>
  __device__ __forceinline__ void for_each_work(Body body) {
    RingPosition<kQueued> at;
#pragma unroll 1
    for (uint32_t slot = queue_.take(at); exists(works_[slot]); slot = queue_.take(at)) {
      body(works_[slot]);
      __syncwarp();
      queue_.release(slot);
    }
  }

 private:
  using Position = RingPosition<Config::stages>;
  using Columns = ColumnScales<Config::column_scales ? Config::columns : 4>;
  static constexpr int kCluster = Config::cluster;
  static constexpr int kQueued = 4;
  static constexpr bool kGathers = Config::gathers_a || Config::gathers_b;
  static constexpr int kCopiers = kGathers || Config::column_scales ? kCopierThreads : 0;
  /// Registers hold the sums, and the product of one block for this many of their columns.
  static constexpr int kChunk = Config::columns == 256 ? 128 : Config::columns;
  static constexpr int kSpan = kSpanOf<Config::columns>;
  /// A step asks for the next one's stage and scales. Only this shape is faster so.
  static constexpr bool kLooksAhead = Config::columns == 256;
  static_assert(!kGathers || !Config::column_scales, "the copiers do one or the other");

  __device__ __forceinline__ static bool exists(const Work& work) { return uniform(work.terms) != kNoWork; }
  __device__ __forceinline__ static int steps_of(const Work& work) {
    return ceil_div(uniform(work.terms), Stage<Config>::kTerms);
  }
  __device__ __forceinline__ static bool has_rows(const Work& work, int fragment) {
    return uniform(work.row_end - work.row) > (Config::whole_tiles ? 0 : fragment * kFragmentRows);
  }

  __device__ __forceinline__ void schedule(const Params& params) {
    RingPosition<kQueued> at;
    const auto publish = [&](const Work& work) {
      if (lane_index() == 0) {
        queue_.wait_until_free(at);
        works_[at.slot] = work;
        queue_.filled(at.slot).arrive();
      }
      __syncwarp();
      at.advance();
    };
    Scheduler<Config>(params).for_each(publish);
    publish({0, 0, 0, kNoWork});
  }

  __device__ __forceinline__ void load(const TensorMap& a, const TensorMap& b, const Params& params) {
    // An operand with no elements has no map.
    if (params.k > 0 && params.entries > 0 && elect_one()) {
      if (!Config::gathers_a) prefetch_map(a);
      if (!Config::gathers_b) prefetch_map(b);
    }
    Position at;
    for_each_work([&](const Work work) {
      const int steps = steps_of(work);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        ring_.wait_until_free(at);
        if (elect_one()) stages_[at.slot].load(a, b, params, work, step, ring_.filled(at.slot));
      }
    });
    // The block must outlive the other block's arrivals on its barriers.
    for (int slot = 0; kCluster > 1 && slot < Config::stages; ++slot, at.advance()) ring_.wait_until_free(at);
  }

  template <class Gather>
  __device__ __forceinline__ void copy(Gather gather) {
    Position at;
    for_each_work([&](const Work work) {
      const int steps = steps_of(work);
      auto copy_step = gather(work);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        ring_.wait_until_free(at);
        copy_step(stages_[at.slot], step);
        ring_.filled(at.slot).arrive_after_copies();
      }
    });
    commit_copies();
    wait_for_copies<0>();
  }

  __device__ __forceinline__ void copy_scales(const OperandParams& b) {
    Position at;
    for_each_work([&](const Work work) {
      const int steps = steps_of(work);
      if (steps == 0) return;
      auto next = Columns::load(b, work, 0);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at.advance()) {
        const auto loaded = next;
        next = Columns::load(b, work, min(step + 1, steps - 1));
        ring_.wait_until_free(at);
        column_scales_[at.slot].put(loaded);
        ring_.filled(at.slot).arrive_after_stores();
      }
    });
  }

  __device__ __forceinline__ uint32_t take(Position& at, bool is_filled = false) {
    const uint32_t slot = at.slot;
    if (!is_filled) ring_.filled(slot).wait(at.parity);
    at.advance();
    if constexpr (kGathers) ProxyFence();
    return slot;
  }

  __device__ __forceinline__ void release(uint32_t slot) { ring_.template release_for_warp<kCluster>(slot); }

  __device__ __forceinline__ void skip(Position& at, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t slot = ring_.take(at);
      __syncwarp();
      release(slot);
    }
  }

  template <bool kAdd>
  __device__ __forceinline__ void start_step(Sums& sums, const Stage<Config>& stage, int warpgroup) const {
    const auto a = stage.a.operand(warpgroup * kFragmentRows);
    if constexpr (Config::fp16) {
      start_product<Fp16, Stage<Config>::kTerms, kAdd>(sums, a, stage.b.operand(0));
    } else {
      start_product<Bf16, Stage<Config>::kTerms, kAdd>(sums, a, stage.b.operand(0));
    }
  }

  /// Sums a warpgroup's rows of a tile in 16 bits.
  template <class Meanwhile>
  __device__ __forceinline__ void multiply(Sums& sums, Position& at, int steps, int warpgroup, Meanwhile meanwhile) {
    // Without the pin, the compiler clears the sums of every tile.
    if (steps == 0) return clear(sums), pin(sums);
    uint32_t slot = take(at);
    start_step<false>(sums, stages_[slot], warpgroup);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const uint32_t earlier = slot;
      slot = take(at);
      start_step<true>(sums, stages_[slot], warpgroup);
      await_products<1>();
      release(earlier);
      meanwhile();
    }
    await_products<0>(sums);
    release(slot);
  }

  template <class Epilogue>
  __device__ __forceinline__ void sum_scaled(const Params& params, int warpgroup, Epilogue epilogue) {
    Position at;
    RingPosition<kQueued> queued;
    RowScales<Config> scales;
    const auto aim = [&](const Work& work) { scales.aim(params, work, work.row + warpgroup * kFragmentRows); };
    uint32_t slot = queue_.take(queued);
    aim(works_[slot]);
    scales.advance(params);
#pragma unroll 1
    while (exists(works_[slot])) {
      const Work& work = works_[slot];
      const uint32_t next = queue_.take(queued);
      const int steps = steps_of(work);
      const bool is_active = has_rows(work, warpgroup);
      Sums sums;
      clear(sums);
      bool is_filled = false;
      int left = is_active ? steps : 0;
#pragma unroll 1
      do {
        if (left <= scales.kWindow) aim(works_[next]);
        scales.advance(params);
        if (kLooksAhead) scales.select(0);
#pragma unroll 1
        for (int step = 0; step < min(left, scales.kWindow); ++step) {
          if (!kLooksAhead) scales.select(step);
          const uint32_t stage = take(at, is_filled);
          add_block(sums, stage, warpgroup, scales, [&] {
            if constexpr (kLooksAhead) {
              scales.select(step + 1);
              is_filled = ring_.filled(at.slot).has_ended(at.parity);
            }
          });
        }
        left -= scales.kWindow;
      } while (left > 0);
      if (is_active) {
        epilogue(work, work.row + warpgroup * kFragmentRows, sums);
      } else {
        skip(at, steps);
      }
      __syncwarp();
      queue_.release(slot);
      slot = next;
    }
  }

  /// The tensor cores keep only 13 bits of a sum of fp8, so each block's product is scaled and added in fp32. While one
  /// warpgroup does that, the other keeps them busy.
  template <class Callback>
  __device__ __forceinline__ void add_block(Sums& sums, uint32_t slot, int warpgroup, const RowScales<Config>& scales,
                                            Callback look_ahead) {
    typename RowScales<Config>::Factors factors;
    scales.get(factors);
    [[maybe_unused]] float of_spans[Config::columns / kSpan];
#pragma unroll
    for (int first = 0; first < Config::columns; first += kChunk) {
      const bool is_last = first + kChunk == Config::columns;
      float product[kChunk / 2];
      start_product<E4m3, kBlockTerms, false>(product, stages_[slot].a.operand(warpgroup * kFragmentRows),
                                              stages_[slot].b.operand(first));
      if (is_last) look_ahead();
      const auto add_spans = [&](auto factor_of) {
        await_products<0>(product);
        if (is_last) release(slot);
#pragma unroll
        for (int i = 0; i < kChunk / 2; ++i) {
          sums[first / 2 + i] = fmaf(product[i], factor_of(2 * i / kSpan, i / 2 % 2), sums[first / 2 + i]);
        }
      };
      if constexpr (!Config::column_scales) {
        add_spans([&](int span, int half) { return factors[first / kSpan + span][half]; });
      } else {
#pragma unroll
        for (int span = 0; first == 0 && span < Config::columns / kSpan; ++span) {
          of_spans[span] = column_scales_[slot].of_span(span);
        }
        bool are_shared = true;
#pragma unroll
        for (int span = 0; span < kChunk / kSpan; ++span) are_shared &= !isnan(of_spans[first / kSpan + span]);
        if (__all_sync(kWholeWarp, are_shared)) {
          // It takes half the instructions, and gives the same bits.
          __syncwarp();
          add_spans([&](int span, int half) { return factors[0][half] * of_spans[first / kSpan + span]; });
        } else {
          add_columns(sums + first / 2, product, factors[0], column_scales_[slot], first);
          if (is_last) __syncwarp(), release(slot);
        }
      }
      pin(sums);
    }
  }

  /// Waits for the product of the columns from `first`, and adds it with a scale for each of them.
  __device__ __forceinline__ static void add_columns(float* sums, float (&product)[kChunk / 2],
                                                     const float (&of_rows)[2], const Columns& scales, int first) {
    // The vectors of scales for which there are registers while the product runs.
    constexpr int kEarly = Config::columns <= 128 ? kChunk / 16 : 2;
    float4 columns[kChunk / 16];
#pragma unroll
    for (int i = 0; i < kEarly; ++i) columns[i] = scales.read(first + 16 * i);
    await_products<0>(product);
#pragma unroll
    for (int i = 0; i < kChunk / 16; ++i) {
      if (i >= kEarly) columns[i] = scales.read(first + 16 * i);
      const float of_column[4] = {columns[i].x, columns[i].y, columns[i].z, columns[i].w};
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        sums[8 * i + j] = fmaf(product[8 * i + j], of_rows[j / 2 % 2] * of_column[j / 4 * 2 + j % 2], sums[8 * i + j]);
      }
    }
  }

  Stage<Config> stages_[Config::stages];
  Columns column_scales_[Config::stages];
  Work works_[kQueued];
  OperandRing<Config::stages> ring_;
  ThreadRing<kQueued> queue_;
};

}  // namespace cubind::gemm
