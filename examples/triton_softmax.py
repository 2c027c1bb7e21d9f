"""A softmax that Triton compiles and cubind launches. Triton needs no GPU and no PyTorch for that."""

import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

import cubind as cb


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (4, 8, 16)], key=["n"])
@triton.heuristics({"WIDTH": lambda args: triton.next_power_of_2(args["n"])})
@triton.jit
def softmax_rows(x, out, n, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places = tl.program_id(0).to(tl.int64) * n + columns
    row = tl.load(x + places, mask=columns < n, other=-float("inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row))
    tl.store(out + places, weights / tl.sum(weights), mask=columns < n)


@cb.op(
    outputs=lambda x: x,
    reference=jax.nn.softmax,
    signature="... n -> ... n",
    knobs={"config": cb.triton.configs(softmax_rows)},
)
def softmax(plan, x, out, *, config):
    n = x.shape[-1]
    if not isinstance(n, int) or n > 16384:
        raise cb.Unsupported(f"needs rows of a known length up to 16384, found {n}")
    cb.triton.launch(plan, softmax_rows, grid=math.prod(x.shape[:-1]), args=(x, out, n), config=config)


x = jax.random.normal(jax.random.key(0), (37, 1000))
y = jax.jit(softmax)(x)
assert jnp.allclose(y, jax.nn.softmax(x), rtol=1e-5, atol=0)
print(y.shape)
