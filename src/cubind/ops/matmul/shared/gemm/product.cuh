// The kernel of a product that only stores its sums.
#pragma once

#include "cubind/ops/matmul/shared/gemm/mainloop.cuh"
#include "cubind/ops/matmul/shared/gemm/store.cuh"

namespace cubind::gemm {

/// The math warpgroups call it. `amend(entry, row, column, sums)` may change each fragment before it is stored.
template <class Config, class Amend = Nothing>
__device__ __forceinline__ void sum_and_store(Mainloop<Config>& loop, Staging<Config::pieces>& staging,
                                              const Params& params, const Result& c, Amend amend = {}) {
  using Sums = typename Mainloop<Config>::Sums;
  constexpr Type kType{Config::type};
  if constexpr (Config::defers) {
    DeferredStore<kType, Config::aligned, Config::columns / 2> store(staging, c);
    const auto epilogue = [&](const Work& work, int row, Sums& sums) {
      store.finish();
      amend(work.entry, row, work.column, sums);
      store.hold(work, row, sums);
    };
    loop.sum(params, epilogue, [&] { store.step(); });
    store.finish();
  } else {
    loop.sum(params, [&](const Work& work, int row, Sums& sums) {
      amend(work.entry, row, work.column, sums);
      staging.template store<kType, Config::aligned>(c, work, row, work.column, sums);
    });
  }
  wait_for_bulk_reads();
}

/// A whole kernel. `make_amend()` runs once global memory may be read.
template <class Config, class MakeAmend>
__device__ __forceinline__ void multiply_and_store(const TensorMap& a, const TensorMap& b, const Params& params,
                                                   const Result& c, MakeAmend make_amend) {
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
    sum_and_store<Config>(smem.loop, smem.staging, params, c, make_amend());
  }
}

template <class Config>
__global__ void __launch_bounds__(kBlockThreads, 1)
    product(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
            const __grid_constant__ Params params, const __grid_constant__ Result c) {
  multiply_and_store<Config>(a, b, params, c, [] { return Nothing{}; });
}

}  // namespace cubind::gemm
