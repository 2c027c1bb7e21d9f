"""The workload of the shipped Hopper table: `cubind tune benchmarks/top_k_attention.py:step block=128`."""

import jax
import jax.numpy as jnp

import cubind as cb
from cubind._bench.top_k import TopK


def step(block=128, heads=12, tokens=32768, dim=128, density=0.125):
    """One forward and one backward pass."""
    pattern = TopK(heads, tokens, block, density)
    mask = cb.BlockMask(jnp.asarray(pattern.indices()), jnp.asarray(pattern.counts()), block_size=block)

    @jax.jit
    def gradients(key, mask):
        q, k, v, d_out = jax.random.normal(key, (4, 1, heads, tokens, dim), jnp.bfloat16)
        return jax.vjp(lambda *qkv: cb.attention(*qkv, mask, layout="bhsd"), q, k, v)[1](d_out)

    return gradients(jax.random.key(0), mask)
