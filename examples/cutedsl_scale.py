"""A CuTe DSL launcher as an op. It needs cubind[cutedsl]; on the CPU the reference runs."""

import cutlass
import jax
import jax.numpy as jnp
from cutlass import cute

import cubind as cb


@cute.kernel
def scale_kernel(x: cute.Tensor, out: cute.Tensor, factor: cutlass.Constexpr):
    at = cute.arch.block_idx()[0] * 256 + cute.arch.thread_idx()[0]
    if at < cute.size(x):
        out[at] = x[at] * factor


@cute.jit
def launcher(stream, x: cute.Tensor, out: cute.Tensor, *, factor: cutlass.Constexpr):
    blocks = cute.ceil_div(cute.size(x), 256)
    scale_kernel(x, out, factor).launch(grid=(blocks, 1, 1), block=(256, 1, 1), stream=stream)


scale = cb.cutedsl.op(
    launcher, outputs=lambda x, factor: x, reference=lambda x, factor: x * factor, signature="... n -> ... n"
)

x = jnp.arange(4000.0).reshape(4, 1000)
assert (jax.jit(jax.vmap(lambda row: scale(row, factor=2.0)))(x) == 2 * x).all()
