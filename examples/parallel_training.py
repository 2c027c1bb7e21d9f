"""Trains a transformer with fp8 linear layers and experts, on FSDP, tensor and expert parallelism, with remat.

It uses whatever devices JAX finds. For eight on a CPU, set XLA_FLAGS=--xla_force_host_platform_device_count=8.
On a cluster, start it on each host with --distributed. No op needs a shard_map: each follows its operands' shardings.
"""

import functools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import P

import cubind as cb

LAYERS, WIDTH, HEADS, HEAD_DIM, EXPERTS, TOP_K, HIDDEN = 2, 128, 4, 64, 8, 2, 128
BATCH, LENGTH, VOCABULARY = 4, 128, 32

# All but the tensor axis share out the batch. The devices of that axis have the same tokens, so they share out experts.
DATA, OWNERS = ("fsdp", "expert"), ("expert", "tensor")
# Each layer's weights: the shape and its sharding.
WEIGHTS = {
    "q": ((HEADS * HEAD_DIM, WIDTH), ("tensor", DATA)),
    "k": ((HEADS * HEAD_DIM, WIDTH), ("tensor", DATA)),
    "v": ((HEADS * HEAD_DIM, WIDTH), ("tensor", DATA)),
    "out": ((WIDTH, HEADS * HEAD_DIM), (DATA, "tensor")),
    "router": ((EXPERTS, WIDTH), ()),
    "w_in": ((EXPERTS, 2 * HIDDEN, WIDTH), (OWNERS, None, "fsdp")),
    "w_out": ((EXPERTS, WIDTH, HIDDEN), (OWNERS, "fsdp")),
}
OPTIMIZER = optax.adam(3e-3)


class Cubind:
    """The model's three ops. Plain JAX can take their place."""

    attention = functools.partial(cb.attention, causal=True)
    linear = cb.fp8.linear
    moe = functools.partial(cb.moe, format="e4m3")


def norm(x):
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def block(ops, x, w):
    """x is [batch, length, width]. The weights are rounded first, so they and their gradients travel in 16 bits."""
    router, w = w["router"], jax.tree.map(lambda weights: weights.astype(x.dtype), w)
    h = norm(x)
    q, k, v = (ops.linear(h, w[name]).reshape(BATCH, LENGTH, HEADS, HEAD_DIM) for name in "qkv")
    x += ops.linear(ops.attention(q, k, v).reshape(BATCH, LENGTH, -1), w["out"])
    h = norm(x).reshape(-1, WIDTH)
    factors, experts = jax.lax.top_k(jax.nn.softmax(h @ router.T), TOP_K)
    return x + ops.moe(h, w["w_in"], w["w_out"], experts, factors).reshape(x.shape), None


def loss_of(ops, weights, tokens):
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = weights["embedding"].at[inputs].get(out_sharding=P(DATA)).astype(jnp.bfloat16)
    # The backward pass computes each block again, all but its attention.
    policy = jax.checkpoint_policies.save_only_these_names("cubind.attention")
    x, _ = jax.lax.scan(
        jax.checkpoint(functools.partial(block, ops), policy=policy, prevent_cse=False), x, weights["blocks"]
    )
    return optax.softmax_cross_entropy(norm(x) @ weights["head"].T, jax.nn.one_hot(targets, VOCABULARY)).mean()


def step(ops, weights, state, tokens):
    loss, gradients = jax.value_and_grad(loss_of, 1)(ops, weights, tokens)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


def make_mesh(devices):
    experts = math.gcd(len(devices), 2)
    tensors = math.gcd(len(devices) // experts, 2)
    shape = (len(devices) // experts // tensors, experts, tensors)
    return jax.make_mesh(shape, ("fsdp", "expert", "tensor"), devices=devices)


def place(array, *spec):
    """Each host has the whole array, and gives its own devices their parts."""
    return jax.make_array_from_callback(
        array.shape, jax.NamedSharding(jax.sharding.get_mesh(), P(*spec)), array.__getitem__
    )


def make_weights(rng):
    def normal(shape, spec, scale):
        return place(rng.standard_normal(shape, np.float32) * scale, *spec)

    blocks = {
        name: normal((LAYERS, *shape), (None, *spec), shape[-1] ** -0.5) for name, (shape, spec) in WEIGHTS.items()
    }
    table = (VOCABULARY, WIDTH)
    return {"embedding": normal(table, (), 1.0), "blocks": blocks, "head": normal(table, (), WIDTH**-0.5)}


def make_batch(rng):
    """A text draws its tokens from two of its own, so only attention can tell which may come next."""
    own = rng.integers(VOCABULARY, size=(BATCH, 2), dtype=np.int32)
    return place(np.take_along_axis(own, rng.integers(2, size=(BATCH, LENGTH + 1)), 1), DATA)


def train(steps):
    rng = np.random.default_rng(0)
    weights = make_weights(rng)
    state = jax.jit(OPTIMIZER.init)(weights)
    compiled = jax.jit(functools.partial(step, Cubind), donate_argnums=(0, 1))
    for at in range(steps):
        weights, state, loss = compiled(weights, state, make_batch(rng))
        if at % 10 == 0 and jax.process_index() == 0:
            print(f"step {at}: loss {loss:.3f}")
    return loss


if __name__ == "__main__":
    if "--distributed" in sys.argv:
        jax.distributed.initialize()
    with jax.set_mesh(make_mesh(jax.devices())):
        assert train(51) < 0.6 * np.log(VOCABULARY)  # A guess scores log(VOCABULARY).
