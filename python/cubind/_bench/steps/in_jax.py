"""A training step of a decoder's layers, as one program of JAX."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp

from cubind._bench.jax_replay import program_replay, random_array
from cubind._bench.steps.decoder import EPSILON, Decoder, Parts, layer, rotary_table
from cubind._tools.timer import Replay

_CHUNK_TOKENS = 1024


def _norm(x: jax.Array, gamma: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + EPSILON) * gamma).astype(x.dtype)


def _rotate(x: jax.Array, rotary: jax.Array) -> jax.Array:
    (first, second), (cos, sin) = jnp.split(x, 2, -1), rotary
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def _route(logits: jax.Array, top_k: int) -> tuple[jax.Array, jax.Array]:
    best, experts = jax.lax.top_k(logits, top_k)
    return experts, jax.nn.softmax(best.astype(jnp.float32)).astype(logits.dtype)


def _cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    on_gpu = jax.default_backend() != "cpu"
    return jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn" if on_gpu else "xla")


def ragged_experts(x: jax.Array, w_in: jax.Array, w_out: jax.Array, experts: jax.Array, weights: jax.Array) -> Any:
    order = experts.ravel().argsort()
    sizes = jnp.bincount(experts.ravel(), length=len(w_in))
    gate, value = jnp.split(jax.lax.ragged_dot(x[order // experts.shape[1]], w_in.mT, sizes), 2, -1)
    y = jax.lax.ragged_dot(jax.nn.silu(gate) * value, w_out.mT, sizes)
    return (y[order.argsort()].reshape(*experts.shape, -1) * weights[..., None]).sum(1)


def _experts_in_chunks(x: jax.Array, w_in: jax.Array, w_out: jax.Array, *routing: jax.Array) -> Any:
    """XLA copies every row for every expert, so all the tokens at once would not fit the card."""
    chunks = [each.reshape(-1, min(len(x), _CHUNK_TOKENS), each.shape[-1]) for each in (x, *routing)]
    return jax.lax.map(lambda chunk: ragged_experts(chunk[0], w_in, w_out, *chunk[1:]), chunks).reshape(x.shape)


STOCK = Parts(jax.lax.split, _norm, _rotate, jax.nn.silu, _route, _cudnn, _experts_in_chunks)


@functools.lru_cache(maxsize=1)
def arguments(model: Decoder) -> tuple[Any, ...]:
    """Each layer's weights, x, the rotary table and the cotangent."""
    seeds = itertools.count()

    def weight(shape: tuple[int, ...]) -> jax.Array:
        return 0.02 * random_array(next(seeds), shape) + (len(shape) == 1)

    weights = [{name: weight(shape) for name, shape in model.weight_shapes().items()} for _ in range(model.layers)]
    x, cotangent = (random_array(next(seeds), (model.batch, model.length, model.width)) for _ in range(2))
    return weights, x, jnp.asarray(rotary_table(model.length, model.dim)), cotangent


def step(model: Decoder, parts: Parts, weights: Any, x: jax.Array, rotary: jax.Array, cotangent: jax.Array) -> Any:
    """The result is kept too, or XLA would drop the last product."""

    def forward(weights: Any, x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, w: layer(model, parts, w, x, rotary), weights, x)

    y, pull_back = jax.vjp(forward, weights, x)
    return y, pull_back(cotangent)


def training(model: Decoder, fp8: bool | None) -> Replay:
    """With None it is the stock model."""
    parts = STOCK if fp8 is None else STOCK.with_cubind(fp8)
    program = jax.jit(lambda each: step(model, parts, *each)).lower(arguments(model)).compile()
    return program_replay(program, arguments(model))
