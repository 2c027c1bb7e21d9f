"""A softmax that Triton compiles and cubind launches. Triton needs no GPU and no PyTorch for that."""

import functools
import math

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

import cubind as cb


@triton.jit
def softmax_rows(x, out, n, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    places = tl.program_id(0).to(tl.int64) * n + columns
    row = tl.load(x + places, mask=columns < n, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(out + places, weights / tl.sum(weights), mask=columns < n)


@functools.cache
def compile_for(arch, width):
    types = {"x": "*fp32", "out": "*fp32", "n": "i32", "WIDTH": "constexpr"}
    source = triton.compiler.ASTSource(softmax_rows, types, constexprs={"WIDTH": width})
    target = GPUTarget("cuda", int(arch.removeprefix("sm_").rstrip("af")), 32)
    compiled = triton.compile(source, target=target, options={"num_warps": 4})
    return cb.Module.from_cubin(compiled.asm["cubin"])[compiled.metadata.name], compiled.metadata


@cb.op(outputs=lambda x: x, reference=jax.nn.softmax, signature="... n -> ... n")
def softmax(plan, x, out):
    n = x.shape[-1]
    if x.dtype != "float32" or not isinstance(n, int) or n > 16384:
        raise cb.Unsupported(f"needs float32 rows of a known length up to 16384, found {x.dtype} and {n}")
    kernel, needs = compile_for(plan.arch, triton.next_power_of_2(n))
    rows = math.prod(x.shape[:-1])
    # Triton drops the constexpr parameters, and appends two pointers to memory of which each program has a share.
    hidden = [
        plan.scratch((rows, size), "uint8") if size else None
        for size in (needs.global_scratch_size, needs.profile_scratch_size)
    ]
    plan.launch(kernel, grid=rows, block=32 * needs.num_warps, smem_bytes=needs.shared, args=(x, out, n, *hidden))


x = jax.random.normal(jax.random.key(0), (37, 1000))
y = jax.jit(softmax)(x)
assert jnp.allclose(y, jax.nn.softmax(x), rtol=1e-5, atol=0)
print(y.shape)
