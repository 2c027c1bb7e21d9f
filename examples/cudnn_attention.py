"""cuDNN Frontend's Hopper block-sparse attention as a differentiable JAX op, checked against cubind's own.

It needs an H100, cubind[cutedsl] and nvidia-cudnn-frontend. The op is in python/cubind/_bench/peers/cudnn_sparse, since
`cubind bench attention` times it too. That folder uses only public names: copy it to start an op of your own.
"""

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.peers import cudnn_sparse

q, k, v = jax.random.normal(jax.random.key(0), (3, 1, 4, 1024, 128), jnp.bfloat16)
# Each block of 128 queries sees three random blocks of keys.
indices = jnp.sort(jax.random.uniform(jax.random.key(1), (1, 4, 8, 8)).argsort()[..., :3])
counts = jnp.full((1, 4, 8), 3)


def theirs(q, k, v):
    return cudnn_sparse.attention(q, k, v, indices, counts, block=128, full_rows=True)


def ours(q, k, v):
    return cb.attention(q, k, v, cb.BlockMask(indices, counts, block_size=128), layout="bhsd")


def results(attend):
    gradient = jax.grad(lambda *qkv: jnp.square(attend(*qkv).astype(jnp.float32)).sum(), argnums=(0, 1, 2))
    return jnp.stack([jax.jit(attend)(q, k, v), *jax.jit(gradient)(q, k, v)]).astype(jnp.float32)


for name, got, expected in zip(("out", "dq", "dk", "dv"), results(theirs), results(ours), strict=True):
    error = jnp.linalg.norm(got - expected) / jnp.linalg.norm(expected)
    print(f"{name} differs by {error:.2%}")
    assert error < 0.01
