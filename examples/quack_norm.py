"""quack's RMSNorm as a differentiable JAX op. It needs a Hopper GPU, cubind[from-torch,cutedsl] and quack-kernels."""

import jax
import jax.numpy as jnp

import cubind as cb

recorded = cb.from_torch("quack:rmsnorm")


def expected(x, weight):
    x = x.astype(jnp.float32)
    return (x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * weight).astype(weight.dtype)


x, cotangent = jax.random.normal(jax.random.key(0), (2, 256, 1024), jnp.bfloat16)
weight = jax.random.normal(jax.random.key(1), (1024,), jnp.bfloat16)


def run(norm):
    """The result, and both gradients."""
    out, pull_back = jax.vjp(norm, x, weight)
    return jnp.vstack([out, *pull_back(cotangent)]).astype(jnp.float32)


if __name__ == "__main__":
    got, want = jax.jit(lambda: (run(recorded), run(expected)))()
    error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
    print(f"the result and the gradients differ from JAX's by {error:.2%}")
    assert error < 0.02
