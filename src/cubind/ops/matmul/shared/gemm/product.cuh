// The kernel of a product that only stores its sums.
#pragma once

#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"
#include "cubind/ops/matmul/shared/gemm/store.cuh"

namespace cubind::gemm {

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
    smem.loop.sum(params, [&](const Work& work, int row, const typename Mainloop<Config>::Sums& sums) {
      smem.staging.template store<Type{Config::type}, Config::aligned>(c, work, row, work.column, sums);
    });
    wait_for_bulk_reads();
  }
}

}  // namespace cubind::gemm
