// The casts of a matmul's wide operand, which the build compiles. Hopper's Plans use them too.
#include "cubind/ops/matmul/shared/row_cast.cuh"

namespace cubind::mxfp8 {

extern "C" __global__ void __launch_bounds__(kCastThreads) cast_rows_to_mxfp8(const __grid_constant__ RowCast cast) {
  cast_rows_of_any_type<kBlock>(cast);
}

extern "C" __global__ void __launch_bounds__(kCastThreads) cast_rows_to_fp8(const __grid_constant__ RowCast cast) {
  cast_rows_of_any_type<kWideBlock>(cast);
}

}  // namespace cubind::mxfp8
