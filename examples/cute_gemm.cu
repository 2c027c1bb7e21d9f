// out = a @ b.T for each entry of a batch. TMA loads the tiles, and wgmma multiplies them.
#include <cute/tensor.hpp>
// CuTe's other headers need that one first.
#include <cute/arch/copy_sm90_tma.hpp>

using namespace cute;

struct alignas(64) TensorMap {
  char opaque[128];
};

// One warpgroup makes a square of the output. A row of a tile is 128 bytes, as the tensor maps' swizzle is.
constexpr int kTile = 64;
constexpr int kStages = 2;
using TileShape = Shape<Int<kTile>, Int<kTile>>;
using Ring = decltype(tile_to_shape(GMMA::Layout_K_SW128_Atom<bfloat16_t>{}, append(TileShape{}, Int<kStages>{})));
using Multiply = SM90_64x64x16_F32BF16BF16_SS<GMMA::Major::K, GMMA::Major::K>;

__global__ void __launch_bounds__(128)
    gemm_tn(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, float* out, int m, int n, int k) {
  alignas(1024) __shared__ bfloat16_t a_memory[cosize_v<Ring>];
  alignas(1024) __shared__ bfloat16_t b_memory[cosize_v<Ring>];
  __shared__ uint64_t arrived[kStages];
  const int entry = blockIdx.x, first_row = blockIdx.y * kTile, first_column = blockIdx.z * kTile;
  const int steps = ceil_div(k, kTile);

  // TMA gives zeros past the edges, so no size has to be a multiple of the tile.
  const auto load = [&](int step) {
    if (threadIdx.x != 0 || step >= steps) return;
    constexpr auto kHint = static_cast<uint64_t>(TMA::CacheHintSm90::EVICT_NORMAL);
    const int stage = step % kStages, offset = stage * kTile * kTile;
    set_barrier_transaction_bytes(arrived[stage], 2 * kTile * kTile * sizeof(bfloat16_t));
    SM90_TMA_LOAD_3D::copy(&a, &arrived[stage], kHint, a_memory + offset, step * kTile, first_row, entry);
    SM90_TMA_LOAD_3D::copy(&b, &arrived[stage], kHint, b_memory + offset, step * kTile, first_column, entry);
  };
  if (threadIdx.x == 0) {
    for (uint64_t& barrier : arrived) initialize_barrier(barrier, 1);
    tma_store_fence();  // Shows the barriers to TMA.
  }
  __syncthreads();
  for (int step = 0; step < kStages; ++step) load(step);

  auto mma = make_tiled_mma(Multiply{});
  auto mine = mma.get_slice(threadIdx.x);
  Tensor a_tiles = mine.partition_fragment_A(make_tensor(make_smem_ptr(&a_memory[0]), Ring{}));
  Tensor b_tiles = mine.partition_fragment_B(make_tensor(make_smem_ptr(&b_memory[0]), Ring{}));
  Tensor sums = partition_fragment_C(mma, TileShape{});
  clear(sums);

  for (int step = 0; step < steps; ++step) {
    const int stage = step % kStages;
    wait_barrier(arrived[stage], step / kStages % 2);
    warpgroup_fence_operand(sums);
    warpgroup_arrive();
    gemm(mma, a_tiles(_, _, _, stage), b_tiles(_, _, _, stage), sums);
    warpgroup_commit_batch();
    warpgroup_wait<0>();
    warpgroup_fence_operand(sums);
    __syncthreads();  // Every warp has read the stage.
    load(step + kStages);
  }

  Tensor places = mine.partition_C(make_identity_tensor(TileShape{}));
  CUTE_UNROLL
  for (int i = 0; i < size(sums); ++i) {
    const int64_t row = first_row + get<0>(places(i)), column = first_column + get<1>(places(i));
    if (row < m && column < n) out[(int64_t{entry} * m + row) * n + column] = sums(i);
  }
}
