"""cuDNN Frontend's block-sparse attention as a differentiable JAX op. Its two passes are separate functions.

It needs a Hopper GPU, cubind[from-torch,cutedsl] and nvidia-cudnn-frontend.
"""

import jax
import jax.numpy as jnp

import cubind as cb

forward = cb.from_torch("cudnn.block_sparse_attention:block_sparse_attention_forward")
backward = cb.from_torch("cudnn.block_sparse_attention:block_sparse_attention_backward")


def pull_back(saved, cotangents, **options):
    (q, k, v, indices), results = saved
    found = backward(cotangents["o_tensor"], q, k, v, results["o_tensor"], results["lse_tensor"], indices, **options)
    return found["dq_tensor"], found["dk_tensor"], found["dv_tensor"], None


forward.defvjp(lambda *inputs, **options: (results := forward(*inputs, **options), (inputs, results)), pull_back)

# Each block of 128 queries sees three random blocks of keys.
indices = jnp.sort(jax.random.uniform(jax.random.key(1), (1, 2, 8, 8)).argsort()[..., :3])
inputs = tuple(jax.random.normal(jax.random.key(0), (3, 1, 2, 1024, 128), jnp.bfloat16))


def recorded(q, k, v):
    return forward(q, k, v, indices, sparse_block_size=128)["o_tensor"]


def expected(q, k, v):
    return cb.attention(q, k, v, cb.BlockMask(indices, jnp.full((1, 2, 8), 3), block_size=128), layout="bhsd")


def run(attend):
    """The result, and the three gradients."""
    out, pull_back = jax.vjp(attend, *inputs)
    return jnp.stack([out, *pull_back(out)]).astype(jnp.float32)


if __name__ == "__main__":
    got, want = jax.jit(lambda: (run(recorded), run(expected)))()
    error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
    print(f"the result and the gradients differ from cubind's own by {error:.2%}")
    assert error < 0.02
