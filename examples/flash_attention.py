"""FlashAttention-4 as a differentiable JAX op. It needs a GPU, cubind[from-torch,cutedsl] and flash-attn-4."""

import jax
import jax.numpy as jnp

import cubind as cb

flash_attn_func = cb.from_torch("flash_attn.cute:flash_attn_func")


def recorded(q, k, v):
    out, _ = flash_attn_func(q, k, v, causal=True)
    return out


def expected(q, k, v):
    return jax.nn.dot_product_attention(q, k, v, is_causal=True)


inputs = tuple(jax.random.normal(jax.random.key(0), (3, 2, 384, 4, 128), jnp.bfloat16))


def run(attend):
    """The result, and the three gradients."""
    out, pull_back = jax.vjp(attend, *inputs)
    return jnp.stack([out, *pull_back(out)]).astype(jnp.float32)


if __name__ == "__main__":
    got, want = jax.jit(lambda: (run(recorded), run(expected)))()
    error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
    print(f"the result and the gradients differ from JAX's by {error:.2%}")
    assert error < 0.02
