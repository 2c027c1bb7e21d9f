// The kernel of a product that only stores its sums.
#pragma once

#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"
#include "cubind/ops/matmul/shared/gemm/store.cuh"

namespace cubind::gemm {

/// The math warpgroups call it.
template <class Config>
__device__ __forceinline__ void sum_and_store(Mainloop<Config>& loop, Staging<Config::pieces>& staging,
                                              const Params& params, const Result& c) {
  using Sums = typename Mainloop<Config>::Sums;
  constexpr Type kType{Config::type};
  if constexpr (Config::defers) {
    DeferredStore<kType, Config::aligned, Config::columns / 2> store(staging, c);
    loop.sum(params, [&](const Work& work, int row, const Sums& sums) { store.hold(work, row, sums); }, [&] { store.step(); });
    store.finish();
  } else {
    loop.sum(params, [&](const Work& work, int row, const Sums& sums) {
      staging.template store<kType, Config::aligned>(c, work, row, work.column, sums);
    });
  }
  wait_for_bulk_reads();
}

template <class Config>
__global__ void __launch_bounds__(kBlockThreads, 1)
    product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
            const __grid_constant__ Params params, const __grid_constant__ Result c) {
  struct Smem {
    Mainloop<Config> loop;
    Staging<Config::pieces> staging;
  };
  static_assert(sizeof(Smem) <= Config::smem_bytes, "the Plan reserves too little shared memory");
  Smem& smem = dynamic_smem<Smem>();
  smem.loop.start();
  if (uniform(threadIdx.x / kWarpgroupThreads) == 0) {
    shrink_registers<40>();
    smem.loop.produce(a, b, params);
  } else {
    grow_registers<232>();
    sum_and_store<Config>(smem.loop, smem.staging, params, c);
  }
}

}  // namespace cubind::gemm
