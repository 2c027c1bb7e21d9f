// The layer's products that gather an operand, or end in the gate or its gradient.
#pragma once

#include "cubind/ops/matmul/grouped/sm90/deferred.cuh"
#include "cubind/ops/matmul/grouped/sm90/epilogues.cuh"
#include "cubind/ops/matmul/grouped/sm90/gather.cuh"
#include "cubind/ops/matmul/shared/gemm/product.cuh"

namespace cubind::grouped {

/// Both roles get the loop, and `sum` the shared memory of its epilogue too.
template <class Config, class Own, class Produce, class Sum>
__device__ __forceinline__ void run_roles(Produce produce, Sum sum) {
  // A copier holds the number of each of its rows.
  constexpr int kProducerRegisters = Config::scaled || Config::defers ? 40 : 56;
  struct Smem {
    gemm::Mainloop<Config> loop;
    Own own;
  };
  static_assert(sizeof(Smem) <= Config::smem_bytes, "the Plan reserves too little shared memory");
  Smem& smem = device::dynamic_smem<Smem>();
  smem.loop.start();
  if (device::uniform(threadIdx.x / device::kWarpgroupThreads) == 0) {
    device::shrink_registers<kProducerRegisters>();
    produce(smem.loop);
  } else {
    device::grow_registers<252 - kProducerRegisters / 2>();
    sum(smem.loop, smem.own);
  }
}

/// With Config::gated it stores A and H, and else dH, p * A and the parts of dp.
template <class Config>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    gate_product(const __grid_constant__ device::TensorMap a, const __grid_constant__ device::TensorMap b,
                 const __grid_constant__ gemm::Params params, const __grid_constant__ GatherParams gather,
                 const __grid_constant__ TileParams tile) {
  using Own = Epilogues<packed::Type{Config::type}, Activation{Config::activation}>;
  using Stage = gemm::Stage<Config>;
  constexpr int kStepsAhead = 6;
  const auto gather_tile = [&](const gemm::Work& work) {
    const int prefetching_step = max(device::ceil_div(work.terms, Stage::kTerms) - kStepsAhead, 0);
    return [&, prefetching_step, lines = LineGather(gather, work)](Stage& stage, int step) {
      lines.copy(stage.a, step);
      if (!Config::gated && !Config::defers && step == prefetching_step) Own::prefetch_hidden(tile, work, Config::columns);
    };
  };
  const auto sum = [&](gemm::Mainloop<Config>& loop, Own& own) {
    if constexpr (Config::defers) {
      DeferredGate<Config> gate(reinterpret_cast<typename DeferredGate<Config>::Smem&>(own), tile);
      loop.sum(params, [&](const gemm::Work& work, int row, const typename gemm::Mainloop<Config>::Sums& sums) { gate.hold(work, row, sums); }, [&] { gate.step(); });
      gate.finish();
    } else
    loop.sum(params, [&](const gemm::Work& work, int row, const typename gemm::Mainloop<Config>::Sums& sums) {
      if constexpr (Config::gated) {
        own.template store_gate<Config::scaled>(tile, work, row, sums);
      } else {
        own.store_gradient(tile, work, row, sums);
      }
    });
  };
  run_roles<Config, Own>([&](gemm::Mainloop<Config>& loop) { loop.produce(a, b, params, gather_tile); }, sum);
}

/// A gradient of weights, in 16 bits.
template <class Config>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    gathering_outer(const __grid_constant__ device::TensorMap a, const __grid_constant__ device::TensorMap b,
                    const __grid_constant__ gemm::Params params, const __grid_constant__ GatherParams gather,
                    const __grid_constant__ gemm::Result c) {
  using Own = gemm::Staging<Config::pieces>;
  using Stage = gemm::Stage<Config>;
  const auto gather_tile = [&](const gemm::Work& work) {
    const int first_line = Config::gathers_a ? work.row : work.column;
    return [terms = TermGather<Stage>(gather, work, first_line)](Stage& stage, int step) mutable {
      if constexpr (Config::gathers_a) {
        terms.copy(stage.a, step);
      } else {
        terms.copy(stage.b, step);
      }
    };
  };
  run_roles<Config, Own>([&](gemm::Mainloop<Config>& loop) { loop.produce(a, b, params, gather_tile); },
                         [&](gemm::Mainloop<Config>& loop, Own& own) { gemm::sum_and_store(loop, own, params, c); });
}

}  // namespace cubind::grouped
