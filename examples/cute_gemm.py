"""A matrix product in CuTe C++, with TMA and wgmma. It needs the extra `cubind[cutlass]`, and Hopper."""

import math
from pathlib import Path

import jax
import jax.numpy as jnp

import cubind as cb

module = cb.Module.from_file(Path(__file__).with_suffix(".cu"))
TILE = 64


@cb.op(
    outputs=lambda a, b: cb.Spec((*a.shape[:-1], b.shape[-2]), "float32"),
    reference=lambda a, b: a.astype("float32") @ b.astype("float32").swapaxes(-1, -2),
    signature="... m k, ... n k -> ... m n",
)
def times_transposed(plan, a, b, out):
    if plan.arch != "sm_90a":
        raise cb.Unsupported(f"needs sm_90a, found {plan.arch}")
    if a.dtype != "bfloat16" or b.dtype != "bfloat16":
        raise cb.Unsupported(f"needs bfloat16, found {a.dtype} and {b.dtype}")
    batch, (m, k), n = math.prod(a.shape[:-2]), a.shape[-2:], b.shape[-2]
    plan.require((k > 0) & (k % 8 == 0), "k must be a positive multiple of 8, since TMA needs rows of 16 bytes")
    a_tiles = cb.TensorMap(a, shape=(batch, m, k), box=(1, TILE, TILE), swizzle_bytes=128)
    b_tiles = cb.TensorMap(b, shape=(batch, n, k), box=(1, TILE, TILE), swizzle_bytes=128)
    grid = (batch, cb.ceil_div(m, TILE), cb.ceil_div(n, TILE))
    plan.launch(module["gemm_tn"], grid=grid, block=128, args=(a_tiles, b_tiles, out, m, n, k))


# Sums of small integers are exact in any order.
a = jax.random.randint(jax.random.key(0), (200, 328), -4, 5).astype(jnp.bfloat16)
b = jax.random.randint(jax.random.key(1), (136, 328), -4, 5).astype(jnp.bfloat16)
c = jax.jit(times_transposed)(a, b)
assert (c == jnp.matmul(a, b.T, preferred_element_type=jnp.float32)).all()
print(c.shape)
