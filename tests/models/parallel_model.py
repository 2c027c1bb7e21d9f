"""The model of examples/parallel_training.py, and its three ops in plain JAX."""

import functools
import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import reshard

from tests import ROOT
from tests.support.meshes import traffic

PATH = str(ROOT / "examples" / "parallel_training.py")
example = types.SimpleNamespace(**runpy.run_path(PATH))


class Stock:
    @staticmethod
    def attention(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type="float32") * q.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(np.tri(q.shape[1], dtype=bool), scores, -jnp.inf))
        # The example's policy keeps it by this name.
        return checkpoint_name(jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v), "cubind.attention")

    @staticmethod
    def linear(x, w):
        columns = "tensor" if jax.typeof(w).sharding.spec[0] == "tensor" else None
        return jnp.einsum("blk,nk->bln", x, w, out_sharding=P(example.DATA, None, columns))

    @staticmethod
    def moe(x, w_in, w_out, experts, factors):
        """Every expert takes every token of its part of the batch."""
        x, experts, factors = reshard((x, experts, factors), P("fsdp"))
        w_in, w_out = reshard((w_in, w_out), P(example.OWNERS))
        by_expert = P("fsdp", example.OWNERS)
        gate, value = jnp.split(jnp.einsum("td,ehd->teh", x, w_in, out_sharding=by_expert), 2, axis=2)
        chosen = reshard(experts[:, None] == np.arange(len(w_in))[:, None], by_expert)
        shares = (chosen * factors[:, None]).sum(2, keepdims=True).astype(x.dtype)
        y = jnp.einsum("teh,edh->td", jax.nn.silu(gate) * value * shares, w_out, out_sharding=P("fsdp"))
        return reshard(y, P(example.DATA))


def train(ops, devices, steps):
    """On one batch: a step's traffic, the losses, and the first gradients, with NaN where another host has them."""
    with jax.set_mesh(example.make_mesh(devices)):
        rng = np.random.default_rng(0)
        weights, tokens = example.make_weights(rng), example.make_batch(rng)
        state = jax.jit(example.OPTIMIZER.init)(weights)
        compiled = jax.jit(functools.partial(example.step, ops)).lower(weights, state, tokens).compile()
        weights, state, loss = compiled(weights, state, tokens)
        # After one step, Adam's momentum is a tenth of the gradient.
        gradients = {
            jax.tree_util.keystr(path): 10 * _own_part(x) for path, x in jax.tree.leaves_with_path(state[0].mu)
        }
        losses = [float(loss)]
        while len(losses) < steps:
            weights, state, loss = compiled(weights, state, tokens)
            losses.append(float(loss))
    return types.SimpleNamespace(traffic=traffic(compiled), losses=losses, gradients=gradients)


def _own_part(array):
    whole = np.full(array.shape, np.nan, array.dtype)
    for shard in array.addressable_shards:
        whole[shard.index] = shard.data
    return whole
