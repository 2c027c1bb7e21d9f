// CUTLASS's device API for Hopper, whose host code encodes tensor maps and launches clusters.
// clang-format off
#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

using Bf16 = cutlass::bfloat16_t;
using Rows = cutlass::layout::RowMajor;
using Tile = cute::Shape<cute::_128, cute::_64, cute::_64>;
using Cluster = cute::Shape<cute::_2, cute::_1, cute::_1>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto,
    float, float, float, Rows, 4, float, Rows, 4, cutlass::epilogue::NoSmemWarpSpecialized>::CollectiveOp;
using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Bf16, Rows, 8, Bf16, cutlass::layout::ColumnMajor, 8, float,
    Tile, Cluster, cutlass::gemm::collective::StageCount<3>, cutlass::gemm::KernelTmaWarpSpecialized>::CollectiveOp;
using Gemm = cutlass::gemm::device::GemmUniversalAdapter<
    cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, Mainloop, Epilogue>>;

cutlass::Status gemm(const Bf16* a, const Bf16* b, float* out, int m, int n, int k, float alpha, cudaStream_t stream) {
  const auto rows_of = [](int64_t length) { return cute::make_stride(length, cute::_1{}, int64_t{0}); };
  const Gemm::Arguments arguments{cutlass::gemm::GemmUniversalMode::kGemm,
                                  {m, n, k},
                                  {a, rows_of(k), b, rows_of(k)},
                                  {{alpha, 0.0f}, out, rows_of(n), out, rows_of(n)}};
  const cutlass::Status status = Gemm::can_implement(arguments);
  return status != cutlass::Status::kSuccess ? status : Gemm().run(arguments, nullptr, stream);
}
