"""Liger Kernel's SwiGLU as a differentiable JAX op. It needs cubind[from-torch] and liger-kernel.

With no GPU, its Triton kernels run in the emulator.
"""

import jax
import jax.numpy as jnp

import cubind as cb

recorded = cb.from_torch("liger_kernel.ops.swiglu:LigerSiLUMulFunction.apply")


def expected(gate, up):
    return jax.nn.silu(gate) * up


gate, up, cotangent = jax.random.normal(jax.random.key(0), (3, 8, 1000))


def run(swiglu):
    """The result, and both gradients."""
    out, pull_back = jax.vjp(swiglu, gate, up)
    return jnp.stack([out, *pull_back(cotangent)])


if __name__ == "__main__":
    with cb.emulate("sm_90a" if jax.default_backend() == "cpu" else None):
        got, want = jax.jit(lambda: (run(recorded), run(expected)))()
    error = jnp.abs(got - want).max()
    print(f"the result and the gradients differ from JAX's by {error:.1e}")
    assert error < 1e-4
