"""A transpose that loads its tiles with Hopper's TMA. cubind encodes the tensor map at launch."""

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module(r"""
struct alignas(64) TensorMap { char opaque[128]; };

__global__ void transpose(const __grid_constant__ TensorMap map, float* out, int rows, int columns) {
  alignas(128) __shared__ float tile[32][32];
  __shared__ unsigned long long arrived;
  const unsigned to = __cvta_generic_to_shared(tile), barrier = __cvta_generic_to_shared(&arrived);
  const int first_row = blockIdx.x * 32, first_column = blockIdx.y * 32;

  if (threadIdx.x == 0 && threadIdx.y == 0) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(barrier) : "memory");
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], 32 * 32 * 4;" ::"r"(barrier) : "memory");
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(first_column), "r"(first_row), "r"(barrier) : "memory");
  }
  __syncthreads();
  for (int done = 0; !done;) {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], 0; selp.s32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(barrier) : "memory");
  }

  const long long row = first_row + threadIdx.x, column = first_column + threadIdx.y;
  if (row < rows && column < columns) out[column * rows + row] = tile[threadIdx.x][threadIdx.y];
}""")


@cb.op(outputs=lambda x: cb.Spec(x.shape[::-1], x.dtype), reference=lambda x: x.T, signature="m n -> n m")
def transposed(plan, x, out):
    if not plan.arch.startswith("sm_90"):
        raise cb.Unsupported(f"needs sm_90, found {plan.arch}")
    if x.dtype != "float32":
        raise cb.Unsupported(f"needs float32, found {x.dtype}")
    rows, columns = x.shape
    grid = (cb.ceil_div(rows, 32), cb.ceil_div(columns, 32))
    tiles = cb.TensorMap(x, box=(32, 32))
    plan.launch(module["transpose"], grid=grid, block=(32, 32), args=(tiles, out, rows, columns))


x = jnp.arange(100.0 * 72).reshape(100, 72)
y = jax.jit(transposed)(x)
assert (y == x.T).all()
print(y.shape)
