// The grouped products that the build compiles: one kernel for each type of operand, which serves all three.
#include "cubind/ops/matmul/grouped/portable_params.cuh"
#include "cubind/ops/matmul/shared/portable_mainloop.cuh"

namespace cubind::grouped {

namespace portable = mxfp8::portable;
using portable::Form;

/// Moves a tile from its place among all blocks of rows to its group's rows. Leftover rows get no terms.
__device__ __forceinline__ void find_group(const PortableParams& params, portable::Tile& tile) {
  const int block = tile.row / portable::kTileSide;
  int group = 0;
  for (int end = params.groups + 1; end - group > 1;) {
    const int middle = (group + end) / 2;
    (params.block_starts[middle] <= block ? group : end) = middle;
  }
  const bool is_leftover = group == params.groups;
  const int start = params.starts[group];
  const int size = (is_leftover ? params.matmul.product.a.lines : params.starts[group + 1]) - start;
  const mxfp8::Index before = mxfp8::Index{block - params.block_starts[group]} * portable::kTileSide;
  tile.entry = group;
  tile.row = start + before;
  tile.rows =
      is_leftover && !params.zero_leftover ? 0 : max(min(size - before, mxfp8::Index{portable::kTileSide}), 0LL);
  if (is_leftover) tile.end_term = 0;
}

template <Form kForm, class Element>
__device__ __forceinline__ void multiply_groups(const PortableParams& params) {
  const mxfp8::ProductParams& product = params.matmul.product;
  const bool groups_rows = params.tiles_down > 0;
  portable::Tile tile(product,
                      groups_rows ? params.tiles_down : device::ceil_div(product.a.lines, portable::kTileSide));
  if (groups_rows) {
    find_group(params, tile);
    if (tile.rows == 0) return;
  } else {
    constexpr bool kHasBlocks = kForm == Form::kBlockwise;
    const int* starts = (kHasBlocks ? params.block_starts : params.starts) + tile.entry;
    tile.first_term = starts[0] * (kHasBlocks ? mxfp8::kWideBlock : 1);
    tile.end_term = starts[1] * (kHasBlocks ? mxfp8::kWideBlock : 1);
  }
  portable::Smem& smem = device::dynamic_smem<portable::Smem>();
  portable::sum_tile<kForm, kForm, Element>(product, tile, smem);
  portable::store_tile(params.matmul, groups_rows ? 0 : tile.entry, tile, smem);
}

extern "C" __global__ void __launch_bounds__(portable::kThreads, 2)
    grouped_bfloat16(const __grid_constant__ PortableParams params) {
  multiply_groups<Form::kHalves, device::Bf16>(params);
}

extern "C" __global__ void __launch_bounds__(portable::kThreads, 2)
    grouped_float16(const __grid_constant__ PortableParams params) {
  multiply_groups<Form::kHalves, device::Fp16>(params);
}

extern "C" __global__ void __launch_bounds__(portable::kThreads, 2)
    grouped_float8_e4m3fn(const __grid_constant__ PortableParams params) {
  multiply_groups<Form::kBlockwise, device::Bf16>(params);
}

}  // namespace cubind::grouped
