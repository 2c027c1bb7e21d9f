"""The selection attention of Native Sparse Attention, from cuDNN Frontend: each token sees its own blocks of keys.

It needs a Hopper GPU, cubind[from-torch,cutedsl] and nvidia-cudnn-frontend.
"""

import jax
import jax.numpy as jnp

import cubind as cb


@cb.from_torch
def select(q, k, v, blocks, counts, starts):
    from cudnn import NSA

    # Without these, it would read the longest text's length from the GPU.
    longest = {"max_s_q": len(q), "max_s_k": len(q)}
    return NSA.selection_attention_wrapper(q, k, v, blocks, counts, starts, starts, block_size=64, **longest)[
        "o_tensor"
    ]


q = jax.random.normal(jax.random.key(0), (256, 16, 128), jnp.bfloat16)
k, v = jax.random.normal(jax.random.key(1), (2, 256, 1, 128), jnp.bfloat16)
blocks = jnp.sort(jax.random.uniform(jax.random.key(2), (256, 1, 4)).argsort()[..., :2])


def recorded():
    return select(q, k, v, blocks, jnp.full((256, 1), 2), jnp.array([0, 256]))


def expected():
    seen = (blocks[:, 0, :, None] == jnp.arange(256) // 64).any(1)
    return jax.nn.dot_product_attention(q, k, v, mask=seen[None])


def run(attend):
    return attend().astype(jnp.float32)


if __name__ == "__main__":
    got, want = jax.jit(lambda: (run(recorded), run(expected)))()
    error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
    print(f"the result differs from JAX's by {error:.2%}")
    assert error < 0.02
