// The layer's products that gather an operand, or end in the gate or its gradient.
#pragma once

#include "cubind/ops/matmul/grouped/sm90/cast_gate.cuh"
#include "cubind/ops/matmul/grouped/sm90/deferred_gate.cuh"
#include "cubind/ops/matmul/grouped/sm90/gather.cuh"
#include "cubind/ops/matmul/shared/gemm/product.cuh"

namespace cubind::grouped {

/// `sum` gets the loop, and the shared memory of its epilogue.
template <class Config, class Own, class Sum>
__device__ __forceinline__ void run_roles(const device::TensorMap& a, const device::TensorMap& b,
                                          const gemm::Params& params, const GatherParams& gather, Sum sum) {
  using Stage = gemm::Stage<Config>;
  struct Smem {
    gemm::Mainloop<Config> loop;
    Own own;
  };
  static_assert(sizeof(Smem) <= Config::smem_bytes, "the Plan reserves too little shared memory");
  Smem& smem = device::dynamic_smem<Smem>();
  smem.loop.start();
  if (device::uniform(threadIdx.x / device::kWarpgroupThreads) == 0) {
    device::shrink_registers<40>();
    smem.loop.produce(a, b, params, [&](const gemm::Work& work) {
      if constexpr (Config::colwise_a) {
        return [terms = TermGather<Stage>(gather, work)](Stage& stage, int step) mutable { terms.copy(stage.a, step); };
      } else {
        return [lines = LineGather(gather, work)](Stage& stage, int) mutable { lines.copy(stage.a); };
      }
    });
  } else {
    device::grow_registers<232>();
    sum(smem.loop, smem.own);
  }
}

/// With Config::gated it stores A and H, and else dH, p * A and the parts of dp.
template <class Config>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    gate_product(const __grid_constant__ device::TensorMap a, const __grid_constant__ device::TensorMap b,
                 const __grid_constant__ gemm::Params params, const __grid_constant__ GatherParams gather,
                 const __grid_constant__ TileParams tile) {
  const auto sum = [&](gemm::Mainloop<Config>& loop, Panels& panels) {
    using Sums = typename gemm::Mainloop<Config>::Sums;
    if constexpr (Config::scaled) {
      loop.sum(params, [&](const gemm::Work& work, int row, const Sums& sums) {
        store_cast_gate<packed::Type{Config::type}, Activation{Config::activation}>(panels, tile, work, row, sums);
      });
    } else {
      DeferredGate<Config> gate(panels, tile);
      loop.sum(
          params, [&](const gemm::Work& work, int row, const Sums& sums) { gate.hold(work, row, sums); },
          [&] { gate.step(); });
      gate.finish();
    }
  };
  run_roles<Config, Panels>(a, b, params, gather, sum);
}

/// It only stores its sums.
template <class Config>
__global__ void __launch_bounds__(gemm::kBlockThreads, 1)
    gathering_product(const __grid_constant__ device::TensorMap a, const __grid_constant__ device::TensorMap b,
                      const __grid_constant__ gemm::Params params, const __grid_constant__ GatherParams gather,
                      const __grid_constant__ gemm::Result c) {
  using Own = gemm::Staging<Config::pieces>;
  run_roles<Config, Own>(a, b, params, gather,
                         [&](gemm::Mainloop<Config>& loop, Own& own) { gemm::sum_and_store(loop, own, params, c); });
}

}  // namespace cubind::grouped
